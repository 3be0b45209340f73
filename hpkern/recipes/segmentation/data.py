"""The cases of a segmentation run, and the random patches that it trains on."""

import functools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpkern.data.contents import Contents
from hpkern.data.volumes import Volume, check_volumes, find_volumes, resample, split_volumes
from hpkern.data.volumes.cache import CaseCache
from hpkern.data.volumes.case import Case as FileCase
from hpkern.data.volumes.survey import Survey
from hpkern.recipes.runner.folder import FORMAT
from hpkern.recipes.segmentation.familiar import Seen
from hpkern.recipes.segmentation.intensities import CaseValues, Histogram, describe, fit_channels
from hpkern.recipes.segmentation.network import MIN_PATCH, PATCH_STEP
from hpkern.recipes.segmentation.segmenter import Segmenter
from hpkern.recipes.segmentation.settings import Settings

# The slabs are coronal, because a left and a right one would mirror each other.
_MNI152_SLABS = {"train": [(24, 72), (136, 210)], "validation": [(72, 104)], "test": [(104, 136)]}
_CENTRES_PER_CLASS = 2000
_MIN_LABELLED_SHARE = 0.1  # patches are drawn around labels, so they hold more than the scans do


class Slab(NamedTuple):
    """A case that is part of the MNI152 brain."""

    name: str
    image: Volume
    truth: Volume
    subject: str = "MNI152"

    def read(self) -> tuple[Volume, Volume]:
        return self.image, self.truth


Case = FileCase | Slab


@dataclass(frozen=True)
class Data:
    parts: Mapping[str, Sequence[Case]]
    label_names: list[str]
    """The name of each class but the background."""
    segmenter: Segmenter
    seen: Seen
    contents: Contents
    skipped: Sequence[Path] = ()
    notes: Sequence[str] = ()
    background_lead: float = 0
    """How far the background's score starts above the others."""


def load(settings: Settings, run_format: int = FORMAT) -> Data:
    """Find, check and split the cases, and choose the spacing, the patch and any CT window."""
    if settings.data is None:
        return _mni152(settings, run_format)
    found = find_volumes(settings.data, settings.one_row_per_subject)
    measure = functools.partial(CaseValues.of, ignore_label=found.ignore_label)
    survey = check_volumes(found, need_labels=True, allow_channels=True, measure=measure)
    parts = split_volumes(found, settings.seed, settings.validation_share, settings.test_share)
    segmenter = _segmenter(settings, survey, run_format)
    lead = 0.0
    if run_format > 1:
        training = [survey.measures[case.name] for case in parts["train"]]
        channels = fit_channels(training, found.channel_names, settings.modality)
        segmenter = replace(segmenter, channels=channels, ignore_label=found.ignore_label)
        lead = _background_lead(training, len(survey.label_ids))
    for name, grid in survey.grids.items():
        try:
            segmenter.working_grid(grid)
        except ValueError as error:
            raise ValueError(f"the case {name} is too large: {error}") from None
    names = [found.label_names.get(each, f"label {each}") for each in survey.label_ids]
    histograms = [survey.measures[case.name].histograms for case in found.cases]
    seen = Seen.of(list(survey.grids.values()), histograms)
    notes = [*survey.notes, describe(segmenter.channels)]
    return Data(parts, names, segmenter, seen, survey.contents, found.skipped, notes, lead)


def _background_lead(training: Sequence[CaseValues], labels: int) -> float:
    """The log odds of the background against one label.

    A network that must first learn how rare the labels are often loses a small one for good.
    """
    share = max(_MIN_LABELLED_SHARE, statistics.fmean(case.labelled_share for case in training))
    return math.log(max(1, (1 - share) / share * labels))


def _segmenter(settings: Settings, survey: Survey, run_format: int) -> Segmenter:
    spacing = (settings.spacing,) * 3 if settings.spacing else survey.spacing
    steps = np.round(np.median(survey.shapes(spacing), axis=0) / PATCH_STEP)
    patch = (PATCH_STEP * steps).clip(MIN_PATCH, settings.patch).astype(int)
    return Segmenter(spacing, tuple(patch.tolist()), (0, *survey.label_ids), format=run_format)


