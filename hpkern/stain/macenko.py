"""Macenko et al. 2009: find an image's two stains, and replace them with the template's."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hpkern.ops.color.functional import log_affine
from hpkern.stain import tissue
from hpkern.stain.blocks import subsample
from hpkern.stain.levels import affine, moments, sums
from hpkern.stain.matching import MatchingNormalizer
from hpkern.stain.staining import GLASS, GLASS_LEVEL
from hpkern.stain.tissue import Sample

# Haematoxylin, then eosin: the RGB density of a unit amount, and the 99th percentile of the amount.
_STANDARD = np.array([[0.5626, 0.7201, 0.4062, 1.9705], [0.2159, 0.8012, 0.5581, 1.0308]])
_WHITE, _MIN_DENSITY, _TAIL = 240, 0.15, 0.01

# In 300 images of four H&E collections the stains were at least 11° apart, and haematoxylin's red
# density was at least 0.34. Below these limits the "two stains" are one stain and its noise.
_MIN_ANGLE, _MIN_RED = np.radians(10), 0.3

# Eosin's blue density, as a share of its green. Whole collections and slides had at most 0.7.
_MAX_EOSIN_BLUE = 0.92

# Otherwise the 99th percentile of a nearly empty image would lie in the glass.
_MAX_PIXELS_PER_TISSUE_PIXEL = 4

# Within these limits an image is ordinary tissue, whose gaps are mapped along with it. In 33
# MoNuSeg images, glass was at most 0.11 of the pixels, and the map multiplied noise by at most 2.9.
_MAX_GAPS, _MAX_NOISE_GAIN = 0.25, 4.0
_GRID_PIXELS = 32 * 32

# For `log_affine`. The second allows four levels of change for each that green lies below glass.
_NO_BOUND, _GLASS_BOUND = (2, 1, 1), (GLASS_LEVEL / 255, 4, 252 / 255)


class Macenko(MatchingNormalizer):
    """Replace an image's haematoxylin and eosin with the template's, in colour and in strength.

    With densities −ln((v + 1) / 240), the stains are the 1st and 99th percentile directions in the
    main plane of the pixels that reach 0.15 in all channels. Each stain's amount is scaled so that
    its 99th percentile is the template's. The fused colour kernel applies the result. Glass is not
    changed, except for the small gaps in an image of ordinary tissue that is measured on its own.

    `fit()` without a template takes the customary reference stains. `template` and `source` have a
    row for each stain: its RGB density, then that percentile, which is 0 if the stain is absent.

    Args:
        max_gain: The most that a stain's amount is multiplied by.
    """

    statistics_shape = (2, 4)
    measured_pixels = 512 * 512

    def fit(self, template: Any = None) -> Self:
        if template is not None:
            return super().fit(template)
        self.template = _STANDARD.copy()
        return self

    def check_template(self, statistics: np.ndarray) -> None:
        if not statistics[:, 3].all():
            raise ValueError(
                "the template shows only one stain; choose tissue with both haematoxylin and eosin"
            )
        _, green, blue, _ = statistics[1]
        if blue > _MAX_EOSIN_BLUE * green:
            raise ValueError(
                f"the template's eosin is orange (RGB density {statistics[1, :3].round(2)}), and "
                "would turn tissue brown; choose tissue with less blood or pigment"
            )

    def measure(self, sample: Sample) -> np.ndarray:
        # Whatever is not tissue counts as glass, whose density is 0.
        density = (
            tissue.optical_density(sample.images).sub_(np.log(256 / _WHITE)).mul_(sample.tissue)
        )
        stains, are_two = _two_stains(density)
        present = np.ones((len(stains), 2))
        for index in np.flatnonzero(~are_two):
            stains[index], present[index] = _one_stain(density[index, None])
        counted = _MAX_PIXELS_PER_TISSUE_PIXEL * sums(sample.tissue)
        ranks = _tail_ranks(np.minimum(counted, density.shape[2]))
        amounts = affine(density, _unmixing(stains))
        maxima = _order_statistics(amounts, density.shape[2] - 1 - ranks[:, None].repeat(2, 1))
        return np.concatenate([stains, maxima.clip(0) * present[..., None]], 2)

    def match(self, images: Tensor, source: np.ndarray, template: np.ndarray) -> Tensor:
        maxima = source[..., 3:]
        gain = np.divide(template[:, 3:], maxima, out=np.ones_like(maxima), where=maxima > 0)
        matrix = _unmixing(source[..., :3]) @ (np.minimum(gain, self.max_gain) * template[:, :3])
        matrices = torch.from_numpy(matrix.astype(np.float32)).expand(len(images), 3, 3)
        # A slide's glass is always spared, or a seam would show beside every blank tile.
        spared = (
            np.full(len(images), True) if self.source is not None else _spoils_glass(images, matrix)
        )
        bound = torch.from_numpy(
            np.where(spared[:, None], _GLASS_BOUND, _NO_BOUND).astype(np.float32)
        )
        gamut = self.staining.recoloured(self.has_dim_glass(images), with_glass=True)
        return log_affine(images, matrices, 1 / 255, _WHITE / 255, bound, gamut)


def _spoils_glass(images: Tensor, matrix: np.ndarray) -> np.ndarray:
    """Which images have more glass than the gaps in tissue, or a map that would speckle it."""
    grid = subsample(images, _GRID_PIXELS)
    glass = tissue.count(grid, GLASS[None])[:, 0] / (grid.shape[2] * grid.shape[3])
    return (glass > _MAX_GAPS) | (np.linalg.norm(matrix, axis=1).max(1) > _MAX_NOISE_GAIN)


def _two_stains(density: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """(N, 2, 3) unit stains, and whether they really are two."""
    stained = density.amin(1, keepdim=True).ge_(_MIN_DENSITY)
    count, mean, covariance = moments(density, stained)
    plane = np.linalg.eigh(covariance)[1][..., 1:]

    # Rotate the axes so that the mean has the angle 0. Tangents then sort as angles do, and the
    # pixels that do not count can be put in the middle, where they move neither tail.
    x, y = (mean[:, None] @ plane)[:, 0].T
    rotation = np.arctan2(y, x)
    cos, sin = np.cos(rotation), np.sin(rotation)
    plane = plane @ np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
    along, across = affine(density, plane).split(1, 1)
    tangents = across.mul_(stained).div_(along.clamp_(min=1e-6))
    ranks = _tail_ranks(count)
    ranks = np.stack([ranks, density.shape[2] - 1 - ranks], 1)
    angles = np.arctan(_order_statistics(tangents, ranks[:, None])[:, 0])

    stains = np.stack([np.cos(angles), np.sin(angles)], 2) @ plane.swapaxes(1, 2)
    stains = np.where(stains[:, :1, :1] > stains[:, 1:, :1], stains, stains[:, ::-1])
    are_apart = angles[:, 1] - angles[:, 0] >= _MIN_ANGLE
    return stains, are_apart & (stains[:, 0, 0] >= _MIN_RED) & (count >= tissue.MIN_PIXELS)


def _one_stain(density: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The tissue's mean colour stands for the nearer standard stain, and the other is absent."""
    stains = _STANDARD[:, :3].copy()
    [total] = sums(density)
    nearer = np.argmax(stains @ total)
    if total.any():
        stains[nearer] = total / np.linalg.norm(total)
    return stains, np.arange(2) == nearer


def _unmixing(stains: np.ndarray) -> np.ndarray:
    """The least-squares amounts of a row of densities are its product with this."""
    return np.linalg.solve(stains @ stains.swapaxes(1, 2), stains).swapaxes(1, 2)


def _tail_ranks(counts: np.ndarray) -> np.ndarray:
    return np.rint(_TAIL * (counts - 1)).astype(np.int64)


def _order_statistics(values: Tensor, ranks: np.ndarray) -> np.ndarray:
    """The values that have the (N, C, K) ranks among (N, C, pixels), which are reordered."""
    if not values.is_cpu:
        places = torch.from_numpy(ranks).to(values.device)
        return values.sort(2).values.gather(2, places).cpu().numpy().astype(np.float64)
    rows, found = values.numpy(), np.empty(ranks.shape)
    for index, rank in np.ndenumerate(ranks):
        row = rows[index[:2]]
        row.partition(rank)  # Unlike torch, NumPy selects with SIMD, but only a single rank.
        found[index] = row[rank]
    return found
