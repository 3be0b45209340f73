"""The ways in which a data set of images can be arranged on disk."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hpkern.data.folders import files_below, unused_files
from hpkern.data.images.files import SUFFIXES
from hpkern.data.images.layouts import class_folders, public_sets, table
from hpkern.data.images.record import Found, Record
from hpkern.data.subjects import part_named


class Layout(NamedTuple):
    """Both take the path that the user gave, and the files that it is or holds."""

    matches: Callable[[Path, Sequence[Path]], bool]
    read: Callable[[Path, Sequence[Path]], Found]


LAYOUTS = (
    Layout(public_sets.is_glas, public_sets.read_glas),
    Layout(public_sets.is_breakhis, public_sets.read_breakhis),
    Layout(public_sets.is_kather, public_sets.read_kather),
    Layout(table.matches, table.read),
    Layout(class_folders.matches, class_folders.read),
)
"""The first that matches is used."""


def find_records(data: Path) -> Found:
    """The images of a data set, with their labels, groups and masks. No image is opened."""
    if not data.exists():
        raise FileNotFoundError(f"there is no folder or file {data}")
    files = list(files_below(data)) if data.is_dir() else [data]
    layout = next((each for each in LAYOUTS if each.matches(data, files)), None)
    if layout is None:
        if data.is_dir():
            raise ValueError(f"the folder {data} holds no file that ends in one of {SUFFIXES}")
        raise ValueError(f"expected a folder of images or a CSV file, got {data}")
    found = layout.read(data, files)
    used = [file for record in found.records for file in (record.path, record.mask) if file]
    used += [file for file in files if file.name.casefold() == public_sets.GLAS_TABLE]
    records = [public_sets.with_facts_from_name(record) for record in found.records]
    if data.is_dir():
        records = _with_parts(records, data)
    return Found(records, found.notes, unused_files([data], used))


def _with_parts(records: list[Record], data: Path) -> list[Record]:
    """If every image lies below a folder named train, val or test, those are the set's split."""
    folders = (record.path.relative_to(data).parts[:-1] for record in records)
    parts = [next(filter(None, map(part_named, names)), None) for names in folders]
    if not all(parts):
        return records
    return [replace(record, part=part) for record, part in zip(records, parts, strict=True)]
