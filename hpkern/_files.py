"""Writing results: whole or not at all, and never over a file unless that was asked for."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
DRAFT_PREFIX = ".draft-"


def prepare_output(path: Path, overwrite: bool, suffixes: tuple[str, ...] = ()) -> None:
    """Make the file's folder, or raise if it cannot be written. Call it before the slow work."""
    if path.is_dir():
        raise IsADirectoryError(f"expected a file name, got the folder {path}")
    if suffixes and path.suffix.lower() not in suffixes:
        raise ValueError(f"expected a file name that ends in one of {suffixes}, got {path}")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; pass --overwrite to replace it")
    path.parent.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def writing(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a draft of the same name, which becomes `path` if the block succeeds."""
    prepare_output(path, overwrite)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=DRAFT_PREFIX) as folder:
        draft = Path(folder, path.name)
        yield draft
        draft.replace(path)
