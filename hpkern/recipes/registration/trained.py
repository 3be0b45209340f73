"""The network of a finished run."""

import math
import operator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from hpkern.data.volumes import Grid, Volume
from hpkern.models.voxelmorph import VoxelMorph
from hpkern.recipes.registration.placement import Placement
from hpkern.recipes.registration.settings import Settings, Variant
from hpkern.recipes.runner import load_run, trainings_named
from hpkern.recipes.runner.folder import NamedTraining
from hpkern.registration import Image

# The public sets of whole brains are 192 to 256 mm long, and hippocampus crops 40 to 58 mm.
_MAX_LENGTH_RATIO = 2


def build_network(settings: Settings, variant: str) -> VoxelMorph:
    return VoxelMorph(
        variant,
        settings.width,
        half_resolution=settings.half_resolution,
        squarings=settings.squarings,
        standardize=settings.standardize,
    )


@dataclass(frozen=True)
class Registrar:
    name: str
    """The training's name, such as "bpca/seed0"."""
    network: VoxelMorph
    placement: Placement
    passes: int
    synthetic: bool
    """Whether it has only seen synthetic deformations of the MNI152 brain."""
    lengths: tuple[float, float]
    """The least and the most that the longest side of a case measured, in millimetres."""

    @torch.no_grad()
    def displacement(self, moving: Tensor, fixed: Tensor) -> Tensor:
        """(N, 3, D, H, W) in voxels, from placed (N, 1, D, H, W) images."""
        device = self.network.head.weight.device
        return self.network(moving.to(device), fixed.to(device), self.passes)

    def field(self, moving: Volume, fixed: Volume, alignment: np.ndarray) -> Image:
        """What follows an alignment, as `hpkern.registration.register` takes it from a network."""
        placement = self.placement
        box = placement.grid_for(fixed.grid, placement.shape_for(fixed.grid))
        placed = placement.place(placement.prepare(moving), box, alignment)
        field = self.displacement(
            placed[None], placement.place(placement.prepare(fixed), box)[None]
        )[0]
        if not field.isfinite().all():
            raise ValueError(f"the network {self.name} gave a field that is not finite")
        # Nothing lies beside a single slice.
        has_depth = field.new_tensor(fixed.grid.canonical().shape).view(3, 1, 1, 1) > 1
        return Image(field * has_depth, box.affine)

    def centring(self, moving: Grid, fixed: Grid) -> np.ndarray:
        """The alignment that matches the centres, to a whole voxel of the network's."""
        return self.placement.centring(moving, fixed, self.placement.shape_for(fixed))

    def size_mismatch(self, moving: Grid, fixed: Grid) -> str | None:
        """Notice other anatomy by its size. One image may cover only a part of the other."""
        least, most = self.lengths
        lengths = moving.extent.max(), fixed.extent.max()
        if any(least / _MAX_LENGTH_RATIO <= each <= most * _MAX_LENGTH_RATIO for each in lengths):
            return None
        trained = " to ".join(dict.fromkeys(f"{each:.3g}" for each in self.lengths))
        return (
            f"the network was trained on images {trained} mm long, but these are {lengths[0]:.3g} "
            f"and {lengths[1]:.3g} mm long"
        )


class _Training(NamedTraining):
    variant: Variant
    validation_error: float | None


class _Results(BaseModel):
    placement: Placement
    trainings: list[_Training] = Field(min_length=1)
    lengths: tuple[float, float] | None = None
    """Runs from 0.2.0 have none."""


def load_registrar(run: Path, variant: str | None = None, device: str = "cpu") -> Registrar:
    """The best on validation of all trainings, or of those that "bpca" or "bpca/seed0" names."""
    saved = load_run(run, Settings)
    settings, results = saved.settings, saved.results(_Results)
    named = trainings_named(results.trainings, variant)
    best = min(named, key=lambda each: each.validation_error or 0)
    network = build_network(settings, best.variant)
    saved.load_weights(network, best.name)
    network.eval().to(device)
    # The training box fits the median case, unless --shape set it.
    box = max(map(operator.mul, results.placement.shape, results.placement.spacing))
    lengths = results.lengths or ((0, math.inf) if settings.shape else (box, box))
    synthetic = settings.data is None
    return Registrar(best.name, network, results.placement, settings.passes, synthetic, lengths)
