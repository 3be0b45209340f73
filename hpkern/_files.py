"""Writing results: whole or not at all, and never over a file unless that was asked for."""

import contextlib
import itertools
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
DRAFT_PREFIX = ".draft-"
_LONGEST_JOINED_NAME = 200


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


def png_for_each(inputs: Iterable[Path], out: Path, overwrite: bool) -> dict[Path, Path]:
    """A PNG file of its own in `out` for each input. Raises if one cannot be written.

    It is named after the input, and where names are equal also after the folders and suffixes that
    tell them apart. A repeated input counts once. `overwrite` never allows replacing an input.
    """
    require_folder(out)
    given = {absolute(path): path for path in inputs}
    stems = _distinct_stems(given)
    targets = {path: out / f"{stems[whole]}.png" for whole, path in given.items()}
    check_targets(targets.values(), given, overwrite)
    return targets


def check_targets(targets: Iterable[Path], inputs: Iterable[Path], overwrite: bool) -> None:
    """Raise if a result would replace an input, or another file without `overwrite`."""
    protected = {_identity(path) for path in inputs if path.exists()}
    existing = [path for path in targets if path.exists()]
    for path in existing:
        if _identity(path) in protected:
            raise FileExistsError(f"{path} is one of the inputs; choose another place for results")
    for path in existing:
        prepare_output(path, overwrite)


def require_folder(out: Path) -> None:
    if out.is_file():
        raise NotADirectoryError(f"--out must be a folder, got the file {out}")


def absolute(path: Path) -> Path:
    """A link to a file keeps its own name."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def take_name(taken: set[str], *wishes: str) -> str:
    """The first free wish, or else the last with a number. Some file systems ignore letter case."""
    numbered = (f"{wishes[-1]}-{number}" for number in itertools.count(2))
    name = next(each for each in itertools.chain(wishes, numbered) if each.casefold() not in taken)
    taken.add(name.casefold())
    return name


def _distinct_stems(paths: Iterable[Path]) -> dict[Path, str]:
    namesakes = defaultdict(list)
    for path in paths:
        namesakes[path.stem.casefold()].append(path)
    stems, taken = {}, set[str]()
    for same in sorted(namesakes.values(), key=len):  # a name that is unique stays as it is
        common = Path(os.path.commonpath([path.parent for path in same]))
        suffixes_differ = len({path.suffix for path in same}) > 1
        for path in same:
            parts = [*path.parent.relative_to(common).parts, path.stem]
            joined = "_".join(parts + [path.suffix[1:]] * suffixes_differ)[-_LONGEST_JOINED_NAME:]
            stems[path] = take_name(taken, joined)
    return stems


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
