"""What the names of files and folders say about cases, subjects and the parts of a split."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from hpkern.data import subjects
from hpkern.data.volumes.formats import stem_of

# The thesis's OASIS release calls its training folder All. Among images, that could be a class.
_SHORT_PARTS = {
    "tr": "train",
    "all": "train",
    "va": "validation",
    "dev": "validation",
    "ts": "test",
}
_NUMBERED_PERSON = re.compile(
    r"(?<![a-z])(pat(ient)?|sub(j(ect)?)?|participant|case|mouse|brats-[a-z]+)[ _-]?\d+",
    re.IGNORECASE,
)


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


def subject_in(name: str, guess: bool = True) -> str | None:
    """The subject, where a case's name follows a convention that tells it, or lets one guess."""
    if guess and (match := re.fullmatch(r"hippocampus_(\d+)(_0000)?", name)):
        # The Decathlon publishes no subjects; neighbours may be the two sides of one head.
        second = (int(match[1]) + 1) // 2 * 2
        return f"hippocampus_{second - 1:03}+{second:03}"
    if match := re.match(r"sub-[^\W_]+|OAS\d_\d+", name.removeprefix("OASIS_")):
        return match[0]
    return None


def person_in(name: str) -> str | None:
    """The start of a name that numbers a person, as in patient7_frame2 or BraTS-GLI-00008-001."""
    match = _NUMBERED_PERSON.search(name)
    return subjects.plain_spelling(name[: match.end()]) if match else None


def part_named(name: str) -> str | None:
    """Which part of a split a folder's name or a table's cell stands for."""
    bare = re.sub(r"[ _-]?(set|data)$", "", name.casefold())
    return subjects.part_named(name) or _SHORT_PARTS.get(bare)
