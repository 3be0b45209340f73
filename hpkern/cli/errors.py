"""How a command ends when something goes wrong: with one line on stderr."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperGroup

EXTRAS = {
    "recipes": (
        *("jinja2", "lightning", "monai", "nibabel", "nilearn", "pandas", "pydantic", "scipy"),
        *("skimage", "sklearn", "timm", "torchvision", "yaml", "zlib_ng", "pydantic_core"),
        "SimpleITK",
    ),
    "slides": ("openslide", "openslide_bin", "simplejpeg"),
    "nnunet": ("dynamic_network_architectures", "nnunetv2"),
}
"""The modules that each extra of pyproject.toml installs. A test keeps the two in step."""

_EXPECTED = (ValueError, TypeError, RuntimeError, OSError, MemoryError, FloatingPointError)
_INTERRUPTED_STATUS = 130  # what a shell reports for a command that Ctrl-C ended
_HOW_TO_REPEAT = "Repeat the command to start again, with --overwrite if it wrote some results."


class ReportingGroup(TyperGroup):
    """The root command, which reports the errors of all the others."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Accept --debug after the command's name too, where people tend to add it."""
        if "--debug" in args:
            args = ["--debug", *(each for each in args if each != "--debug")]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> object:
        # timm and MONAI still use torch.jit, which is nothing that a user can act on.
        warnings.filterwarnings("ignore", r".*torch\.jit", FutureWarning)
        warnings.formatwarning = _format_warning
        try:
            return super().invoke(ctx)
        except (typer.Exit, typer.Abort, BrokenPipeError):  # Typer handles these itself
            raise
        except KeyboardInterrupt as error:
            typer.echo(f"Stopped. {str(error) or _HOW_TO_REPEAT}", err=True)
            raise typer.Exit(_INTERRUPTED_STATUS) from None
        except (ModuleNotFoundError, *_EXPECTED) as error:
            if ctx.params["debug"]:
                raise
            typer.echo(f"Error: {describe(error)}", err=True)
            raise typer.Exit(1) from None


@contextlib.contextmanager
def resumable(run: Path | None = None) -> Iterator[None]:
    """Make Ctrl-C tell how to go on: with the run in this folder, or else with --resume."""
    try:
        yield
    except KeyboardInterrupt:
        how = "with --resume to go on" if run is None else f"to resume the run in {run}"
        raise KeyboardInterrupt(f"Repeat the command {how}.") from None


def describe(error: Exception) -> str:
    """An error in the words that a user sees."""
    if isinstance(error, ModuleNotFoundError):
        return _describe_missing(error)
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


def _format_warning(message: Warning | str, *_: object, **__: object) -> str:
    """Without the line of our source that raised it."""
    return f"Warning: {message}\n"


def _describe_missing(error: ModuleNotFoundError) -> str:
    module = (error.name or "").partition(".")[0]
    for extra, modules in EXTRAS.items():
        if module in modules:
            return (
                f'{module} is not installed. Install the {extra} extra: pip install ".[{extra}]" '
                "in a clone, or with a wheel's name in place of the dot"
            )
    return str(error)