def _mni152(settings: Settings, run_format: int) -> Data:
    from hpkern.data import mni152  # nilearn takes a second to import

    brain = mni152.load()

    def slab(start: int, stop: int) -> Slab:
        image, truth = (Volume(each[20:-20, start:stop, :-28], np.eye(4)) for each in brain)
        return Slab(f"coronal slices {start} to {stop - 1}", image, truth)

    slabs = {part: [slab(*each) for each in ranges] for part, ranges in _MNI152_SLABS.items()}
    grids = {each.name: each.image.grid for part in slabs.values() for each in part}
    segmenter = _segmenter(settings, Survey(grids, (1, 2)), run_format)
    whole = Volume(brain[0], np.eye(4))
    seen = Seen.of([whole.grid, *grids.values()], [[Histogram.of(whole.values)]])
    note = (
        "Without --data, the cases are slabs of one average brain, labelled by its own tissue "
        f"maps. This shows that the recipe works, and cannot rank the pools. {mni152.CREDIT}."
    )
    return Data(slabs, list(mni152.CLASSES[1:]), segmenter, seen, {}, notes=[note])


class Patches:
    """Item i is a random patch of case i. Half hold a labelled voxel, of a class drawn evenly."""

    def __init__(
        self, cases: Sequence[Case], segmenter: Segmenter, settings: Settings, scratch: Path
    ) -> None:
        self.segmenter, self.settings = segmenter, settings
        self.prepared = CaseCache(cases, self._prepare, spill=scratch)

    def __len__(self) -> int:
        return len(self.prepared)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, classes, centres = self.prepared[index]
        patch = torch.tensor(self.segmenter.patch)
        room = torch.tensor(classes.shape) - patch  # the largest corner that keeps the patch inside
        low, high = torch.zeros_like(room), room
        if centres and _chance(0.5):
            centre = _pick(_pick(centres))
            low, high = (
                (centre - 3 * patch // 4).clamp(low, room),
                (centre - patch // 4).clamp(low, room),
            )
        corner = low + (torch.rand(3) * (high - low + 1)).long()
        box = (slice(None), *map(slice, corner.tolist(), (corner + patch).tolist()))
        image, classes = image[box], classes[None][box]
        if self.settings.mirror and _chance(0.5):
            image, classes = image.flip(1), classes.flip(1)
        if self.settings.augment:
            gain, gamma = torch.empty(2, len(image), 1, 1, 1).uniform_(-0.15, 0.15).exp()
            image = gain * image**gamma
        return image, classes

    def _prepare(self, case: Case) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The image, each voxel's class, and some voxels of each class that is present.

        Voxels with the ignore label get the class after the last.
        """
        image, truth = case.read()
        assert truth is not None
        prepared = self.segmenter.prepare(image)
        ids = resample(truth, prepared.grid).values.int().contiguous()
        known = torch.tensor(self.segmenter.label_ids, dtype=torch.int32)
        classes = torch.searchsorted(known, ids, out_int32=True).byte()
        if self.segmenter.ignore_label is not None:
            classes.masked_fill_(ids == self.segmenter.ignore_label, len(known))
        return prepared.values, classes, _centres(classes, len(known))


def _centres(classes: Tensor, count: int) -> list[Tensor]:
    """The indices (n, 3) of some voxels of each class below `count` but the background."""
    flat = classes.flatten()
    labelled = flat.nonzero()[:, 0]
    in_order, order = flat[labelled].sort(stable=True)
    by_class = labelled[order].split(in_order.bincount(minlength=1).tolist())[1:count]
    chosen = (each[:: len(each) // _CENTRES_PER_CLASS + 1] for each in by_class if len(each))
    return [torch.stack(torch.unravel_index(each, classes.shape), 1) for each in chosen]


def _chance(probability: float) -> bool:
    return bool(torch.rand(()) < probability)


def _pick(items: Sequence[Tensor] | Tensor) -> Tensor:
    return items[int(torch.randint(len(items), ()))]
