"""Which case is moved onto which. Two cases of one subject are never drawn as a pair."""

import functools
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hpkern.data.folders import first_few
from hpkern.data.volumes import Volume
from hpkern.data.volumes.cache import CaseCache
from hpkern.recipes.registration.data import Case, Data
from hpkern.recipes.registration.settings import DEFAULT_STEPS, Settings
from hpkern.registration.affine import find_alignment
from hpkern.registration.images import Image
from hpkern.registration.intensities import Scan, prepare

_MAX_TRAINING_PAIRS_SCORED = 8


class Pair(NamedTuple):
    moving: Tensor
    moving_classes: Tensor
    fixed: Tensor
    fixed_classes: Tensor


class TrainingCases:
    """The atlas, if there is one, and then the training cases.

    Aligning every pair that training draws would take longer than the training. So each case is
    aligned once with a reference, and a pair's alignment goes by way of that.
    """

    def __init__(self, data: Data, scratch: Path | None) -> None:
        self.data, self.cases = data, [*filter(None, [data.atlas]), *data.parts["train"]]
        self.prepared = CaseCache(self.cases, data.read, spill=scratch)
        by_size = sorted(self.cases, key=lambda case: data.grids[case.name].extent.prod())
        reference = data.atlas or by_size[len(by_size) // 2]
        self.from_reference = _alignments(data, [(case, reference) for case in self.cases])

    def pair(self, moving: int, fixed: int) -> Pair:
        """In the training box."""
        to_moving, to_fixed = self.from_reference[moving], self.from_reference[fixed]
        alignment = (
            None if to_moving is None or to_fixed is None else to_moving @ np.linalg.inv(to_fixed)
        )
        cases = self.cases[moving], self.cases[fixed]
        volumes = self.prepared[moving], self.prepared[fixed]
        return _placed(self.data, cases, volumes, self.data.placement.shape, alignment)


class TrainingPairs:
    """Every pair of one training, in order. In an epoch each case is the fixed image once.

    With `both_directions` it is then the moving image of the same partner.
    """

    def __init__(self, prepared: TrainingCases, data: Data, settings: Settings, seed: int) -> None:
        self.prepared, self.seed, self.has_atlas = prepared, seed, data.atlas is not None
        self.subjects = np.unique([case.subject for case in prepared.cases], return_inverse=True)[1]
        self.mirror = settings.mirror == "always" or (settings.mirror == "atlas" and self.has_atlas)
        self.directions = 2 if settings.both_directions and not self.has_atlas else 1
        self.cases = len(data.parts["train"])
        self.steps_per_epoch = -(-self.cases * self.directions // settings.batch_size)
        by_epochs = settings.epochs and settings.epochs * self.steps_per_epoch
        self.steps = by_epochs or settings.steps or DEFAULT_STEPS
        self.length = min(self.steps, settings.max_steps or self.steps) * settings.batch_size

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Pair:
        volumes = self.prepared.pair(*self.indices(index))
        axes = [axis for axis in (1, 2, 3) if self.mirror and torch.rand(()) < 0.5]
        return Pair(*(each.flip(axes) if axes else each for each in volumes))

    def indices(self, index: int) -> tuple[int, int]:
        """Where the moving and the fixed case stand in `prepared`."""
        draw, reverse = divmod(index, self.directions)
        epoch, place = divmod(draw, self.cases)
        fixed = int(np.random.default_rng([self.seed, epoch]).permutation(self.cases)[place])
        if self.has_atlas:
            return 0, 1 + fixed
        others = np.flatnonzero(self.subjects != self.subjects[fixed])
        moving = int(np.random.default_rng([self.seed, epoch, 1 + place]).choice(others))
        return (fixed, moving) if reverse else (moving, fixed)


class ScoredPairs:
    """A part's fixed list of pairs. Each has a box of its own, so that nothing is cropped."""

    def __init__(self, data: Data, part: str) -> None:
        self.data, self.part, self.cases = data, part, _pairs_of(data, part)
        if part == "train":
            self.cases = self.cases[:_MAX_TRAINING_PAIRS_SCORED]
        self.alignments = _alignments(data, self.cases)
        self.prepared = CaseCache(range(len(self.cases)), self._read, cache_bytes=0)

    def keep_in(self, folder: Path) -> Self:
        """Cache the pairs, using this folder once memory is full. Validation reads them often."""
        self.prepared = CaseCache(range(len(self.cases)), self._read, spill=folder)
        return self

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> tuple[int, Pair]:
        return index, Pair(*self.prepared[index])

    def _read(self, index: int) -> list[Tensor]:
        moving, fixed = cases = self.cases[index]
        shape = self.data.placement.shape_for(*(self.data.grids[case.name] for case in cases))
        volumes = self.data.read(moving), self.data.read(fixed)
        return list(_placed(self.data, cases, volumes, shape, self.alignments[index]))


def _alignments(data: Data, pairs: Sequence[tuple[Case, Case]]) -> list[np.ndarray | None]:
    """Each (moving, fixed) pair's, or None where only their centres are to be matched."""
    if not data.is_aligned:
        return [None] * len(pairs)
    cases = {case.name: case for pair in pairs for case in pair}

    @functools.lru_cache(maxsize=2)
    def scan(name: str) -> Scan:
        image, _ = cases[name].read()
        return prepare(Image(image.values, image.affine), None)

    found = [find_alignment(scan(moving.name), scan(fixed.name)) for moving, fixed in pairs]
    failed = [
        f"{a.name} with {b.name}"
        for (a, b), each in zip(pairs, found, strict=True)
        if each.is_noise
    ]
    if failed:
        warnings.warn(
            f"no affine map aligns {first_few(failed)}, so their centres are matched", stacklevel=2
        )
    return [None if each.is_noise else each.matrix for each in found]


def _placed(
    data: Data,
    cases: tuple[Case, Case],
    volumes: tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]],
    shape: Sequence[int],
    alignment: np.ndarray | None,
) -> Pair:
    """Two cases' images and classes, in the fixed one's box."""
    placement, (moving, fixed) = data.placement, (data.grids[case.name] for case in cases)
    box = placement.grid_for(fixed, shape)
    if alignment is None:
        alignment = placement.centring(moving, fixed, shape)
    return Pair(
        *(placement.place(Volume(each, moving.affine), box, alignment) for each in volumes[0]),
        *(placement.place(Volume(each, fixed.affine), box) for each in volumes[1]),
    )


def _pairs_of(data: Data, part: str) -> list[tuple[Case, Case]]:
    """From the atlas, or as the data set prescribes, or else from the next subject in the part.

    A part with one subject takes its moving image from the training cases.
    """
    cases = data.parts[part]
    if data.atlas:
        return [(data.atlas, fixed) for fixed in cases]
    names = {case.name for case in cases}
    prescribed = [pair for pair in data.prescribed if {each.name for each in pair} <= names]
    return prescribed or [
        (_first_of_another_subject(fixed, cases[place:], cases, data.parts["train"]), fixed)
        for place, fixed in enumerate(cases)
    ]


def _first_of_another_subject(case: Case, *candidates: Sequence[Case]) -> Case:
    return next(each for each in itertools.chain(*candidates) if each.subject != case.subject)
