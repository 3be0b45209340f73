"""Noticing that a scan was cut out of a larger one, as a brain is out of its skull.

Its empty background then means "no data". Taken for air, it would stretch the brain to the other
scan's scalp.
"""

import numpy as np

from hpkern.registration.intensities import Scan

_MOST_UNMATCHED = 0.25  # two people's aligned brains leave under 0.1


def mask_if_stripped(moving: Scan, fixed: Scan, matrix: np.ndarray) -> tuple[Scan, Scan] | None:
    """The aligned pair with such a scan's background masked out; or None if neither is one."""
    shares = _unmatched(moving, fixed, matrix), _unmatched(fixed, moving, np.linalg.inv(matrix))
    # Scans that are only out of place leave as much unmatched on both sides.
    if max(shares) - min(shares) < _MOST_UNMATCHED:
        return None
    if shares[0] > shares[1]:
        return moving.masked(~moving.empty()), fixed
    return moving, fixed.masked(~fixed.empty())


def _unmatched(scan: Scan, other: Scan, matrix: np.ndarray) -> float:
    """The share of the other's foreground at which it is empty. `matrix` leads from the other."""
    if scan.mask is not None:
        return 0
    shown = other.coarse_foreground()
    empty = scan.image.with_values(scan.empty()).resampled(shown.shape, matrix @ shown.affine, 0.0)
    return float((shown.values & (empty.values > 0.5)).sum() / shown.values.sum().clamp(min=1))
