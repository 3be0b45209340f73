"""`hpkern check`."""

from typing import Annotated

import typer


def check(
    backend: Annotated[
        list[str] | None,
        typer.Option(
            help="Check only this back end (cpu, triton or cuda), and fail if it cannot run."
        ),
    ] = None,
    only: Annotated[
        str, typer.Option(help="Run only the cases that have this text in their name.")
    ] = "",
) -> None:
    """List the back ends, and compare those that run here with the float64 reference."""
    from hpkern.check import report

    report.run(backend or (), only)
