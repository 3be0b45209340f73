"""Moving pixels: turns and flips alone, or with a zoom and an elastic warp in one resampling.

A random quarter turn followed by random flips is one of the square's eight symmetries, all equally
likely. So is a random transposition followed by random flips, which is what is drawn here.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hpkern._runtime import eager
from hpkern._runtime.eager import may_run_natively
from hpkern._runtime.memory import with_huge_pages
from hpkern.ops.color.arguments import KERNEL_DTYPES
from hpkern.ops.color.cpu_only import has_cpu_kernel

_KNOT_SPACING = 8  # pixels; with σ ≥ 9 the field's variance ripples by less than 1e-5
_MARGIN = 40  # pixels of noise beyond each border, over 3.6σ
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_OF_SIZE = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}


def uniform(count: int, low: float, high: float, device: torch.device) -> Tensor:
    """One draw per image, in a shape that broadcasts against a batch."""
    return torch.empty(count, 1, 1, 1, dtype=torch.float32, device=device).uniform_(low, high)


class Symmetries(NamedTuple):
    """
    Attributes:
        choices: (N, 3) booleans: flip the rows, flip the columns, then transpose.
        size: The result's height and width.
    """

    choices: Tensor
    size: tuple[int, int]

    @classmethod
    def draw(cls, images: Tensor, may_change_shape: bool) -> "Symmetries":
        count, _, height, width = images.shape
        choices = torch.randint(2, (count, 3), dtype=torch.bool, device=images.device)
        if height != width:
            if not may_change_shape:
                choices[:, 2] = False
            elif choices[0, 2]:
                height, width = width, height
        return cls(choices, (height, width))

    def move(self, source: Tensor, out: Tensor) -> None:
        if may_run_natively(source) and not source.is_complex():
            if source.dtype not in KERNEL_DTYPES:  # only the size of a value matters
                source, out = (x.view(_OF_SIZE[x.element_size()]) for x in (source, out))
            choices = self.choices.cpu()  # a mask may have stayed behind its image
            eager.kernels("cpu", "augment").turn(source, with_huge_pages(out), choices)
        elif source.is_cpu or source.shape[2:] != self.size:
            self.move_one_by_one(_signed(source), _signed(out))
        else:
            self.move_together(_signed(source), _signed(out))

    def move_one_by_one(self, source: Tensor, out: Tensor) -> None:
        for index, (rows, columns, transpose) in enumerate(self.choices.tolist()):
            axes = [1] * rows + [2] * columns
            image = source[index].flip(axes) if axes else source[index]
            out[index] = image.mT if transpose else image

    def move_together(self, source: Tensor, out: Tensor) -> None:
        """More passes, but few launches and no wait for the choices: for a GPU."""
        rows, columns, transpose = self.choices.T[..., None, None, None]
        source = torch.where(rows, source.flip(2), source)
        source = torch.where(columns, source.flip(3), source)
        is_square = self.size[0] == self.size[1]
        out.copy_(torch.where(transpose, source.mT, source) if is_square else source)


def warp(images: Tensor, symmetries: Symmetries, with_nearest: bool) -> tuple[Tensor, Any]:
    """Turn, zoom and bend at random: new colours in [0, 1], and `nearest_pixels` or None."""
    count, device, (choices, size) = images.shape[0], images.device, symmetries
    strength, sigma = uniform(count, 80, 120, device), uniform(count, 9, 11, device)
    knots = sigma.new_empty(count, 2, *(len(_knots(length)) for length in size)).normal_()
    zoom = uniform(count, 0.8, 1.2, device)
    if has_cpu_kernel(images):
        colours = with_huge_pages(zoom.new_empty(count, 3, *size))
        nearest = None
        if with_nearest:
            nearest = zoom.new_empty(count, 1, math.prod(size), dtype=torch.int64)
        kernels = eager.kernels("cpu", "augment")
        kernels.warp(images, colours, nearest, choices, zoom, knots, strength, sigma)
        return colours, nearest
    field = elastic_field(knots, strength, sigma, size)
    grid = sampling_grid(choices, zoom, field, images.shape[2:])
    colours = images.float().mul_(1 / 255) if images.dtype == torch.uint8 else images.clamp(0, 1)
    return resample(colours, grid), nearest_pixels(grid, images.shape[2:]) if with_nearest else None


def elastic_field(knots: Tensor, strength: Tensor, sigma: Tensor, size: tuple[int, int]) -> Tensor:
    """(N, 2, H, W) displacements in pixels, distributed as strength × Gaussian_σ(U(−1, 1)).

    So smooth a field is normal and is fixed by its covariance. Standard normal noise at every
    eighth pixel, the `knots`, gives the same covariance, and is spread out by two matrix products.
    """
    weights = _gaussian_weights(sigma, max(size))
    down, across = (weights[..., :length, : len(_knots(length))] for length in size)
    noise = knots * (strength * _KNOT_SPACING / (math.sqrt(3) * 2 * math.pi * sigma**2))
    with torch.autocast(sigma.device.type, enabled=False):
        rows = (down @ noise).flatten(1, 2)
        return torch.bmm(rows, across[:, 0].mT).unflatten(1, (2, size[0]))


def _knots(length: int) -> range:
    return range(-_MARGIN, length + _MARGIN, _KNOT_SPACING)


def _gaussian_weights(sigma: Tensor, length: int) -> Tensor:
    knots = _knots(length)
    positions = torch.arange(knots.start, knots.stop, dtype=torch.float32, device=sigma.device)
    distances = positions[_MARGIN : _MARGIN + length, None] - positions[:: knots.step]
    return (distances.square() * (-0.5 / sigma**2)).clamp_(min=-25).exp_()  # no slow subnormals


def sampling_grid(choices: Tensor, zoom: Tensor, field: Tensor, source_size: torch.Size) -> Tensor:
    """Where each pixel comes from, for `grid_sample`. The field is overwritten.

    Its two components are alike and independent, so they serve the source's axes in either order.
    """
    height, width = field.shape[2:]
    down = torch.arange(height, device=field.device)[:, None] - (height - 1) / 2
    across = torch.arange(width, device=field.device) - (width - 1) / 2
    flip_rows, flip_columns, transpose = choices.T[..., None, None, None]
    follows_across = torch.cat([~transpose, transpose], dim=1)
    field += follows_across * across
    field += ~follows_across * down
    per_pixel = [
        (2 - 4 * flip) / length
        for flip, length in [(flip_columns, source_size[1]), (flip_rows, source_size[0])]
    ]
    return field.mul_(torch.cat(per_pixel, dim=1) / zoom).movedim(1, -1)


def resample(source: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    """The result is float32, or float64 if the source is."""
    source = source.to(torch.promote_types(source.dtype, torch.float32))
    return F.grid_sample(source, grid.to(source), mode, "reflection", align_corners=False)


def nearest_pixels(grid: Tensor, source_size: torch.Size) -> Tensor:
    """(N, 1, H·W): the number of the source's pixel that lies nearest to each point."""
    count = source_size.numel()
    exact = torch.float32 if count <= 2**24 else torch.float64
    numbers = torch.arange(count, dtype=exact, device=grid.device).view(source_size)
    return resample(numbers.expand(len(grid), 1, -1, -1), grid, "nearest").long().flatten(2)


def take_pixels(source: Tensor, pixels: Tensor, out: Tensor) -> None:
    """Copies values as they are: resampling them as floats would round large ids."""
    taken = _signed(source).flatten(2).gather(2, pixels.expand(-1, source.shape[1], -1))
    _signed(out).copy_(taken.view(out.shape))


def _signed(x: Tensor) -> Tensor:
    """PyTorch can neither flip nor gather the wide unsigned types."""
    return x.view(_SIGNED[x.dtype]) if x.dtype in _SIGNED else x
