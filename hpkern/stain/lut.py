"""A map from RGB to RGB that aligns nuclei and eosin separately, after Bejnordi et al. 2016."""

import numpy as np
from torch import Tensor

from hpkern.ops.color.functional import HED_STAINS, gamut_blend
from hpkern.stain.blocks import block_size_for_steps, map_blocks
from hpkern.stain.levels import affine, exp_, moments
from hpkern.stain.staining import Staining
from hpkern.stain.table import TableNormalizer
from hpkern.stain.tissue import Sample, optical_density

_WHITE = 256
_HAEMATOXYLIN = np.linalg.inv(np.reshape(HED_STAINS, (3, 3)))[
    :, :1
]  # From densities to its amount.

# Hue-saturation-density: the mean of the three densities, and two chromas relative to it. These
# lead from densities to the products (D·cx, D·cy, D), and back.
_HSD = np.array([[2 / 3, 0, 1 / 3], [-1 / 3, 3**-0.5, 1 / 3], [-1 / 3, -(3**-0.5), 1 / 3]])
_DENSITIES = np.linalg.inv(_HSD)
_MIN_DENSITY = 0.05  # Below it, chroma is noise.

_BINS, _MAX_HAEMATOXYLIN = 256, 6.0
_MIN_SEPARATION = 0.1  # Between the two classes' mean amounts of haematoxylin.
_MIN_NUCLEAR_CX = -0.5  # Eosin has about -0.6. Nuclei in four H&E collections had -0.48 or more.
_ONE_CLASS = 100.0  # The log odds of an image that has only one class.
_MIN_VARIANCE = 1e-6


class LUT(TableNormalizer):
    """Align the chroma and density of nuclei, and those of the other tissue, with the template's.

    Pixels are sorted by their amount of haematoxylin. Each class gets its own affine map in
    hue-saturation-density space, and each colour a blend of the two. Glass is neither measured nor
    changed. After `fit_source` this is one `table()` for the slide.

    Args:
        max_gain: The most that a class's spread of chroma or density is multiplied by.
    """

    # For nuclei and for the rest: the log odds of the class (slope and intercept in the amount of
    # haematoxylin), the means of cx, cy and D, and their 3×3 covariance.
    statistics_shape = (2, 14)
    measured_pixels = 256 * 256

    def measure(self, sample: Sample, staining: Staining) -> np.ndarray:
        tissue, density = sample.tissue, optical_density(sample.images)
        odds = _split(affine(density, _HAEMATOXYLIN), tissue)
        statistics = _classes(density, tissue, odds)
        is_thick_eosin = statistics[:, 0, 2] < _MIN_NUCLEAR_CX
        if is_thick_eosin.any():
            odds[is_thick_eosin] = 0, -_ONE_CLASS
            return _classes(density, tissue, odds)
        return statistics

    def check_template(self, statistics: np.ndarray, staining: Staining) -> None:
        if statistics[0, 0] == 0:
            raise ValueError(
                "the template shows only one stain; choose tissue with both nuclei and eosin"
            )

    def match(self, images: Tensor, source: np.ndarray, template: np.ndarray) -> Tensor:
        odds, matrix, bias = (
            np.broadcast_to(each, (len(images), *each.shape[1:]))
            for each in (source[:, 0, :2], *_alignment(source, template, self.max_gain))
        )
        gamuts = self.staining.recoloured(self.has_dim_glass(images))

        def recolour(block: Tensor, part: slice) -> Tensor:
            density = optical_density(block)
            share, hsd = _nuclear_share(density, odds[part]), _to_hsd(density)
            nuclei, rest = (affine(hsd, matrix[part, k], bias[part, k]) for k in (0, 1))
            colours = _hsd_to_colours(nuclei.sub_(rest).mul_(share).add_(rest))
            return gamut_blend(block, colours.view(block.shape), gamuts[part])

        return map_blocks(recolour, images, block_size_for_steps(images))


