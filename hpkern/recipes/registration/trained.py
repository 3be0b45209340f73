"""The network of a finished run."""

import math
import operator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from hpkern.models.voxelmorph import VoxelMorph
from hpkern.recipes.registration.placement import Placement
from hpkern.recipes.registration.settings import Settings
from hpkern.recipes.runner import load_run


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
    """Of the training, such as "bpca/seed0"."""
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


def load_registrar(run: Path, variant: str | None = None, device: str = "cpu") -> Registrar:
    """The best on validation of all trainings, or of those that "bpca" or "bpca/seed0" names."""
    saved = load_run(run, Settings)
    named = saved.trainings_named(variant, "variant")
    best = min(named, key=lambda each: each["validation_error"] or 0)
    network = build_network(saved.settings, best["variant"])
    network.load_state_dict(saved.weights(best["name"]))
    network.eval().to(device)
    fields = saved.results["placement"]
    placement = Placement(**fields | {key: tuple(fields[key]) for key in ("spacing", "shape")})
    synthetic = saved.settings.data is None
    # Runs from 0.2.0 recorded only their box, which fits the median case unless --shape set it.
    box = max(map(operator.mul, placement.shape, placement.spacing))
    least, most = saved.results.get(
        "lengths", (0, math.inf) if saved.settings.shape else (box, box)
    )
    return Registrar(
        best["name"], network, placement, saved.settings.passes, synthetic, (least, most)
    )
