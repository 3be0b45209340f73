"""`hpkern bench stain`."""

from typing import Annotated

from typer import Option

from hpkern.cli import bench
from hpkern.cli.options import Overwrite


def stain(
    shape: Annotated[
        str, Option(help="The number of images and their size: NxHxW.")
    ] = "64x224x224",
    device: bench.Device = "cpu",
    seconds: bench.Seconds = 0.3,
    json: bench.JsonPath = None,
    plot: bench.PlotPath = None,
    overwrite: Overwrite = False,
) -> None:
    """Time HED and HSV jitter, and a whole augmentation group, beside plain PyTorch."""
    from hpkern.bench import report, stain

    report.usable_device(device)
    comparisons = stain.comparisons(bench.sizes(shape, "--shape"), device)
    report.run(comparisons, device, seconds, json, plot, overwrite)
