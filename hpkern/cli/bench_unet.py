"""`hpkern bench unet`."""

from typing import Annotated

from typer import Argument, Option

from hpkern.cli import bench
from hpkern.cli.options import Overwrite


def unet(
    network: Annotated[
        str,
        Argument(
            help="BasicUNet, BasicUNet-16, BasicUNet-2D, DynUNet, PlainConvUNet, "
            "ResidualEncoderUNet, SegResNet, SwinUNETR, UNet or VNet; or your own, as "
            "package.module:function, where the function returns the model."
        ),
    ] = "BasicUNet",
    shape: Annotated[
        str | None,
        Option(
            help="The shape of a training batch: NxCxDxHxW or NxCxHxW.",
            show_default="one that suits the named network",
        ),
    ] = None,
    dtype: Annotated[
        str, Option(help="float32, or bfloat16 or float16 to run under autocast.")
    ] = "float32",
    compile: Annotated[
        bool, Option(help="Also time torch.compile, which takes minutes to start.")
    ] = False,
    device: bench.Device = "cpu",
    seconds: bench.Seconds = 0.5,
    json: bench.JsonPath = None,
    plot: bench.PlotPath = None,
    overwrite: Overwrite = False,
) -> None:
    """Time a network's training step and inference: stock, with BPCA, and accelerated."""
    from hpkern.bench import networks, report, unet

    report.usable_device(device)
    chosen = networks.find(network, bench.sizes(shape, "--shape") if shape else None)
    comparisons = unet.comparisons(chosen, device, dtype, compile)
    report.run(comparisons, device, seconds, json, plot, overwrite)
