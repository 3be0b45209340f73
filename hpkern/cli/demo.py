"""`hpkern demo`."""

from pathlib import Path
from typing import Annotated

import typer

from hpkern.cli.bench import Overwrite


def demo(
    out: Annotated[Path, typer.Option(help="The picture; the run goes beside it.")] = Path(
        "results/demo.png"
    ),
    steps: Annotated[int, typer.Option(min=1, max=10_000, help="Of each training run.")] = 150,
    overwrite: Overwrite = False,
) -> None:
    """Train a U-Net to segment a brain, with max pooling and with BPCA, on the CPU."""
    from hpkern.recipes import demo

    demo.run(out, steps, overwrite)
