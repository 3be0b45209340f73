"""`hpkern bench warp` and `hpkern bench ncc`."""

from typing import Annotated

from typer import Option

from hpkern.cli import bench
from hpkern.cli.options import Overwrite

Size = Annotated[str, Option(help="The size of the volumes: DxHxW.")]


def warp(
    size: Size = "80x96x112",
    device: bench.Device = "cpu",
    seconds: bench.Seconds = 0.5,
    json: bench.JsonPath = None,
    plot: bench.PlotPath = None,
    overwrite: Overwrite = False,
) -> None:
    """Time warping a volume and composing fields, beside grid_sample."""
    from hpkern.bench import report, spatial

    report.usable_device(device)
    comparisons = spatial.warp_comparisons(bench.sizes(size, "--size"), device)
    report.run(comparisons, device, seconds, json, plot, overwrite)


def ncc(
    size: Size = "80x96x112",
    window: Annotated[int, Option(help="The side of the window, an odd number of voxels.")] = 9,
    device: bench.Device = "cpu",
    seconds: bench.Seconds = 0.5,
    json: bench.JsonPath = None,
    plot: bench.PlotPath = None,
    overwrite: Overwrite = False,
) -> None:
    """Time local NCC beside box filters in plain PyTorch."""
    from hpkern.bench import report, spatial

    report.usable_device(device)
    comparisons = spatial.ncc_comparisons(bench.sizes(size, "--size"), window, device)
    report.run(comparisons, device, seconds, json, plot, overwrite)
