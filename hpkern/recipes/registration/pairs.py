"""Which case is moved onto which. Two cases of one subject are never drawn as a pair."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hpkern.data.volumes.cache import CaseCache
from hpkern.recipes.registration.data import Case, Data
from hpkern.recipes.registration.settings import DEFAULT_STEPS, Settings

_MAX_TRAINING_PAIRS_SCORED = 8


class Pair(NamedTuple):
    moving: Tensor
    moving_classes: Tensor
    fixed: Tensor
    fixed_classes: Tensor


def training_cases(data: Data, scratch: Path | None) -> CaseCache[tuple[Tensor, Tensor]]:
    """The atlas, if there is one, and then the training cases, in the training box."""
    cases = [*filter(None, [data.atlas]), *data.parts["train"]]
    return CaseCache(cases, functools.partial(data.read, shape=data.placement.shape), spill=scratch)


class TrainingPairs:
    """Every pair of one training, in order. In an epoch each case is the fixed image once.

    With `both_directions` it is then the moving image of the same partner.
    """

    def __init__(
        self, prepared: CaseCache[tuple[Tensor, Tensor]], data: Data, settings: Settings, seed: int
    ) -> None:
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
        moving, fixed = self.indices(index)
        volumes = [*self.prepared[moving], *self.prepared[fixed]]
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
        self.data, self.cases = data, _pairs_of(data, part)
        if part == "train":
            self.cases = self.cases[:_MAX_TRAINING_PAIRS_SCORED]
        self.prepared = CaseCache(self.cases, self._read, cache_bytes=0)

    def keep_in(self, folder: Path) -> Self:
        """Cache the pairs, using this folder once memory is full. Validation reads them often."""
        self.prepared = CaseCache(self.cases, self._read, spill=folder)
        return self

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> tuple[int, Pair]:
        return index, Pair(*self.prepared[index])

    def _read(self, pair: tuple[Case, Case]) -> list[Tensor]:
        shape = self.data.placement.shape_for(*(self.data.grids[case.name] for case in pair))
        return [volume for case in pair for volume in self.data.read(case, shape)]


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
