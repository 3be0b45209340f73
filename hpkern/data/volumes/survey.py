"""Reading every file of a data set once, to check it and to learn its grids and labels."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from hpkern.data.contents import Content, Contents, content_of
from hpkern.data.volumes.case import Case, VolumeSet
from hpkern.data.volumes.files import check_not_blank, read_labels, read_volume
from hpkern.data.volumes.grid import Grid
from hpkern.data.volumes.volume import label_ids_in

MAX_LABELS = 255
_MAX_PROBLEMS_SHOWN = 50
_MAX_READERS = 4  # each holds a whole case in memory


@dataclass(frozen=True)
class Survey:
    grids: Mapping[str, Grid]
    """Each case's own grid, by its name."""
    label_ids: tuple[int, ...]
    """The ids of all label maps, sorted and without the background's 0."""
    contents: Contents = field(default_factory=dict)

    @property
    def spacing(self) -> tuple[float, ...]:
        """The median along each canonical axis."""
        spacings = [grid.canonical().spacing for grid in self.grids.values()]
        return tuple(np.median(spacings, axis=0).tolist())

    def shapes(self, spacing: Sequence[float]) -> list[tuple[int, ...]]:
        """The shape of each case on canonical axes at this spacing."""
        return [grid.canonical().with_spacing(spacing).shape for grid in self.grids.values()]


def check_volumes(found: VolumeSet, need_labels: bool) -> Survey:
    """Read every file once, and raise one ValueError that names all the bad ones.

    If one case has labels, all must have them; only an atlas may go without.
    """
    cases = [*found.cases, *filter(None, [found.atlas])]
    with ThreadPoolExecutor(min(_MAX_READERS, torch.get_num_threads())) as readers:
        findings = list(readers.map(_inspect, cases))
    problems = [*found.problems, *_conflicts(cases)]
    problems += [problem for each in findings for problem in each.problems]
    problems += _copies(found.cases, findings)
    unlabelled = [case for case in found.cases if case.labels is None]
    label_ids = sorted(set().union(*(each.label_ids for each in findings)))
    if len(unlabelled) < len(found.cases):
        problems += [f"{case.image} has no labels" for case in unlabelled]
        if not label_ids and not problems:
            problems.append("every label map is empty")
    elif need_labels and unlabelled:
        problems.append(f"no image has labels, {unlabelled[0].image} for one")
    if len(label_ids) > MAX_LABELS and not problems:
        problems.append(f"a set may have {MAX_LABELS} labels at most, got {len(label_ids)}")
    if problems := list(dict.fromkeys(problems)):
        shown = problems[:_MAX_PROBLEMS_SHOWN]
        if len(problems) > len(shown):
            shown.append(f"and {len(problems) - len(shown)} more")
        raise ValueError("\n  ".join([f"the data in {found.path} cannot be used:", *shown]))
    grids = {case.name: each.grid for case, each in zip(cases, findings, strict=True) if each.grid}
    contents = {name: content for each in findings for name, content in each.contents.items()}
    return Survey(grids, tuple(label_ids), contents)


class _Findings(NamedTuple):
    grid: Grid | None
    label_ids: list[int]
    problems: list[str]
    voxels: str | None
    """A digest that, unlike the image's content, leaves out the affine."""
    contents: dict[str, Content]


def _inspect(case: Case) -> _Findings:
    grid, voxels, problems, contents = None, None, [], {}
    ids: list[int] = []
    try:
        image = read_volume(case.image, case.items[0])
        grid = image.grid
        check_not_blank(case.image, image)
        voxels = content_of(case.image, image.values.numpy()).digest
        placed = np.frombuffer(voxels.encode(), np.uint8), grid.affine
        contents[f"image of {case.name}"] = content_of(case.image, *placed)
    except ValueError as error:
        problems.append(str(error))
    try:
        if case.labels:
            owner = (case.image, grid) if grid else None
            labels = read_labels(case.labels, case.items[1], owner)
            ids = label_ids_in(labels)
            contents[f"label map of {case.name}"] = content_of(case.labels, labels.values.numpy())
    except ValueError as error:
        problems.append(str(error))
    if len(ids) > MAX_LABELS:
        problems.append(
            f"{case.labels} holds {len(ids)} different values, but a set may have "
            f"{MAX_LABELS} labels at most; is it an image?"
        )
    return _Findings(grid, ids[: MAX_LABELS + 1], problems, voxels, contents)


def _copies(cases: Sequence[Case], findings: Sequence[_Findings]) -> list[str]:
    """One scan under two subjects could be both trained and tested on."""
    first: dict[str, Case] = {}
    return [
        f"{original.image} and {case.image} hold the same voxels, but are different subjects; "
        "remove one, or give both one subject in a CSV file"
        for case, found in zip(cases, findings, strict=False)
        if found.voxels
        and (original := first.setdefault(found.voxels, case)).subject != case.subject
    ]


def _conflicts(cases: Sequence[Case]) -> list[str]:
    images = Counter((os.path.normpath(case.image), case.items) for case in cases)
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
