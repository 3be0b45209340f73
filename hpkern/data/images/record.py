"""What is known about an image file before it is opened."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Record:
    path: Path
    name: str
    """The path below the data's folder, or as a table gives it."""
    label: str | None = None
    subtype: str | None = None
    """A finer label: the BreakHis subtype, or the folder within the class's folder."""
    group: str | None = None
    site: str | None = None
    mask: Path | None = None
    magnification: str | None = None
    part: str | None = None
    """Where the data set itself puts the image: train, validation or test."""


class Found(NamedTuple):
    records: list[Record]
    notes: list[str]
    """What a user should know about how the data were read."""
    skipped: Sequence[Path] = ()
    """The files in the data's folder that belong to no record."""


def relative_name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()