def _to_hsd(density: Tensor) -> Tensor:
    hsd = affine(density, _HSD)
    hsd[:, :2] /= hsd[:, 2:].clamp(min=_MIN_DENSITY)
    return hsd


def _hsd_to_colours(hsd: Tensor) -> Tensor:
    hsd[:, :2] *= hsd[:, 2:].clamp_(min=0).clamp(min=_MIN_DENSITY)
    return exp_(affine(hsd, -_DENSITIES).clamp_(max=1)).mul_(_WHITE / 255).sub_(1 / 255)


def _nuclear_share(density: Tensor, odds: np.ndarray) -> Tensor:
    """The logistic function of the log odds. With `sigmoid`, rounding would depend on position."""
    against = affine(density, -odds[:, None, :1] * _HAEMATOXYLIN, -odds[:, 1:])
    return exp_(against.clamp_(-30, 30)).add_(1).reciprocal_()


def _classes(density: Tensor, tissue: Tensor, odds: np.ndarray) -> np.ndarray:
    nuclei, hsd = _nuclear_share(density, odds).mul_(tissue), _to_hsd(density)
    classes = []
    for sign, weights in (1, nuclei), (-1, tissue - nuclei):
        _, mean, covariance = moments(hsd, weights)
        classes.append(np.concatenate([sign * odds, mean, covariance.reshape(-1, 9)], 1))
    return np.stack(classes, 1)


def _split(amounts: Tensor, tissue: Tensor) -> np.ndarray:
    """(N, 2) log odds of a nucleus, for two classes of equal variance about Otsu's threshold."""
    width = _MAX_HAEMATOXYLIN / _BINS
    bins = amounts.mul_(1 / width).clamp_(0, _BINS - 1).long()
    counts = tissue.new_zeros(len(bins), 1, _BINS).scatter_add_(2, bins, tissue)
    shares = counts[:, 0].cpu().numpy().astype(np.float64)
    shares /= np.maximum(shares.sum(1, keepdims=True), 1)
    centres = width * (np.arange(_BINS) + 0.5)

    below, sum_below = shares.cumsum(1), (shares * centres).cumsum(1)
    above, sum_above = below[:, -1:] - below, sum_below[:, -1:] - sum_below
    lows, highs = sum_below / np.maximum(below, 1e-9), sum_above / np.maximum(above, 1e-9)
    between = below * above * (highs - lows) ** 2
    best = np.arange(len(shares)), between.argmax(1)
    low, high, mean = lows[best], highs[best], sum_below[:, -1]
    within = (shares * centres**2).sum(1) - mean**2 - between[best]

    slope = (high - low) / np.maximum(within, (high - low) ** 2 / 16 + _MIN_VARIANCE)
    two = np.stack([slope, -slope * (high + low) / 2], 1)
    one = np.stack([np.zeros_like(mean), np.where(mean > 0.5, _ONE_CLASS, -_ONE_CLASS)], 1)
    return np.where(((high - low >= _MIN_SEPARATION) & (between[best] > 0))[:, None], two, one)


def _alignment(
    source: np.ndarray, template: np.ndarray, max_gain: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's matrix and bias. Chroma and density are aligned apart from one another."""
    source_spread, template_spread = (
        _square_root(each[..., 5:].reshape(*each.shape[:-1], 3, 3)) for each in (source, template)
    )
    left, gains, right = np.linalg.svd(np.linalg.solve(source_spread, template_spread))
    matrix = (left * np.minimum(gains, max_gain)[..., None, :]) @ right
    return matrix, template[:, 2:5] - (source[..., None, 2:5] @ matrix)[..., 0, :]


def _square_root(covariance: np.ndarray) -> np.ndarray:
    variances, axes = np.linalg.eigh(covariance * [[1, 1, 0], [1, 1, 0], [0, 0, 1]])
    return (axes * np.sqrt(variances.clip(_MIN_VARIANCE))[..., None, :]) @ axes.swapaxes(-1, -2)
