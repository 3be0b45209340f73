"""`hpkern demo`."""

from pathlib import Path
from typing import Annotated

import typer

from hpkern.cli.errors import resumable
from hpkern.cli.options import Overwrite

_PICTURE = Path("results/demo.png")


def demo(
    out: Annotated[
        Path, typer.Option(help="The picture to write. The run folder is made beside it.")
    ] = _PICTURE,
    steps: Annotated[
        int,
        typer.Option(min=1, max=10_000, help="Optimiser steps for each of the three trainings."),
    ] = 200,
    overwrite: Overwrite = False,
) -> None:
    """Train a U-Net on a brain, on the CPU: as it is, accelerated, and with BPCA pooling."""
    from hpkern.recipes import demo

    with resumable(out.parent):
        demo.run(out, steps, overwrite)
