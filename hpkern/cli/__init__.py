"""The `hpkern` command. Commands import what they need when they run, so --help needs no torch."""

import typer

from hpkern.cli import (
    bench,
    bench_cam,
    bench_pool,
    bench_stain,
    check,
    demo,
    explain,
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
    help="Kernels for medical imaging.",
)
app.command()(demo.demo)
app.command()(check.check)
app.command()(segment.segment)
app.command()(register.register)
app.command()(explain.explain)
bench.app.command()(bench_pool.pool)
bench.app.command()(bench_cam.cam)
bench.app.command()(bench_stain.stain)
app.add_typer(train.app, name="train")
app.add_typer(bench.app, name="bench")
app.add_typer(stain.app, name="stain")
