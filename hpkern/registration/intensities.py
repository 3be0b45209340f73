"""What an image holds where it shows nothing, and the copy of it that is compared."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hpkern.ops.spatial.functional import gaussian_smooth
from hpkern.registration.images import Image, nonzero_box

_SAMPLES = 200_000
_CLIPPED_PERCENT = 0.5
_AIR = (-1100, -900)  # Hounsfield units
_PADDING_BELOW = -1400  # scanners fill the corners with -1500, -2000, -2048 or -3024
_NEAR = 0.05  # of the range of intensities
_MARGIN = 0.04  # of each side, around the foreground
_INPAINTING_SIGMA = 2  # voxels


def background(values: Tensor) -> float:
    """The value of empty space in a (D, H, W) image.

    That is air for CT. Otherwise it is the value that most of the faces have, and where they show
    anatomy, or noise just above zero, it is zero or the lowest value if that is negative.
    """
    sample = _sample(values)
    if (air := _air(sample)) is not None:
        return air
    sides = (values.select(axis, end) for axis in range(3) for end in (0, -1))
    faces = _sample(torch.cat([side.flatten() for side in sides]))
    level, near = _median(faces), _NEAR * float(np.ptp(sample))
    is_flat, is_even = (faces == level).mean() > 0.5, (np.abs(faces - level) < near).mean() > 0.5
    return level if is_flat or (is_even and abs(level) > near) else min(0.0, float(values.min()))


def _air(sample: np.ndarray) -> float | None:
    """The value of air, if the image is a CT: there is some, and nothing darker but padding."""
    low, high = _AIR
    air = sample[(sample >= low) & (sample <= high)]
    darker = np.count_nonzero((sample < low) & (sample > _PADDING_BELOW))
    return _median(air) if len(air) > max(0.01 * len(sample), 10 * darker) else None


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

    def to(self, device: torch.device | str) -> "Scan":
        mask = self.mask and self.mask.with_values(self.mask.values.to(device))
        return Scan(self.image.with_values(self.image.values.to(device)), mask, self.background)

    def foreground(self) -> Tensor:
        """Where there is something to register."""
        shown = (self.image.values - self.background).abs_() > _NEAR
        return shown if self.mask is None else shown & (self.mask.values > 0.5)

    def around_foreground(self) -> "Scan":
        margin = np.ceil(_MARGIN * np.array(self.image.shape))
        return self.cropped(*nonzero_box(self.foreground(), margin))


def prepare(image: Image, mask: Tensor | None) -> Scan:
    """Scale to [0, 1], clipping the extremes. Values outside the mask have no influence at all."""
    values, empty = image.values.float(), background(image.values)
    sample = _sample(values if mask is None else values[mask])
    if _air(sample) is not None:
        sample = sample.clip(min=empty)
    # A wide empty margin must not change the contrast.
    shown = sample[sample != empty]
    ends = np.percentile(shown, [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT]) if len(shown) else []
    if len(shown) < (1 - _CLIPPED_PERCENT / 100) * len(sample):
        ends = [*ends, empty]
    low, high = float(min(ends)), float(max(ends))
    if low == high:
        low, high = map(float, values.aminmax())
    scaled = image.with_values((values - low).div_(high - low).clamp_(0, 1))
    level = min(max((empty - low) / (high - low), 0), 1)
    if mask is None:
        return Scan(scaled, None, level)
    weight = image.with_values(mask.float())
    return Scan(_inpainted(scaled, weight), weight, level)


def _inpainted(image: Image, mask: Image) -> Image:
    """Continue the image smoothly outside the mask, so that the mask's edge is no feature."""
    known = image.batch * mask.batch
    sums, weights = (gaussian_smooth(each, _INPAINTING_SIGMA) for each in (known, mask.batch))
    mean = known.sum() / mask.values.sum()
    filled = (sums + 1e-3 * mean) / (weights + 1e-3)
    return image.with_values(filled.lerp_(known, mask.batch).view_as(image.values))


def _sample(values: Tensor) -> np.ndarray:
    """Enough of the values for statistics, from all parts of the image."""
    step = max(1, values.numel() // _SAMPLES)
    while math.gcd(step, values.numel()) > 1:  # or it would keep meeting the same columns
        step += 1
    return values.flatten()[::step].float().numpy(force=True)


def _median(sample: np.ndarray) -> float:
    return float(np.percentile(sample, 50, method="lower"))
