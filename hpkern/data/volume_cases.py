"""A data set of volumes as a list of files, which are read only when needed."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hpkern.data.volume_files import read_labels, read_volume, suffix_of
from hpkern.data.volumes import Volume

# The thesis's OASIS release calls its training folder All.
_PARTS = {
    "train": r"train(ing)?|tr|all",
    "validation": r"va(l|lid|lidation)?|dev",
    "test": r"test(ing)?|ts",
}


@dataclass(frozen=True)
class Case:
    name: str
    subject: str
    image: Path
    labels: Path | None = None
    part: str | None = None
    """Where the data set itself puts the case: train, validation or test."""
    items: tuple[int | None, int | None] = (None, None)
    """Where the image and the labels stand in a .pkl file of several cases."""

    def read(self) -> tuple[Volume, Volume | None]:
        """The image, and the labels on the image's grid if the case has any."""
        image = read_volume(self.image, self.items[0])
        if self.labels is None:
            return image, None
        return image, read_labels(self.labels, self.items[1], image=(self.image, image.grid))


@dataclass(frozen=True)
class VolumeSet:
    path: Path
    cases: tuple[Case, ...]
    label_names: Mapping[int, str] = field(default_factory=dict)
    pairs: tuple[tuple[Case, Case], ...] = ()
    """The (moving, fixed) pairs that the data set prescribes."""
    atlas: Case | None = None
    """Not among `cases`."""
    problems: tuple[str, ...] = ()
    """Faults of the layout, which are reported together with those of the files."""


def stem_of(path: Path) -> str:
    return path.name[: len(path.name) - len(suffix_of(path))]


def case_names(images: Sequence[Path]) -> list[str]:
    """The files' names without suffix, after as many of their folders as tell them apart."""
    stems = [stem_of(image) for image in images]
    if len(set(stems)) == len(set(images)):
        return stems
    folders = [image.absolute().parent for image in images]
    top = os.path.commonpath(folders)
    below = ["_".join(folder.relative_to(top).parts) for folder in folders]
    if len(set(below)) == len(set(images)):
        return [folder or stem for folder, stem in zip(below, stems, strict=True)]
    return [f"{folder}_{stem}".lstrip("_") for folder, stem in zip(below, stems, strict=True)]


def subject_in(name: str) -> str | None:
    """The subject, where a case's name follows a convention that tells it."""
    if match := re.fullmatch(r"hippocampus_(\d+)(_0000)?", name):
        # The Decathlon publishes no subjects; neighbours may be the two sides of one head.
        second = (int(match[1]) + 1) // 2 * 2
        return f"hippocampus_{second - 1:03}+{second:03}"
    if match := re.match(r"sub-[^\W_]+|OAS\d_\d+", name.removeprefix("OASIS_")):
        return match[0]
    return None


def part_named(name: str) -> str | None:
    """Which part of a split a folder's name or a table's cell stands for."""
    bare = re.sub(r"[ _-]?(set|data)$", "", name.casefold())
    return next((part for part, names in _PARTS.items() if re.fullmatch(names, bare)), None)
