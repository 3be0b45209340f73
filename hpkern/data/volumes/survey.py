"""Reading every file of a data set once, to check it and to learn its grids and labels."""

import functools
import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hpkern.data.contents import Content, Contents, content_of
from hpkern.data.folders import first_few
from hpkern.data.volumes.case import Case, VolumeSet
from hpkern.data.volumes.files import check_not_blank
from hpkern.data.volumes.grid import Grid
from hpkern.data.volumes.volume import Volume, label_ids_in

MAX_LABELS = 255
_MAX_PROBLEMS_SHOWN = 50
_MAX_READERS = 4  # each holds a whole case in memory

Measure = Callable[[Volume, Volume], Any]
"""Takes a case's image and labels, and keeps something small of them."""


@dataclass(frozen=True)
class Survey:
    grids: Mapping[str, Grid]
    """Each case's own grid, by its name."""
    label_ids: tuple[int, ...]
    """The ids of all label maps, sorted and without the background's 0 or the ignore label."""
    contents: Contents = field(default_factory=dict)
    measures: Mapping[str, Any] = field(default_factory=dict)
    """What the `measure` of `check_volumes` gave for each labelled case, by its name."""
    notes: tuple[str, ...] = ()
    """What a user should know about how the data were read."""

    @property
    def spacing(self) -> tuple[float, ...]:
        """The median along each canonical axis."""
        spacings = [grid.canonical().spacing for grid in self.grids.values()]
        return tuple(np.median(spacings, axis=0).tolist())

    def shapes(self, spacing: Sequence[float]) -> list[tuple[int, ...]]:
        """The shape of each case on canonical axes at this spacing."""
        return [grid.canonical().with_spacing(spacing).shape for grid in self.grids.values()]


def check_volumes(
    found: VolumeSet,
    need_labels: bool,
    *,
    allow_channels: bool = False,
    measure: Measure | None = None,
) -> Survey:
    """Read every file once, and raise one ValueError that names all the bad ones.

    If one case has labels, all must have them; only an atlas may go without. Likewise all cases
    have the same channels, and all or none record their orientation.
    """
    cases = [*found.cases, *filter(None, [found.atlas])]
    with ThreadPoolExecutor(min(_MAX_READERS, torch.get_num_threads())) as readers:
        findings = list(readers.map(functools.partial(_inspect, measure=measure), cases))
    problems = [*found.problems, *_conflicts(cases)]
    problems += [problem for each in findings for problem in each.problems]
    problems += _copies(findings[: len(found.cases)])
    problems += _odd_channels(found, findings, allow_channels)
    problems += _odd_orientations(findings)
    problems += _undeclared_labels(found, findings)
    unlabelled = [case for case in found.cases if case.labels is None]
    all_ids = set().union(*(each.label_ids for each in findings))
    label_ids = sorted(all_ids - {found.ignore_label})
    if len(unlabelled) < len(found.cases):
        problems += [f"{case.image} has no labels" for case in unlabelled]
        if not label_ids and not problems:
            problems.append("every label map is empty")
    elif need_labels and unlabelled:
        problems += [f"no image has labels, {unlabelled[0].image} for one", *found.notes]
    if (count := len((all_ids | {found.ignore_label}) - {None})) > MAX_LABELS and not problems:
        problems.append(f"a set may have {MAX_LABELS} labels at most, got {count}")
    if problems := list(dict.fromkeys(problems)):
        shown = problems[:_MAX_PROBLEMS_SHOWN]
        if len(problems) > len(shown):
            shown.append(f"and {len(problems) - len(shown)} more")
        raise ValueError("\n  ".join([f"the data in {found.path} cannot be used:", *shown]))
    grids = {each.case.name: each.grid for each in findings if each.grid}
    contents = {name: content for each in findings for name, content in each.contents.items()}
    measures = {each.case.name: each.measured for each in findings}
    notes = (*found.notes, *_notes(found, grids, label_ids))
    return Survey(grids, tuple(label_ids), contents, measures, notes)


