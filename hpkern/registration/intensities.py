"""What an image holds where it shows nothing, and the copy of it that is compared."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hpkern._hounsfield import LOWEST_HOUNSFIELD, is_hounsfield, sample_of
from hpkern.ops.spatial.functional import gaussian_smooth
from hpkern.registration.images import Image, homogeneous, nonzero_box, voxel_size_for

_CLIPPED_PERCENT = 0.5
_AIR, _DENSEST_AIR = -1000.0, -900  # Hounsfield units
_NEAR = 0.05  # of the range of intensities
_MARGIN = 0.04  # of each side, around the foreground
_SHORT_ROW = 24  # voxels
_COARSE_VOXELS = 32**3
_INPAINTING_SIGMA = 2  # voxels


def background(values: Tensor) -> float:
    """The value of empty space in a (D, H, W) image.

    That is air for CT. Otherwise it is the value that most of the faces have. Where they show
    anatomy, or noise just above zero, it is zero, or the lowest value if that is negative.
    """
    sample = sample_of(values.float())
    if is_hounsfield(sample):
        air = sample[(sample >= LOWEST_HOUNSFIELD) & (sample < _DENSEST_AIR)]
        return _median(air) if len(air) else _AIR
    # The faces of a thin slab cut through the anatomy, but its rim does not.
    axes = [axis for axis, size in enumerate(values.shape) if 4 * size > max(values.shape)]
    sides = [values.select(axis, end).flatten() for axis in axes for end in (0, -1)]
    faces = sample_of(torch.cat(sides).float())
    level, near = _median(faces), _NEAR * float(np.ptp(sample))
    is_flat, is_even = (faces == level).mean() > 0.5, (np.abs(faces - level) < near).mean() > 0.5
    return level if is_flat or (is_even and abs(level) > near) else min(0.0, float(values.min()))


@dataclass(frozen=True)
class Scan:
    """An image in [0, 1] as it is compared."""

    image: Image
    mask: Image | None
    """Floats that say how much each voxel counts, or None for all alike."""
    background: float

    def shrunk(self, size: float) -> "Scan":
        return Scan(self.image.shrunk(size), self.mask and self.mask.shrunk(size), self.background)

    def cropped(self, first: list[int], end: list[int]) -> "Scan":
        mask = self.mask and self.mask.cropped(first, end)
        return Scan(self.image.cropped(first, end), mask, self.background)

    def scaled(self, factor: float) -> "Scan":
        affine = homogeneous(factor * np.eye(3)) @ self.image.affine
        mask = self.mask and Image(self.mask.values, affine)
        return Scan(Image(self.image.values, affine), mask, self.background)

    def to(self, device: torch.device | str) -> "Scan":
        mask = self.mask and self.mask.with_values(self.mask.values.to(device))
        return Scan(self.image.with_values(self.image.values.to(device)), mask, self.background)

    def foreground(self) -> Tensor:
        """Where there is something to register."""
        shown = (self.image.values - self.background).abs_() > _NEAR
        return shown if self.mask is None else shown & (self.mask.values > 0.5)

    def coarse_foreground(self) -> Image:
        """The foreground on a small grid, which is enough to measure its size and place."""
        shape, affine = self.image.regridded(voxel_size_for(self.image, _COARSE_VOXELS))
        shown = self.image.with_values(self.foreground()).resampled(shape, affine)
        return shown.with_values(shown.values > 0.5)

    def empty(self) -> Tensor:
        """Where it holds its background without any noise."""
        return (self.image.values - self.background).abs_() < 1e-6

    def masked(self, mask: Tensor) -> "Scan":
        weight = self.image.with_values(mask.float())
        return Scan(_inpainted(self.image, weight), weight, self.background)

    def around_foreground(self) -> "Scan":
        margin = np.ceil(_MARGIN * np.array(self.image.shape))
        return self.cropped(*nonzero_box(self.foreground(), margin))


def prepare(image: Image, mask: Tensor | None) -> Scan:
    """Scale to [0, 1], clipping the extremes. Values outside the mask have no influence at all."""
    if image.shape[2] < _SHORT_ROW:
        image, mask = _longest_axis_last(image, mask)
    values, empty = image.values.float(), background(image.values)
    sample = sample_of(values if mask is None else values[mask])
    if is_hounsfield(sample_of(values)):
        sample = sample.clip(min=empty)
    # A wide empty margin must not change the contrast.
    shown = sample[sample != empty]
    percents = [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT]
    low, high = np.percentile(shown if len(shown) else sample, percents).tolist()
    if np.mean(sample == empty) > _CLIPPED_PERCENT / 100:
        low, high = min(low, empty), max(high, empty)
    if low == high:
        low, high = map(float, values.aminmax())
    scaled = image.with_values((values - low).div_(high - low).clamp_(0, 1))
    level = min(max((empty - low) / (high - low), 0), 1)
    scan = Scan(scaled, None, level)
    return scan if mask is None else scan.masked(mask)


def _longest_axis_last(image: Image, mask: Tensor | None) -> tuple[Image, Tensor | None]:
    """The kernels' vectors run along the last axis, where files have a slab's few slices."""
    order = np.argsort(image.shape, kind="stable").tolist()
    turned = Image(image.values.permute(order).contiguous(), image.affine[:, [*order, 3]])
    return turned, None if mask is None else mask.permute(order).contiguous()


def _inpainted(image: Image, mask: Image) -> Image:
    """Continue the image smoothly outside the mask, so that the mask's edge is no feature."""
    known = image.batch * mask.batch
    sums, weights = (gaussian_smooth(each, _INPAINTING_SIGMA) for each in (known, mask.batch))
    mean = known.sum() / mask.values.sum()
    filled = (sums + 1e-3 * mean) / (weights + 1e-3)
    return image.with_values(filled.lerp_(known, mask.batch).view_as(image.values))


def _median(sample: np.ndarray) -> float:
    return float(np.percentile(sample, 50, method="lower"))
