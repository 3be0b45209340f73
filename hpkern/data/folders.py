"""Walking the folders that users give as input."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

_MAX_NAMED = 8
_NO_FILE_NAME = re.compile(r"[\0\ud800-\udbff]|[^/]{256}|^/+$")


def is_hidden(path: Path) -> bool:
    """__MACOSX is the folder of metadata that macOS adds to archives."""
    return path.name.startswith((".", "__MACOSX"))


def visible_entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not is_hidden(entry))


def files_below(folder: Path) -> Iterator[Path]:
    """The visible files at any depth, in sorted order."""
    return (path for path in _walk(folder) if not is_hidden(path))


def unused_files(named: Iterable[Path], used: Iterable[Path]) -> list[Path]:
    """What was skipped in the folders among `named`: hidden entries, and files not `used`."""
    found = {path for folder in named if folder.is_dir() for path in _walk(folder)}
    used = set(used)
    resolved = {path.resolve() for path in used - found}  # a table may spell a path another way
    return sorted(path for path in found - used if path.resolve() not in resolved)


def listed_path(listing: Path, text: str) -> Path:
    """The file that an entry of a table or of a JSON file means. A name may start with ~."""
    name = text.strip().replace("\\", "/")
    if _NO_FILE_NAME.search(name):
        raise ValueError(f"{listing} lists {name[:80]!r}, which cannot be the name of a file")
    return listing.parent / (Path(name).expanduser() if name.startswith("~/") else name)


def first_few(items: Sequence[object], separator: str = ", ") -> str:
    """A list for a message, which ends in "and 5 more" if it is long."""
    more = f"{separator}and {len(items) - _MAX_NAMED} more" if len(items) > _MAX_NAMED else ""
    return separator.join(map(str, items[:_MAX_NAMED])) + more


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Files, and hidden folders unopened. Links are followed unless they lead in a circle."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(folder.iterdir()):
        if entry.is_dir() and not is_hidden(entry):
            yield from _walk(entry, (*above, real))
        else:
            yield entry
