"""Optimising a field from coarse to fine.

Each round warps the moving scan by the field so far, and takes a few steps of gradient ascent on
the similarity with a small increment. The increment is then composed with the field.
Smoothing each gradient makes the increments smooth, and so invertible, and smoothing the field
after each round keeps it from following noise.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpkern.ops.spatial.functional import (
    compose_fields,
    gaussian_smooth,
    warp,
)
from hpkern.registration.affine import scale_of
from hpkern.registration.fields import resample_field
from hpkern.registration.images import Image, homogeneous, nonzero_box, voxel_size_for
from hpkern.registration.intensities import Scan
from hpkern.registration.similarity import Measure, coverage


class Level(NamedTuple):
    """Lengths are in the level's voxels."""

    shrinking: int
    radius: int  # of the correlation's window
    rate: float
    gradient_sigma: float
    field_sigma: float


# Chosen on a pair each of OASIS and IBSR, and 52 pairs of hippocampi.
LEVELS = Level(4, 2, 1.5, 1.4, 1.2), Level(2, 2, 1.5, 1.4, 1.2), Level(1, 3, 2.0, 1.8, 0.6)
_STEPS = 4  # in a round
_MOMENTUM = 0.6
_BACKING_OFF = 0.7  # after a step that made things worse
_MAX_INCREMENT = 2
_MAX_ROUNDS, _MIN_ROUNDS = 16, 2
_VOXELS_IN_ALL_ROUNDS = 3_000_000  # so the large levels, where a round gains least, have fewest
_MAX_VOXELS = 2**23  # of the finest level, which needs about 100 bytes for each
_WORTH_SHRINKING = 1.4  # by less, resampling blurs more than it saves
_MARGIN = 5  # voxels around the foreground
_MIN_HISTOGRAM_VOXELS = 12**3  # with fewer, a field can raise the information by chance
_INFORMATION_RATE = 0.3  # which makes its steps about as long as the correlation's


class Pyramid:
    """Copies of an aligned pair for each level, with the fixed scan cropped to what they show."""

    def __init__(self, moving: Scan, fixed: Scan, matrix: np.ndarray, by_correlation: bool) -> None:
        scale = scale_of(matrix)  # taken out, so that both scans are blurred alike
        moving, matrix = moving.scaled(1 / scale), homogeneous(np.eye(3) / scale) @ matrix
        fixed = fixed.cropped(*_shown_box(moving, fixed, matrix))
        finest = voxel_size_for(fixed.image, _MAX_VOXELS)
        self.stages: list[_Optimiser] = []
        for level in reversed(LEVELS):
            size = level.shrinking * finest
            fixed = fixed.shrunk(size)
            if size > _WORTH_SHRINKING * moving.image.spacing.min():
                moving = moving.shrunk(size)
            is_enough = by_correlation or fixed.image.values.numel() >= _MIN_HISTOGRAM_VOXELS
            if is_enough or not self.stages:
                self.stages.insert(
                    0, _Optimiser(moving, fixed, matrix, by_correlation, level, size)
                )

    def coarse(self, start: Image | None = None) -> Image | None:
        """All levels but the finest. A start skips the coarsest, which would blur it."""
        field = start
        for stage in self.stages[:-1]:
            if start is None or stage.level != LEVELS[0]:
                field = stage.optimise(field)
        return field

    def fine(self, start: Image | None) -> Image:
        return self.stages[-1].optimise(start)


@dataclass(frozen=True)
class _Optimiser:
    """One level, whose voxels are `size` mm wherever the fixed scan's are no coarser."""

    moving: Scan
    fixed: Scan
    matrix: np.ndarray
    by_correlation: bool
    level: Level
    size: float

    def optimise(self, start: Image | None) -> Image:
        level, grid = self.level, self.fixed.image
        if start is None:
            u = grid.values.new_zeros(1, 3, *grid.shape)
        else:
            u = resample_field(start, grid.shape, grid.affine).batch
        mapping = self.moving.image.indices_of(self.matrix @ grid.affine)[None]
        measure = Measure(self.fixed, self.by_correlation, level.radius)
        measure.weight = coverage(self.moving, grid, mapping, u).mul_(measure.weight)
        # Lengths are meant in millimetres, so they are fewer voxels along a coarse axis.
        fineness = (self.size / grid.spacing).clip(max=1)
        can_move = u.new_tensor(np.greater(grid.shape, 1)).view(3, 1, 1, 1)
        rate = level.rate * u.new_tensor(fineness**2).view(3, 1, 1, 1) * can_move
        # The rate is meant for the similarity summed over the voxels, and the loss is a mean.
        rate *= -measure.weight.sum() * (1 if self.by_correlation else _INFORMATION_RATE)
        rounds = min(max(_VOXELS_IN_ALL_ROUNDS // grid.values.numel(), _MIN_ROUNDS), _MAX_ROUNDS)
        velocity: Tensor | None = None
        for number in range(rounds):
            warped = warp(self.moving.image.batch, u, "border", affine=mapping)
            # At whole voxels the gradient is a one-sided difference, so rounds take turns of side.
            increment = (can_move * (-1e-3 if number % 2 else 1e-3)).expand_as(u).contiguous()
            last_loss = np.inf
            for _ in range(_STEPS):
                loss, step = _loss_and_gradient(measure, warped, increment)
                if loss > last_loss:
                    rate *= _BACKING_OFF
                last_loss, step = loss, gaussian_smooth(step, level.gradient_sigma * fineness)
                velocity = step if velocity is None else velocity.lerp_(step, 1 - _MOMENTUM)
                increment.addcmul_(velocity, rate)
                del step  # these are the largest tensors, so none outlives its use
            u = compose_fields(u, increment.clamp_(-_MAX_INCREMENT, _MAX_INCREMENT))
            del warped, increment
            u = gaussian_smooth(u, level.field_sigma * np.sqrt(fineness))
        return grid.with_values(u[0])


def _loss_and_gradient(measure: Measure, image: Tensor, field: Tensor) -> tuple[float, Tensor]:
    field = field.detach().requires_grad_()
    loss = measure.loss(warp(image, field, "border"), measure.weight)
    return loss.item(), torch.autograd.grad(loss, field)[0]


def _shown_box(moving: Scan, fixed: Scan, matrix: np.ndarray) -> tuple[list[int], list[int]]:
    """The part of the fixed grid in which either scan has foreground."""
    grid = fixed.image
    mapping = moving.image.indices_of(matrix @ grid.affine)
    shown = warp(moving.foreground()[None, None], affine=mapping, size=grid.shape, mode="nearest")
    margin = np.ceil(_MARGIN * grid.spacing.min() / grid.spacing)
    return nonzero_box(shown[0, 0] | fixed.foreground(), margin)
