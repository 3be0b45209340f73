"""The ways in which a data set of volumes can be arranged on disk."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hpkern.data.folders import first_few, unused_files
from hpkern.data.subjects import merged, repeats, spelt_alike
from hpkern.data.volumes.case import Case, VolumeSet, files_read_for
from hpkern.data.volumes.formats import FORMATS
from hpkern.data.volumes.layouts import dataset_json, folders, table
from hpkern.data.volumes.layouts.names import person_in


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


def find_volumes(path: Path, one_row_per_subject: bool = False) -> VolumeSet:
    """The cases of a folder, a CSV file or a data set's JSON file.

    A CSV file must name the subjects, unless the caller vouches for `one_row_per_subject`.
    """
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
    if not (found.names_subjects or one_row_per_subject):
        unused = " ".join(["", *found.notes])
        raise ValueError(
            f"{sources[0]} does not say whose scans its rows are, so one person could be in both "
            "training and test. Add a column named subject, or pass --one-row-per-subject if no "
            f"person has two rows.{unused}"
        )
    cases = [*found.cases, *filter(None, [found.atlas])]
    skipped = unused_files([path], [*sources, *files_read_for(cases)])
    subjects, notes = spelt_alike(case.subject for case in cases), found.notes
    if layout.read is not table.read:  # only a table states its subjects
        guessed, subjects = subjects, merged(subjects, repeats(map(person_in, subjects)))
        pairs = zip(guessed, subjects, strict=True)
        if joined := [*dict.fromkeys(f"{own} with {new}" for own, new in pairs if own != new)]:
            notes += (f"Taken for one person by their names: {first_few(joined)}.",)
    found = _with_subjects(found, cases, subjects)
    return dataclasses.replace(found, skipped=tuple(skipped), notes=notes)


def _with_subjects(found: VolumeSet, cases: list[Case], subjects: list[str]) -> VolumeSet:
    spelt = zip(cases, subjects, strict=True)
    new = {case: dataclasses.replace(case, subject=subject) for case, subject in spelt}
    return dataclasses.replace(
        found,
        cases=tuple(new[case] for case in found.cases),
        pairs=tuple((new.get(a, a), new.get(b, b)) for a, b in found.pairs),
        atlas=found.atlas and new[found.atlas],
    )
