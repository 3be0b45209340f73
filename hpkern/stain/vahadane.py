"""Vahadane et al. 2016: the stains come from a sparse non-negative factorisation of the densities.

It minimises ½‖V − HW‖² + λ‖H‖₁ over amounts H ≥ 0 and two unit stains W ≥ 0. Alternating between
H and W takes hundreds of passes over the pixels, and ends wherever its start leads it. With only
two stains there is a direct way. They lie in the plane that holds most of V, so they are two
angles, α < β. A pixel of length r at the angle φ then costs, to first order in λ,

    λ r cos(φ − (α + β) / 2) / cos((β − α) / 2)      between them, where it is an exact mixture
    λ r cos δ + ½ r² sin² δ                          outside, at the angle δ from the nearer stain.

Both are sums of terms that are a function of φ times a function of the stains. So cumulative sums
over a histogram of φ give the total cost of any pair of angles, and every pair is tried.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpkern.stain.levels import affine, for_each_pixel, moments
from hpkern.stain.separation import WHITE, SeparatingNormalizer, directions, main_plane

# λ. It draws the stains towards one another: with the paper's 0.1, by several degrees.
SPARSITY = 0.0015

# The angles that are tried on each side of the mean colour, a third of a degree apart.
_SIDE, _STEP = 135, np.radians(1 / 3)
_ANGLES = _STEP * np.arange(-_SIDE, _SIDE + 1)
_LOWER, _UPPER = _ANGLES[:_SIDE, None], _ANGLES[None, _SIDE + 1 :]
# The total amount in a mixture is its dot product with this vector, for each pair of angles.
_MIDDLE, _HALF = (_UPPER + _LOWER) / 2, (_UPPER - _LOWER) / 2
_TOTAL_AMOUNT = np.stack([np.cos(_MIDDLE), np.sin(_MIDDLE)]) / np.cos(_HALF)

# What may have to be added to all densities, because the glass is not at the level `WHITE`.
_WHITE_OFFSETS = np.log(np.array([232, 256]) / WHITE)


class Vahadane(SeparatingNormalizer):
    """As `Macenko`, but the stains come from a sparse non-negative factorisation.

    It finds the two colours of which most pixels need only one, and the others a non-negative
    mixture. The best pair is found directly, so there is no seed and no count of iterations.

    Args:
        max_gain: The most that a stain's amount is multiplied by.
    """

    measured_pixels = 160 * 160

    def find_stains(self, density: Tensor, is_tissue: Tensor) -> tuple[np.ndarray, np.ndarray]:
        count, mean, covariance = moments(density, is_tissue)
        offset = _white_offset(mean, covariance)
        mean = mean + offset
        plane = main_plane(mean, covariance + mean[:, :, None] * mean[:, None])
        coordinates = affine(density, plane)
        coordinates.add_(for_each_pixel(offset * plane.sum(1), density)).mul_(is_tissue)
        is_allowed = directions(plane, _ANGLES).min(2) >= 0
        pairs = zip(coordinates.cpu().numpy(), is_allowed, strict=True)
        return directions(plane, np.array([_best_angles(*each) for each in pairs])), count


def estimate_stains(tiles: Any) -> Tensor:
    """A slide's own stains, by Vahadane's method, as the 3×3 `stains` of `HEDJitter`.

    The rows are unit RGB densities: haematoxylin, eosin or DAB, and their cross product. A stain
    that the slide lacks gets its standard colour.

    Args:
        tiles: H&E or H-DAB, as for `Normalizer.fit_source`.
    """
    source = Vahadane().fit_source(tiles).source
    assert source is not None
    stains = np.stack([*source[:, :3], np.cross(*source[:, :3])])
    return torch.from_numpy(stains / np.linalg.norm(stains, axis=1, keepdims=True))


def _white_offset(mean: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """(N, 1): the offset with which a plane through zero fits the densities best."""
    variances, axes = np.linalg.eigh(covariance)
    normal = axes[..., 0]
    slope, distance = normal.sum(1), (normal * mean).sum(1)
    # Where the second stain is hardly stronger than the noise, the plane's tilt says nothing.
    doubt = variances[:, 0].clip(1e-9) / variances[:, 1].clip(1e-9)
    return (-distance * slope / (slope**2 + doubt)).clip(*_WHITE_OFFSETS)[:, None]


def _best_angles(coordinates: np.ndarray, is_allowed: np.ndarray) -> tuple[float, float]:
    """α and β for one image's (2, P) pixels, among the `_ANGLES` that are allowed."""
    x, y = coordinates
    bins = (np.arctan2(y, x) / np.float32(_STEP) + np.float32(_SIDE + 1)).clip(0, len(_ANGLES))
    bins = bins.astype(np.intp)
    terms = x, y, x * x, x * y, y * y
    totals = np.cumsum([np.bincount(bins, each, len(_ANGLES) + 1) for each in terms], 1)
    below_lower, below_upper = totals[:, :_SIDE], totals[:, _SIDE + 1 : -1]
    lower = _cost_outside(below_lower, _LOWER[:, 0])
    upper = _cost_outside(totals[:, -1:] - below_upper, _UPPER[0])
    lower[~is_allowed[:_SIDE]] = upper[~is_allowed[_SIDE + 1 :]] = np.inf
    x_between, y_between = SPARSITY * below_upper[:2, None] - SPARSITY * below_lower[:2, :, None]
    costs = x_between * _TOTAL_AMOUNT[0] + y_between * _TOTAL_AMOUNT[1] + lower[:, None] + upper
    first, second = np.unravel_index(costs.argmin(), costs.shape)
    return (
        _LOWER[first, 0] + _STEP * _vertex(costs[:, second], first),
        _UPPER[0, second] + _STEP * _vertex(costs[first], second),
    )


def _vertex(costs: np.ndarray, least: int) -> float:
    """How many steps beside the least cost a parabola through it and its neighbours is lowest.

    Without this, a trace of noise could move a stain by a whole step, and colours by a few levels.
    """
    if not 0 < least < len(costs) - 1:
        return 0
    before, after = costs[[least - 1, least + 1]] - costs[least]
    return (before - after) / (before + after) / 2 if 0 < before + after < np.inf else 0


def _cost_outside(sums: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """For each angle of a stain, the cost of the pixels beyond it, from their five sums."""
    x, y, xx, xy, yy = sums
    cos, sin = np.cos(angles), np.sin(angles)
    return SPARSITY * (cos * x + sin * y) + (sin**2 * xx - 2 * sin * cos * xy + cos**2 * yy) / 2
