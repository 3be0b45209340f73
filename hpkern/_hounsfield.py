"""Telling CT by its values, which both the readers and registration need to know."""

import numpy as np
from torch import Tensor

LOWEST_HOUNSFIELD = -1024
"""The bottom of CT's scale. Scanners pad what they did not reconstruct with anything below it."""

_LIGHTEST_FLESH = 20
_SAMPLED_VOXELS = 2**17


def sample_of(values: Tensor) -> np.ndarray:
    """Enough of the values for their histogram, always from the same voxels."""
    flat = values.numpy(force=True).ravel()
    if len(flat) <= _SAMPLED_VOXELS:
        return flat
    return flat[np.random.default_rng(0).integers(len(flat), size=_SAMPLED_VOXELS)]


def is_hounsfield(sample: np.ndarray) -> bool:
    """Whether these values are a CT's: air or lung, soft tissue near 0, and little between."""
    air, _, between, denser, tissue, densest = np.histogram(
        sample, [-np.inf, -750, -550, -350, -150, 150, np.inf]
    )[0]
    has_air = air > max(between, 0.005 * len(sample))
    # An MRI with its sign changed also lies between -1000 and 0, but has nothing above water.
    has_flesh = sample.max(initial=0) > _LIGHTEST_FLESH
    return bool(has_air and has_flesh and tissue > 0.25 * (denser + tissue + densest))
