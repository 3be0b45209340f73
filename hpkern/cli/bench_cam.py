"""`hpkern bench cam`."""

from typing import Annotated

from typer import Option

from hpkern.cli import bench
from hpkern.cli.options import Overwrite


def cam(
    features: Annotated[
        str | None,
        Option(
            help="The shape of the features: NxCxHxW or NxCxDxHxW.",
            show_default="four common shapes",
        ),
    ] = None,
    size: Annotated[
        str | None, Option(help="With --features, the size of the maps: HxW or DxHxW.")
    ] = None,
    classes: Annotated[
        int | None, Option(min=1, help="With --features, the number of classes.", show_default="1")
    ] = None,
    model: Annotated[
        str | None, Option(help="Instead, time Grad-CAM on this timm model, such as resnet50.")
    ] = None,
    device: bench.Device = "cpu",
    seconds: bench.Seconds = 0.5,
    json: bench.JsonPath = None,
    plot: bench.PlotPath = None,
    overwrite: Overwrite = False,
) -> None:
    """Time the fused class activation maps and overlays beside plain PyTorch."""
    if ((size or classes) and not features) or (features and not size):
        raise ValueError("--features and --size go together, and --classes needs both")
    if features and model:
        raise ValueError("--model sets the sizes itself, so it cannot be given with --features")
    from hpkern.bench import cam as jobs
    from hpkern.bench import report

    report.usable_device(device)
    if model:
        import timm

        comparisons = [jobs.explainer_comparison(timm.create_model(model), model, device)]
    elif features and size:
        job = bench.sizes(features, "--features"), bench.sizes(size, "--size"), classes or 1
        comparisons = list(jobs.comparisons(device, [job]))
    else:
        comparisons = list(jobs.comparisons(device))
    report.run(comparisons, device, seconds, json, plot, overwrite)