@dataclass
class _Findings:
    """Of one case. What could not be read stays unset."""

    case: Case
    grid: Grid | None = None
    channels: int = 0
    voxels: str | None = None
    """A digest that, unlike the image's content, leaves out the affine."""
    label_ids: list[int] = field(default_factory=list)
    measured: object = None
    contents: dict[str, Content] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def _inspect(case: Case, measure: Measure | None) -> _Findings:
    found = _Findings(case)
    try:
        image = case.read_image()
        found.grid, found.channels = image.grid, len(image.channels)
        check_not_blank(case.image, image)
        found.voxels = content_of(case.image, image.values.numpy()).digest
        placed = np.frombuffer(found.voxels.encode(), np.uint8), image.affine
        found.contents[f"image of {case.name}"] = content_of(case.image, *placed)
    except ValueError as error:
        found.problems.append(str(error))
    try:
        labels = case.read_labels(found.grid)
    except ValueError as error:
        found.problems.append(str(error))
        return found
    if case.labels and labels:
        if len(ids := label_ids_in(labels)) > MAX_LABELS:
            found.problems.append(
                f"{case.labels} holds {len(ids)} different values, but a set may have "
                f"{MAX_LABELS} labels at most; is it an image?"
            )
        found.label_ids = ids[: MAX_LABELS + 1]
        found.contents[f"label map of {case.name}"] = content_of(case.labels, labels.values.numpy())
    if measure and labels and not found.problems:
        found.measured = measure(image, labels)
    return found


def _copies(findings: Sequence[_Findings]) -> list[str]:
    """One scan under two subjects could be both trained and tested on."""
    first: dict[str, Case] = {}
    return [
        f"{original.image} and {each.case.image} hold the same voxels, but are different subjects; "
        "remove one, or give both one subject in a CSV file"
        for each in findings
        if each.voxels
        and (original := first.setdefault(each.voxels, each.case)).subject != each.case.subject
    ]


def _odd_channels(found: VolumeSet, findings: Sequence[_Findings], allowed: bool) -> list[str]:
    read = [each for each in findings if each.channels]
    has_several_files = any(case.more_channels for case in found.cases)
    if not allowed:
        wanted, reason = 1, "only one is taken here"
    elif len(found.channel_names) > 1 or (found.channel_names and has_several_files):
        wanted, reason = len(found.channel_names), f"the set names {list(found.channel_names)}"
    else:
        wanted = statistics.mode([each.channels for each in read] or [1])
        reason = f"others have {wanted}"
    return [
        f"{each.case.image} is a case of {each.channels} channels, but {reason}"
        for each in read
        if each.channels != wanted
    ]


def _odd_orientations(findings: Sequence[_Findings]) -> list[str]:
    """Beside oriented files, one without an orientation may be a mirror image."""
    oriented = [each.case for each in findings if each.grid and each.grid.is_oriented]
    return [
        f"{each.case.image} records no orientation, but {oriented[0].image} does; give it an affine"
        for each in findings
        if oriented and each.grid and not each.grid.is_oriented
    ]


def _undeclared_labels(found: VolumeSet, findings: Sequence[_Findings]) -> Iterator[str]:
    if declared := {*found.label_names, found.ignore_label} - {0, None}:
        for each in findings:
            if stray := [label for label in each.label_ids if label not in declared]:
                yield f"{each.case.labels} holds undeclared labels: {first_few(stray)}"


def _conflicts(cases: Sequence[Case]) -> list[str]:
    images = Counter(
        (os.path.normpath(file), case.items) for case in cases for file in case.image_files
    )
    problems = [f"{image} is listed {n} times" for (image, _), n in images.items() if n > 1]
    named: dict[str, set[str]] = defaultdict(set)
    parts: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        named[case.name].add(str(case.image))
        if case.part and case.part != "atlas":
            parts[case.subject].add(case.part)
    problems += [f"{sorted(files)} share one name" for files in named.values() if len(files) > 1]
    problems += [
        f"the subject {subject} is in more than one part of the split: {sorted(among)}"
        for subject, among in parts.items()
        if len(among) > 1
    ]
    return problems


def _notes(found: VolumeSet, grids: Mapping[str, Grid], label_ids: list[int]) -> Iterator[str]:
    if not any(grid.is_oriented for grid in grids.values()):
        yield "The files record no orientation, so their axes are used as they are stored."
    absent = [name for label, name in found.label_names.items() if label not in (0, *label_ids)]
    if label_ids and absent:
        yield f"Declared but in no label map, and so left out: {first_few(absent)}."
    if found.ignore_label is not None:
        yield f"Voxels with the ignore label, {found.ignore_label}, belong to no class."
