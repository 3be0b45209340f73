"""Data sets whose cases are the rows of a CSV file."""

import re
from pathlib import Path

from hpkern.data import subjects, tables
from hpkern.data.folders import listed_path, visible_entries
from hpkern.data.volumes.case import Case, VolumeSet
from hpkern.data.volumes.formats import FORMATS, is_volume
from hpkern.data.volumes.layouts.names import case_names, part_named, subject_in

SUFFIXES = (".csv", ".tsv")
_COLUMNS = {
    "image": ("images", "image path", "image file", "img", "volume", "scan", "path", "file"),
    "label": (
        *("labels", "label path", "label file", "seg", "segmentation", "mask", "mask path"),
        *("gt", "ground truth"),
    ),
    "subject": ("subject id", *subjects.SUBJECT_HEADINGS),
    "split": subjects.SPLIT_HEADINGS,
}
# A second rater's outlines must not become an input, so a channel needs a heading that says so.
_OUTLINES = re.compile(r"seg|mask|label|annotation|truth|rater|roi(?![a-z])|(?<![a-z])gt")
_CHANNEL = re.compile(
    r"image|img|channel|modality|scan|volume|flair|(?<![a-z])"
    r"(ch|t[12][a-z]{0,3}|pdw?|adc|dwi|swi|dce|mri?|cta?|cbct|pet|suv)(?![a-z])"
)


def find(data: Path) -> list[Path]:
    """The table itself, or those at the top of the folder that name volumes."""
    if not data.is_dir():
        return [data] if data.suffix.lower() in (*SUFFIXES, ".txt") else []
    return list(filter(_lists_volumes, visible_entries(data)))


def read(path: Path) -> VolumeSet:
    rows = tables.read_table(path, _COLUMNS, required=())
    channels = _channel_columns(path, rows)
    files = [[listed_path(path, row.cell(column)) for column in channels] for row in rows]
    cases, problems = [], []
    names = case_names([first for first, *_ in files])
    for row, (image, *more), name in zip(rows, files, names, strict=True):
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
        cases.append(Case(name, subject, image, labels, part, more_channels=tuple(more)))
    atlases = [case for case in cases if case.part == "atlas"]
    if len(atlases) > 1:
        problems.append(f"{path} may name one atlas, got {[case.name for case in atlases]}")
    others = tuple(case for case in cases if case.part != "atlas")
    are_named = all(subject_in(case.name, guess=False) for case in others)
    return VolumeSet(
        path,
        others,
        atlas=next(iter(atlases), None),
        problems=tuple(problems),
        channel_names=tuple(rows.header[column] for column in channels),
        names_subjects="subject" in rows.positions or are_named,
        notes=rows.notes("subject", also_used=channels),
    )


def _channel_columns(path: Path, rows: tables.Table) -> list[int]:
    """The column of the images, and all others that list channels, from left to right."""
    taken = {column for name, column in rows.positions.items() if name != "image"}
    channels = []
    for column, heading in enumerate(rows.header):
        cells = filter(None, (row.cells[column] for row in rows))
        if column in taken or not any(_names_volume(path, cell) for cell in cells):
            continue
        if column == rows.positions.get("image"):
            channels.append(column)
        elif _OUTLINES.search(heading.casefold()):
            continue
        elif _CHANNEL.search(heading.casefold()):
            channels.append(column)
        else:
            raise ValueError(
                f"{path} lists volumes under {heading!r}. Name that column 'image {heading}' if it "
                "is a channel or 'label' if it holds the labels, or else remove it"
            )
    if not channels and "image" not in rows.positions:
        raise ValueError(f"{path} needs a column named 'image'; it has {rows.header[:20]}")
    return channels or [rows.positions["image"]]  # reading its files will show what is wrong


def _names_volume(table: Path, cell: str) -> bool:
    try:
        return is_volume(listed_path(table, cell))
    except (OSError, ValueError):  # a remark can be too long for a file name
        return False


def _lists_volumes(path: Path) -> bool:
    """Whether this is a table that names volume files, rather than one of ages or scores."""
    if path.suffix.lower() not in SUFFIXES or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2**16).replace(b"\0", b"").lower()
    return any(suffix.encode() in start for suffix in FORMATS)
