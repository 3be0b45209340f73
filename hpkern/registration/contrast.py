"""Telling whether two aligned scans can be compared by local correlation.

It allows any linear relation in each window, so it copes with inverted and uneven intensities. It
fails where the relation is far from a line, and there mutual information takes over.
"""

import numpy as np

from hpkern.registration.images import voxel_size_for
from hpkern.registration.intensities import Scan
from hpkern.registration.similarity import coverage

_SAMPLES = 48**3
_BINS = 16
_MIN_SAMPLES = 100 * _BINS
_LINEAR_ENOUGH = 0.87  # two people in one contrast reach 0.9 and more


def is_nearly_linear(moving: Scan, fixed: Scan, matrix: np.ndarray) -> bool:
    """Whether a line explains most of what any curve does, from either scan to the other."""
    # Without blurring, which would mix intensities.
    shape, affine = fixed.image.regridded(voxel_size_for(fixed.image, _SAMPLES))
    target = fixed.image.resampled(shape, affine)
    counted = coverage(moving, target, moving.image.indices_of(matrix @ affine)[None])[0, 0] > 0.9
    if fixed.mask is not None:
        counted &= fixed.mask.resampled(shape, affine).values > 0.9
    seen = moving.image.resampled(shape, matrix @ affine)
    # An empty background would be one heavy point, and a line passes through any two.
    for scan, image in (moving, seen), (fixed, target):
        counted &= Scan(image, None, scan.background).foreground()
    a, b = (each.values[counted].numpy(force=True) for each in (seen, target))
    if len(a) < _MIN_SAMPLES or not a.var() * b.var():
        return True
    by_curve = max(_correlation_ratio(a, b), _correlation_ratio(b, a))
    return bool(np.corrcoef(a, b)[0, 1] ** 2 >= _LINEAR_ENOUGH * by_curve)


def _correlation_ratio(x: np.ndarray, y: np.ndarray) -> float:
    """The share of the variance of y that its mean in each bin of x explains."""
    bins = np.rint(x * (_BINS - 1)).astype(int)
    counts, sums = np.bincount(bins), np.bincount(bins, y - y.mean())
    return float((sums**2 / counts.clip(min=1)).sum() / (len(y) * y.var()))
