"""`hpkern bench`. Each command hands its operation's comparisons to `hpkern.bench.report.run`."""

import re
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    no_args_is_help=True, help="Check an operation's result, then time it beside its peers."
)

Device = Annotated[str, typer.Option(help="Where to run: cpu, cuda or cuda:N.")]
Seconds = Annotated[float, typer.Option(help="Roughly how many seconds to time each contender.")]
JsonPath = Annotated[Path | None, typer.Option("--json", help="Save the figures in this file.")]
PlotPath = Annotated[Path | None, typer.Option("--plot", help="Save a plot as PNG, SVG or PDF.")]


def sizes(text: str, option: str) -> tuple[int, ...]:
    """Read "2x32x64" (or with × or commas)."""
    parts = re.split(r"\s*[x×,]\s*", text.strip().lower())
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise ValueError(f"{option} must be positive integers such as 2x32x64, got {text!r}")
    return tuple(map(int, parts))
