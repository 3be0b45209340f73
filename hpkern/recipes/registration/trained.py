"""The network of a finished run."""

import math
import operator
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from hpkern.models.voxelmorph import VoxelMorph
from hpkern.recipes.registration.placement import Placement
from hpkern.recipes.registration.settings import Settings, Variant
from hpkern.recipes.runner import load_run, trainings_named
from hpkern.recipes.runner.folder import NamedTraining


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
        """(N, 3, D, H, W) in voxels, on the device of the placed (N, 1, D, H, W) images."""
        device = self.network.head.weight.device
        return self.network(moving.to(device), fixed.to(device), self.passes).to(fixed.device)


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
