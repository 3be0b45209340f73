"""The ways in which a data set of volumes can be arranged on disk."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hpkern.data.folders import unused_files
from hpkern.data.volumes.case import VolumeSet
from hpkern.data.volumes.formats import FORMATS
from hpkern.data.volumes.layouts import dataset_json, folders, table


class Layout(NamedTuple):
    find: Callable[[Path], list[Path]]
    """From what the user gave, the files or folders that describe a set in this layout."""
    read: Callable[[Path], VolumeSet]
    """The cases that one of those describes."""


LAYOUTS = (
    Layout(dataset_json.find, dataset_json.read),
    Layout(table.find, table.read),
    Layout(dataset_json.find_below, dataset_json.read),
    Layout(folders.find, folders.read),
)
"""The first that finds anything is used."""


def find_volumes(path: Path) -> VolumeSet:
    """The cases of a folder, a CSV file or a data set's JSON file."""
    if not path.exists():
        raise FileNotFoundError(f"the data {path} does not exist")
    for layout in LAYOUTS:
        if sources := layout.find(path):
            break
    else:
        raise ValueError(f"expected a folder, a .csv file or a .json file as data, got {path}")
    if len(sources) > 1:
        raise ValueError(
            f"{path} has several lists of cases, {list(map(str, sources))}; "
            "pass the one you mean as the data"
        )
    found = layout.read(sources[0])
    if not found.cases and not found.problems:
        raise ValueError(f"{sources[0]} holds no cases; volumes end in one of {', '.join(FORMATS)}")
    skipped = unused_files([path], [*sources, *_files_of(found)])
    return dataclasses.replace(found, skipped=tuple(skipped))


def _files_of(found: VolumeSet) -> list[Path]:
    cases = [*found.cases, *filter(None, [found.atlas])]
    files = [file for case in cases for file in (case.image, case.labels) if file]
    headers = [file for file in files if file.suffix == ".hdr"]
    return files + [header.with_suffix(other) for header in headers for other in (".img", ".mat")]
