"""Turning the library's errors into one line on stderr."""

import warnings
from typing import Any

import typer
from typer.core import TyperGroup

_EXPECTED = (ValueError, TypeError, RuntimeError, OSError, MemoryError, FloatingPointError)


class ReportingGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        # timm and MONAI still use torch.jit, which is nothing that a user can act on.
        warnings.filterwarnings("ignore", r".*torch\.jit", FutureWarning)
        try:
            return super().invoke(ctx)
        except (typer.Exit, typer.Abort, BrokenPipeError):  # Typer's own to handle
            raise
        except ModuleNotFoundError as error:
            message = f'{error}. Install the recipes extra: pip install ".[recipes]"'
        except _EXPECTED as error:
            message = str(error) or type(error).__name__
        typer.echo(f"Error: {message}", err=True)
        raise typer.Exit(1)
