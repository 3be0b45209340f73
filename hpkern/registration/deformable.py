"""Optimising a field from coarse to fine.

Each round warps the moving scan by the field so far, and takes a few steps of gradient ascent on
the similarity with a small increment. The increment is then composed with the field.
Smoothing each gradient makes the increments smooth, and so invertible, and smoothing the field
after each round keeps it from following noise.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpkern.ops.spatial.functional import (
    compose_fields,
    gaussian_smooth,
    local_ncc,
    mutual_information,
    warp,
)
from hpkern.registration.fields import resample_field
from hpkern.registration.images import Image, nonzero_box, voxel_size_for
from hpkern.registration.intensities import Scan
from hpkern.registration.similarity import coverage, whole_windows, window_for


class Level(NamedTuple):
    """Lengths are in the level's voxels."""

    shrinking: int
    radius: int  # of the correlation's window
    rate: float
    gradient_sigma: float
    field_sigma: float


# Chosen on a pair each of OASIS and IBSR, and 32 pairs of hippocampi.
LEVELS = Level(4, 2, 1.5, 1.4, 1.2), Level(2, 2, 1.5, 1.4, 1.2), Level(1, 3, 2.0, 1.8, 0.6)
_STEPS = 4  # in a round
_MOMENTUM = 0.6
_MAX_INCREMENT = 2
_MAX_ROUNDS, _MIN_ROUNDS = 8, 2
_VOXELS_IN_ALL_ROUNDS = 3_000_000  # so the large levels, where a round gains least, have fewest
_MAX_VOXELS = 2**23  # of the finest level, which needs about 100 bytes for each
_MARGIN = 5  # voxels around the foreground
_BINS = 24
_INFORMATION_WEIGHT = 0.3  # which makes its steps about as long as the correlation's


class Pyramid:
    """Copies of an aligned pair for each level, with the fixed scan cropped to what they show."""

    def __init__(self, moving: Scan, fixed: Scan, matrix: np.ndarray, by_correlation: bool) -> None:
        self.matrix, self.by_correlation = matrix, by_correlation
        fixed = fixed.cropped(*_shown_box(moving, fixed, matrix))
        self.size = voxel_size_for(fixed.image, _MAX_VOXELS)
        self.pairs: dict[int, tuple[Scan, Scan]] = {}
        for level in reversed(LEVELS):
            moving, fixed = (each.shrunk(level.shrinking * self.size) for each in (moving, fixed))
            self.pairs[level.shrinking] = moving, fixed

    def optimise(self, start: Image | None = None, levels: Sequence[Level] = LEVELS) -> Image:
        """The field, on the grid of the last level."""
        field = start
        for level in levels:
            field = self._optimise_level(field, level)
        assert field is not None
        return field

    def _optimise_level(self, start: Image | None, level: Level) -> Image:
        moving, fixed = self.pairs[level.shrinking]
        grid = fixed.image
        if start is None:
            u = grid.values.new_zeros(1, 3, *grid.shape)
        else:
            u = resample_field(start, grid.shape, grid.affine).batch
        mapping = moving.image.indices_of(self.matrix @ grid.affine)[None]
        gradient_of = self._gradient_function(fixed, level, coverage(moving, grid, mapping, u))
        # Lengths are meant in millimetres, so they are fewer voxels along a coarse axis.
        fineness = (level.shrinking * self.size / grid.spacing).clip(max=1)
        # Nothing lies beside a single slice.
        rates = np.where(np.equal(grid.shape, 1), 0, level.rate * fineness**2)
        rate = u.new_tensor(rates).view(3, 1, 1, 1)
        rounds = min(max(_VOXELS_IN_ALL_ROUNDS // grid.values.numel(), _MIN_ROUNDS), _MAX_ROUNDS)
        velocity: Tensor | None = None
        for number in range(rounds):
            warped = warp(moving.image.batch, u, "border", affine=mapping)
            # At whole voxels the gradient is a one-sided difference, so rounds take turns of side.
            increment = torch.full_like(u, -1e-3 if number % 2 else 1e-3)
            for _ in range(_STEPS):
                step = gaussian_smooth(
                    gradient_of(warped, increment), level.gradient_sigma * fineness
                )
                velocity = step if velocity is None else velocity.lerp_(step, 1 - _MOMENTUM)
                increment.addcmul_(velocity, rate)
                del step
            u = compose_fields(u, increment.clamp_(-_MAX_INCREMENT, _MAX_INCREMENT))
            del warped, increment
            u = gaussian_smooth(u, level.field_sigma * np.sqrt(fineness))
        return grid.with_values(u[0])

    def _gradient_function(
        self, fixed: Scan, level: Level, covered: Tensor
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """From an image and a field to the field's gradient of the similarity, summed over voxels."""
        target = fixed.image.batch
        window = window_for(fixed.image, level.radius) if self.by_correlation else [1, 1, 1]
        weight = covered.mul_(whole_windows(fixed, window))
        upstream = -weight.sum() * (1 if self.by_correlation else _INFORMATION_WEIGHT)

        def gradient_of(image: Tensor, field: Tensor) -> Tensor:
            field = field.detach().requires_grad_()
            warped = warp(image, field, "border")
            if self.by_correlation:
                loss = local_ncc(warped, target, window, weight=weight)
            else:
                loss = mutual_information(warped, target, _BINS, value_range=(0, 1), weight=weight)
            return torch.autograd.grad(loss, field, upstream)[0]

        return gradient_of


def _shown_box(moving: Scan, fixed: Scan, matrix: np.ndarray) -> tuple[list[int], list[int]]:
    """The part of the fixed grid in which either scan has foreground."""
    grid = fixed.image
    mapping = moving.image.indices_of(matrix @ grid.affine)
    shown = warp(moving.foreground()[None, None], affine=mapping, size=grid.shape, mode="nearest")
    margin = np.ceil(_MARGIN * grid.spacing.min() / grid.spacing)
    return nonzero_box(shown[0, 0] | fixed.foreground(), margin)
