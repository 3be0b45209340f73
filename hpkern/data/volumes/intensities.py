"""An image's values: scaling them, and smoothing them for a coarser grid."""

import numpy as np
import torch

from hpkern._hounsfield import LOWEST_HOUNSFIELD, is_hounsfield, sample_of
from hpkern.data.volumes.grid import Grid
from hpkern.data.volumes.volume import Volume
from hpkern.ops.spatial.checks import MAX_SIGMA
from hpkern.ops.spatial.functional import gaussian_smooth

_CLIPPED_PERCENT = 0.5
_MIN_SIGMA = 0.25  # in voxels; a narrower Gaussian gives a neighbour a weight below 0.001


def normalize(image: Volume, keep_padding: bool = False) -> Volume:
    """Scale to [0, 1], clipping the darkest and the brightest 0.5%. A constant image becomes 0.

    The brightest are counted among the voxels above the dark level, so that the empty margin
    around a brain does not change its contrast. A CT's padding counts as air, and so changes
    nothing either, unless `keep_padding` is set.
    """
    values = image.values.float()
    flat = values.numpy(force=True).ravel("K")
    low = np.percentile(flat, _CLIPPED_PERCENT, method="lower")
    if low < LOWEST_HOUNSFIELD and not keep_padding and is_hounsfield(sample_of(values)):
        low = np.float32(LOWEST_HOUNSFIELD)
    if low == flat.max():
        low = flat.min()
    foreground = flat[flat > low]
    if not foreground.size:
        return image.with_values(torch.zeros_like(values))
    high = np.percentile(foreground, 100 - _CLIPPED_PERCENT, method="higher", overwrite_input=True)
    return apply_window(image.with_values(values), float(low), float(high))


def apply_window(image: Volume, low: float, high: float) -> Volume:
    """Take `low` to 0 and `high` to 1, and clip what lies outside."""
    return image.with_values((image.values - low).div_(high - low).clamp_(0, 1))


def smooth_for(image: Volume, grid: Grid) -> Volume:
    """Blur away the detail that a coarser grid would turn into false patterns."""
    steps = np.linalg.norm(np.linalg.solve(image.affine, grid.affine)[:3, :3], axis=1)
    sigmas = np.minimum((steps - 1) / 2, MAX_SIGMA)  # scikit-image's rule
    sigmas[sigmas < _MIN_SIGMA] = 0
    if not sigmas.any():
        return image
    smooth = gaussian_smooth(image.channels[None], sigmas.tolist())
    return image.with_values(smooth.reshape(image.values.shape))
