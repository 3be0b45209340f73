"""Data sets whose cases are the rows of a CSV file."""

import unicodedata
from pathlib import Path

from hpkern.data import tables
from hpkern.data.folders import visible_entries
from hpkern.data.volumes.case import Case, VolumeSet
from hpkern.data.volumes.formats import FORMATS
from hpkern.data.volumes.layouts.names import case_names, listed_path, part_named, subject_in

_SUFFIXES = (".csv", ".tsv")
_COLUMNS = {
    "image": ("images", "image path", "image file", "img", "volume", "scan", "path", "file"),
    "label": ("labels", "label path", "label file", "seg", "segmentation", "mask", "mask path"),
    "subject": (
        *("subject id", "subj", "patient", "patient id", "pid", "participant", "participant id"),
        *("case", "case id", "id"),
    ),
    "split": ("part", "set"),
}


def find(data: Path) -> list[Path]:
    """The table itself, or those at the top of the folder that name volumes."""
    if not data.is_dir():
        return [data] if data.suffix.lower() in (*_SUFFIXES, ".txt") else []
    return list(filter(_lists_volumes, visible_entries(data)))


def read(path: Path) -> VolumeSet:
    rows = tables.read_table(path, _COLUMNS, required=["image"])
    images = [listed_path(path, row["image"]) for row in rows]
    cases, problems = [], []
    spellings: dict[str, str] = {}
    for row, image, name in zip(rows, images, case_names(images), strict=True):
        if row.get("subject") == "":
            problems.append(f"{row.place}: the cell for 'subject' is empty")
        split = row.get("split", "")
        part = "atlas" if split.casefold() == "atlas" else part_named(split)
        if split and not part:
            problems.append(
                f"{row.place}: the split must be train, validation, test or atlas, got {split!r}"
            )
        labels = listed_path(path, row["label"]) if row.get("label") else None
        subject = row.get("subject") or subject_in(name) or name
        # Typed two ways, one person could otherwise be both trained and tested on.
        plain = " ".join(unicodedata.normalize("NFKC", subject).casefold().split())
        subject = spellings.setdefault(plain, subject)
        cases.append(Case(name, subject, image, labels, part))
    atlases = [case for case in cases if case.part == "atlas"]
    if len(atlases) > 1:
        problems.append(f"{path} may name one atlas, got {[case.name for case in atlases]}")
    others = tuple(case for case in cases if case.part != "atlas")
    return VolumeSet(path, others, atlas=next(iter(atlases), None), problems=tuple(problems))


def _lists_volumes(path: Path) -> bool:
    """Whether this is a table that names volume files, rather than one of ages or scores."""
    if path.suffix.lower() not in _SUFFIXES or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2**16).replace(b"\0", b"").lower()
    return any(suffix.encode() in start for suffix in FORMATS)
