"""The cases of a registration run: found, checked, split, and placed for the network."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hpkern.data.contents import Contents, content_of
from hpkern.data.volumes import Grid, Volume, check_volumes, find_volumes, split_volumes
from hpkern.data.volumes.case import Case as FileCase
from hpkern.data.volumes.case import VolumeSet
from hpkern.recipes.registration.placement import Placement
from hpkern.recipes.registration.settings import Settings
from hpkern.recipes.runner.folder import FORMAT

_BOX_STEP = 16  # a box of such multiples halves evenly at every level


class Case(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def subject(self) -> str: ...
    def read(self) -> tuple[Volume, Volume | None]: ...


@dataclass(frozen=True)
class Data:
    parts: Mapping[str, Sequence[Case]]
    atlas: Case | None
    """The moving image of every pair, or None for pairs of subjects. It is in no part."""
    prescribed: Sequence[tuple[Case, Case]]
    """The data set's own (moving, fixed) pairs."""
    grids: Mapping[str, Grid]
    labels: Mapping[int, str]
    """The scored ids in order, with their names. Empty if pairs have no labels."""
    placement: Placement
    contents: Contents
    skipped: Sequence[Path] = ()
    note: str = ""
    reading_notes: Sequence[str] = ()
    is_aligned: bool = False
    """Whether pairs get an affine alignment, and not only their centres matched."""

    def read(self, case: Case) -> tuple[Tensor, Tensor]:
        """The prepared image, and the classes: n for the nth label, and 0 for none."""
        image, labels = case.read()
        values = self.placement.prepare(image).values
        if labels is None or not self.labels:
            return values, torch.zeros_like(values, dtype=torch.uint8)
        ids = labels.values.int().contiguous()
        known = torch.tensor([0, *self.labels], dtype=torch.int32)
        classes = torch.searchsorted(known, ids, out_int32=True).clamp_(max=len(self.labels))
        return values, classes.masked_fill_(known[classes] != ids, 0).byte()


def load(settings: Settings, run_format: int = FORMAT) -> Data:
    data = _synthetic(settings) if settings.data is None else _from_files(settings, settings.data)
    placement = dataclasses.replace(data.placement, format=run_format)
    # Synthetic cases are deformed in place, and format 1 knew no alignment.
    is_aligned = settings.align == "affine" and settings.data is not None and run_format > 1
    return dataclasses.replace(data, placement=placement, is_aligned=is_aligned)


def _from_files(settings: Settings, path: Path) -> Data:
    found = find_volumes(path, settings.one_row_per_subject)
    survey = check_volumes(found, need_labels=settings.label_weight > 0)
    atlas, parts = _split(found, settings)
    ids = () if atlas and atlas.labels is None else survey.label_ids
    if atlas and not ids and settings.label_weight:
        raise ValueError(f"the label loss needs labels, and the atlas {atlas.image} has none")
    labels = _scored({each: found.label_names.get(each, f"label {each}") for each in ids}, settings)
    spacing = (settings.spacing,) * 3 if settings.spacing else survey.spacing
    median = np.median(survey.shapes(spacing), axis=0)
    box = np.where(median < _BOX_STEP, median, _BOX_STEP * np.floor(median / _BOX_STEP + 0.5))
    placement = _placement(
        settings, spacing, tuple(box.astype(int).tolist()), *survey.grids.values()
    )
    contents = dict(survey.contents)
    if names := [[case.name for case in pair] for pair in found.pairs]:
        contents["list of pairs"] = content_of(found.path, np.array(names))
    # Other scans of the atlas's subject are in no part.
    used = {atlas, *(case for part in parts.values() for case in part)}
    left_out = [case.image for case in [*found.cases, found.atlas] if case and case not in used]
    skipped = [*found.skipped, *left_out]
    return Data(
        parts,
        atlas,
        found.pairs,
        survey.grids,
        labels,
        placement,
        contents,
        skipped,
        reading_notes=survey.notes,
    )


def _split(
    found: VolumeSet, settings: Settings
) -> tuple[FileCase | None, dict[str, list[FileCase]]]:
    """The atlas, and the parts without its subject."""
    atlas = None if settings.pairs == "subject" else found.atlas
    if settings.atlas is not None:
        named = {case.name: case for case in [*found.cases, *filter(None, [found.atlas])]}
        if settings.atlas not in named:
            raise ValueError(
                f"the atlas must name a case, such as {found.cases[0].name}, got {settings.atlas!r}"
            )
        atlas = named[settings.atlas]
    others = tuple(case for case in found.cases if not atlas or case.subject != atlas.subject)
    shares = [settings.validation_share, settings.test_share]
    if atlas is None and settings.pairs != "atlas":
        shares = _two_subjects_each(shares, len({case.subject for case in others}))
    advice = "to train on every subject, pass --validation-share 0 --test-share 0"
    try:
        parts = split_volumes(dataclasses.replace(found, cases=others), settings.seed, *shares)
    except ValueError as error:
        raise ValueError(f"{error}; {advice}") from None
    subjects = sorted({case.subject for case in parts["train"]})
    if atlas is None and len(subjects) < 2:
        advice = f"; {advice}" if len(parts["train"]) < len(others) else ""
        raise ValueError(f"training pairs need two subjects, got {subjects}{advice}")
    if atlas is None and settings.pairs == "atlas":
        atlas = parts["train"][0]
        parts["train"] = [case for case in parts["train"] if case.subject != atlas.subject]
    return atlas, parts


def _two_subjects_each(shares: list[float], subjects: int) -> list[float]:
    """A held-out pair takes two subjects, if that leaves two to train on."""
    counts = [max(2, round(share * subjects)) if share else 0 for share in shares]
    return [count / subjects for count in counts] if subjects - sum(counts) >= 2 else shares


def _synthetic(settings: Settings) -> Data:
    from hpkern.recipes.registration import synthetic  # nilearn takes a second to import

    if settings.atlas is not None:
        raise ValueError(f"the atlas must name a case of --data, got {settings.atlas!r}")
    if (spacing := settings.spacing or synthetic.SPACING) < 1:
        raise ValueError(f"the MNI152 brain has voxels of 1 mm, got a spacing of {spacing}")
    brain, parts = synthetic.cases(spacing, settings.seed)
    grid = brain.image.grid
    return Data(
        parts,
        atlas=None if settings.pairs == "subject" else brain,
        prescribed=(),
        grids={case.name: grid for cases in ([brain], *parts.values()) for case in cases},
        labels=_scored(synthetic.LABEL_NAMES, settings),
        placement=_placement(settings, grid.spacing, grid.shape),
        contents={},
        note=synthetic.NOTE,
    )


def _scored(names: dict[int, str], settings: Settings) -> dict[int, str]:
    if absent := sorted(set(settings.scored_labels or ()) - names.keys()):
        raise ValueError(f"scored-labels must be among the data's {list(names)}, got {absent}")
    return {each: names[each] for each in sorted(settings.scored_labels or names)}


def _placement(
    settings: Settings, spacing: tuple[float, ...], box: tuple[int, ...], *grids: Grid
) -> Placement:
    placement = Placement(spacing, settings.shape or box, settings.padding, settings.rescale)
    placement.shape_for(*grids)  # refuses what is too large, before training
    return placement
