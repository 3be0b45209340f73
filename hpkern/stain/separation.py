"""Normalisers that find an image's two stains, and replace them with the template's."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hpkern.ops.color.functional import log_affine
from hpkern.stain import tissue
from hpkern.stain.blocks import subsample
from hpkern.stain.levels import affine, order_statistics, sums
from hpkern.stain.matching import MatchingNormalizer
from hpkern.stain.staining import GLASS, GLASS_LEVEL, H_AND_E, H_DAB, Staining
from hpkern.stain.tissue import Sample

WHITE, _TAIL = 240, 0.01
_STANDARD_MAXIMA = np.array([[1.9705], [1.0308]])  # The 99th percentiles of the customary template.

# In 300 images of four H&E collections the stains were at least 11° apart, and haematoxylin's red
# density was at least 0.34. Below these limits the "two stains" are one stain and its noise.
_MIN_ANGLE, _MIN_RED = np.radians(10), 0.3

# Eosin's blue density, as a share of its green. Whole collections and slides had at most 0.7.
_MAX_EOSIN_BLUE = 0.92

# In H-DAB, a colour counts as one of the stains within this angle of its standard colour, and with
# at most this much of the other one in it.
_MAX_DEVIATION, _MAX_ADMIXTURE = np.radians(25), 0.27
_MAX_COUNTERSTAIN_GAIN = 2

# Otherwise the 99th percentile of a nearly empty image would lie in the glass.
_MAX_PIXELS_PER_TISSUE_PIXEL = 4

# Within these limits an image is ordinary tissue, whose gaps are mapped along with it. In 33
# MoNuSeg images, glass was at most 0.11 of the pixels, and the map multiplied noise by at most 2.9.
_MAX_GAPS, _MAX_NOISE_GAIN = 0.25, 4.0
_GRID_PIXELS = 32 * 32

# For `log_affine`. The second allows four levels of change for each that green lies below glass.
_NO_BOUND, _GLASS_BOUND = (2, 1, 1), (GLASS_LEVEL / 255, 4, 252 / 255)


class SeparatingNormalizer(MatchingNormalizer):
    """Scales each stain's amount so that its 99th percentile is the template's, and recolours it.

    A subclass defines `find_stains`. `template` and `source` have a row for each stain: its RGB
    density, then that percentile, which is 0 if the stain is absent.
    """

    statistics_shape = (2, 4)
    stainings = (H_AND_E, H_DAB)

    def find_stains(self, density: Tensor, is_tissue: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """(N, 2, 3) unit stains in either order, and the (N,) counts of pixels that they rest on.

        Args:
            density: (N, 3, P), relative to `WHITE`. It is 0 where there is no tissue.
            is_tissue: (N, 1, P), as floats.
        """
        raise NotImplementedError

    def fit(self, template: Any = None) -> Self:
        if template is not None:
            return super().fit(template)
        return self.set_template(np.hstack([H_AND_E.stains, _STANDARD_MAXIMA]), H_AND_E)

    def check_template(self, statistics: np.ndarray, staining: Staining) -> None:
        if not statistics[:, 3].all():
            second = "DAB" if staining is H_DAB else "eosin"
            raise ValueError(
                f"the template shows only one stain; choose tissue with haematoxylin and {second}"
            )
        _, green, blue, _ = statistics[1]
        if staining is H_AND_E and blue > _MAX_EOSIN_BLUE * green:
            raise ValueError(
                f"the template's eosin is orange (RGB density {statistics[1, :3].round(2)}), and "
                "would turn tissue brown; choose tissue with less blood or pigment"
            )

    def measure(self, sample: Sample, staining: Staining) -> np.ndarray:
        # Whatever is not tissue counts as glass, whose density is 0.
        density = tissue.optical_density(sample.images)
        density.sub_(np.log(256 / WHITE)).mul_(sample.tissue)
        stains, present = self._plausible_stains(density, sample.tissue, staining)
        counted = _MAX_PIXELS_PER_TISSUE_PIXEL * sums(sample.tissue)
        ranks = tail_ranks(np.minimum(counted, density.shape[2]))
        amounts = affine(density, _unmixing(stains))
        maxima = order_statistics(amounts, density.shape[2] - 1 - ranks[:, None].repeat(2, 1))
        return np.concatenate([stains, maxima.clip(0) * present[..., None]], 2)

    def _plausible_stains(
        self, density: Tensor, is_tissue: Tensor, staining: Staining
    ) -> tuple[np.ndarray, np.ndarray]:
        """Haematoxylin and the other stain, and (N, 2) bool: which of them the image has."""
        stains, count = self.find_stains(density, is_tissue)
        stains = np.where(stains[:, :1, :1] > stains[:, 1:, :1], stains, stains[:, ::-1])
        are_apart = (stains[:, 0] * stains[:, 1]).sum(1) <= np.cos(_MIN_ANGLE)
        are_two = are_apart & (stains[:, 0, 0] >= _MIN_RED) & (count >= tissue.MIN_PIXELS)
        present = np.full((len(stains), 2), True)
        for index in np.flatnonzero(~are_two):
            stains[index], present[index] = _one_stain(density[index, None], staining)
        if staining is H_DAB:
            # A mixture that was taken for a pure stain would be painted as one, and a tile would
            # gain or lose DAB.
            admixture = (stains @ _unmixing(H_DAB.stains[None]))[:, [0, 1], [1, 0]]
            is_near = (stains * H_DAB.stains).sum(2) >= np.cos(_MAX_DEVIATION)
            present &= is_near & (admixture <= _MAX_ADMIXTURE)
            stains = np.where(present[..., None], stains, H_DAB.stains)
        return stains, present

    def match(self, images: Tensor, source: np.ndarray, template: np.ndarray) -> Tensor:
        matrix = self._density_map(source, template)
        matrices = torch.from_numpy(matrix.astype(np.float32)).expand(len(images), 3, 3)
        # A slide's glass is always spared, or a seam would show beside every blank tile.
        spared = (
            np.full(len(images), True) if self.source is not None else _spoils_glass(images, matrix)
        )
        bound = torch.from_numpy(
            np.where(spared[:, None], _GLASS_BOUND, _NO_BOUND).astype(np.float32)
        )
        gamut = self.staining.recoloured(self.has_dim_glass(images), with_glass=True)
        return log_affine(images, matrices, 1 / 255, WHITE / 255, bound, gamut)

    def _density_map(self, source: np.ndarray, template: np.ndarray) -> np.ndarray:
        """(N, 3, 3): a row of densities times this is the new one."""
        stains, maxima = source[..., :3], source[..., 3:]
        gain = np.divide(template[:, 3:], maxima, out=np.ones_like(maxima), where=maxima > 0)
        if self.staining is H_DAB:
            # The amount of DAB is what the assay measures, so only its colour changes. Much more or
            # less haematoxylin would hide or fake a weak signal.
            gain = gain.clip(1 / _MAX_COUNTERSTAIN_GAIN, _MAX_COUNTERSTAIN_GAIN)
            gain[:, 1] = 1
            stains = np.where(maxima > 0, stains, template[:, :3])
        return _unmixing(stains) @ (np.minimum(gain, self.max_gain) * template[:, :3])


def tail_ranks(counts: np.ndarray) -> np.ndarray:
    """The rank of the 1st percentile among this many values."""
    return np.rint(_TAIL * (counts - 1)).astype(np.int64)


def main_plane(mean: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """(N, 3, 2) axes of the plane with the greatest second moments. The mean lies on the first."""
    plane = np.linalg.eigh(moments)[1][..., 1:]
    x, y = (mean[:, None] @ plane)[:, 0].T
    rotation = np.arctan2(y, x)
    cos, sin = np.cos(rotation), np.sin(rotation)
    return plane @ np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)


def directions(plane: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """(N, K, 3) unit vectors in each plane, at its (N, K) angles from the first axis."""
    return np.stack([np.cos(angles), np.sin(angles)], -1) @ plane.swapaxes(1, 2)


def _spoils_glass(images: Tensor, matrix: np.ndarray) -> np.ndarray:
    """Which images have more glass than the gaps in tissue, or a map that would speckle it."""
    grid = subsample(images, _GRID_PIXELS)
    glass = tissue.count(grid, GLASS[None])[:, 0] / (grid.shape[2] * grid.shape[3])
    return (glass > _MAX_GAPS) | (np.linalg.norm(matrix, axis=1).max(1) > _MAX_NOISE_GAIN)


def _one_stain(density: Tensor, staining: Staining) -> tuple[np.ndarray, np.ndarray]:
    """The tissue's mean colour stands for the nearer standard stain, and the other is absent."""
    stains = staining.stains.copy()
    [total] = sums(density)
    nearer = np.argmax(stains @ total)
    if total.any():
        stains[nearer] = total / np.linalg.norm(total)
    return stains, np.arange(2) == nearer


def _unmixing(stains: np.ndarray) -> np.ndarray:
    """The least-squares amounts of a row of densities are its product with this."""
    return np.linalg.solve(stains @ stains.swapaxes(1, 2), stains).swapaxes(1, 2)
