"""The `hpkern` command. Commands import what they need when they run, so --help needs no torch."""

from typing import Annotated

import typer

import hpkern
from hpkern.cli import (
    apply,
    bench,
    bench_cam,
    bench_pool,
    bench_spatial,
    bench_stain,
    bench_unet,
    check,
    demo,
    explain,
    nnunet,
    register,
    segment,
    stain,
    train,
)
from hpkern.cli.errors import ReportingGroup

app = typer.Typer(
    cls=ReportingGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"hpkern {hpkern.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Show an error's traceback in place of its one line.")
    ] = False,
) -> None:
    """Kernels for medical imaging."""


app.command()(demo.demo)
app.command()(check.check)
app.command()(segment.segment)
app.command()(register.register)
app.command()(apply.apply)
app.command()(explain.explain)
bench.app.command()(bench_unet.unet)
bench.app.command()(bench_pool.pool)
bench.app.command()(bench_cam.cam)
bench.app.command()(bench_stain.stain)
bench.app.command()(bench_spatial.warp)
bench.app.command()(bench_spatial.ncc)
app.add_typer(train.app, name="train")
app.add_typer(bench.app, name="bench")
app.add_typer(stain.app, name="stain")
app.add_typer(nnunet.app, name="nnunet")
