"""Reinhard et al. 2001, in CIELAB and over tissue only."""

import numpy as np
import torch
from torch import Tensor

from hpkern.ops.color import cpu_only
from hpkern.ops.color.function import on_batch
from hpkern.stain import pixels
from hpkern.stain.table import TableNormalizer

# Both sRGB's curve and CIELAB's are powers that become straight lines below a knee. sRGB's is kept
# in levels, which leaves its scaling to the matrices: white becomes _LINEAR_WHITE.
_GAMMA, _SRGB_SHIFT = 2.4, 255 * 0.055
_SRGB_KNEE = 255 * 0.04045 + _SRGB_SHIFT
_LINEAR_WHITE = (255 + _SRGB_SHIFT) ** _GAMMA
_SRGB_SLOPE = _LINEAR_WHITE / (255 * 12.92)
_LAB_KNEE = 6 / 29
_LAB_SLOPE = 3 * _LAB_KNEE**2
# The exponent, knee and slope of each, and then of their inverses.
_CURVES = _DECODE, _ROOT, _CUBE, _ENCODE = (
    (_GAMMA, _SRGB_KNEE, _SRGB_SLOPE),
    (1 / 3, _LAB_KNEE**3, 1 / _LAB_SLOPE),
    (3, _LAB_KNEE, _LAB_SLOPE),
    (1 / _GAMMA, _SRGB_KNEE**_GAMMA, 1 / _SRGB_SLOPE),
)

# From linear sRGB to X, Y and Z, each divided by its value for white.
_XYZ = np.array([[0.4124, 0.2126, 0.0193], [0.3576, 0.7152, 0.1192], [0.1805, 0.0722, 0.9505]])
_XYZ /= _XYZ.sum(0) * _LINEAR_WHITE
_RGB = np.linalg.inv(_XYZ)
# From the cube roots of those to L* + 16, a* and b*.
_LAB = np.array([[0.0, 500, 0], [116, -500, 200], [0, 0, -200]])
_ROOTS = np.linalg.inv(_LAB)

_TYPICAL_LAB = np.array([66.0, 25, -15])  # subtracted, so that float32 variances keep their digits

# Eosin's red density is under half its mean density, and haematoxylin's is over.
_WHITE, _RED_EXCESS = 240, np.array([[5 / 6], [-1 / 6], [-1 / 6]])
_LEAST_RED_EXCESS, _LEAST_NUCLEAR_SHARE = 0.03, 0.01
_EOSIN_PIXELS = 1024  # enough to judge by


class Reinhard(TableNormalizer):
    """Match the mean and the standard deviation of the tissue's L*, a* and b* to the template's.

    Glass is neither measured nor changed. An image of eosin alone is matched to the template's
    eosin, which is its tissue with more red than the mean. `template` and `source` have four rows:
    the tissue's means and deviations, then the eosin's.

    Args:
        max_gain: The most that a deviation is multiplied by.
    """

    statistics_shape = (4, 3)
    measured_pixels = 96 * 96

    def measure(self, levels: Tensor) -> np.ndarray:
        lab = pixels.mix(_to_roots(levels), _LAB, -_TYPICAL_LAB)
        tissue = pixels.is_tissue(levels)
        step = max(levels.shape[2] // _EOSIN_PIXELS, 1)
        few_levels, few_lab, few_tissue = (
            x[..., ::step].contiguous() for x in (levels, lab, tissue)
        )
        is_redder, lacks_nuclei = _find_eosin(few_levels, few_tissue)
        whole, eosin = _statistics(lab, tissue), _statistics(few_lab, is_redder)
        return np.concatenate([whole, np.where(lacks_nuclei[:, None, None], whole, eosin)], 1)

    def check_template(self, statistics: np.ndarray) -> None:
        if statistics[1, 0] < 0.1:
            raise ValueError("the template is one flat colour, with no tissue structure to match")

    def match(self, images: Tensor, source: np.ndarray, template: np.ndarray) -> Tensor:
        if cpu_only.has_cpu_kernel(images):  # which is faster than looking colours up
            return self.compute(images, source, template)
        return super().match(images, source, template)

    def compute(self, images: Tensor, source: np.ndarray, template: np.ndarray) -> Tensor:
        source = np.broadcast_to(source, (len(images), *self.statistics_shape))
        all_eosin = (source[:, :2] == source[:, 2:]).all((1, 2), keepdims=True)
        target = np.where(all_eosin, template[2:], template[:2])
        gain = np.minimum(target[:, 1] / np.maximum(source[:, 1], 1e-6), self.max_gain)
        shift = target[:, 0] + (16, 0, 0) - gain * (source[:, 0] + (16, 0, 0))
        matrix, bias = (_LAB * gain[:, None]) @ _ROOTS, (shift[:, None] @ _ROOTS)[:, 0]
        if cpu_only.has_cpu_kernel(images):
            return _in_one_pass(images, matrix, bias)

        def recolour(levels: Tensor, group: slice) -> Tensor:
            roots = pixels.mix(_to_roots(levels), matrix[group], bias[group])
            return pixels.spare_glass(levels, _from_roots(roots))

        return pixels.map_colours(images, recolour)


def _in_one_pass(images: Tensor, matrix: np.ndarray, bias: np.ndarray) -> Tensor:
    """`_to_roots`, an affine map, `_from_roots` and `spare_glass`, as the kernel's chain."""
    mixes = np.zeros((len(images), 5, 4, 3), np.float32)
    for step, each in enumerate([255 * np.eye(3), _XYZ, matrix, _RGB, np.eye(3) / 255]):
        mixes[:, step, :3] = each
    mixes[:, 0, 3], mixes[:, 2, 3], mixes[:, 4, 3] = _SRGB_SHIFT, bias, -_SRGB_SHIFT / 255
    chain = map(torch.from_numpy, (mixes, np.array(_CURVES, np.float32)))
    return on_batch(cpu_only.chain, images, *chain, pixels.FADE)


def _statistics(lab: Tensor, weights: Tensor) -> np.ndarray:
    _, mean, covariance = pixels.moments(lab, weights)
    deviation = np.sqrt(covariance.diagonal(0, 1, 2).clip(0))
    return np.stack([mean + _TYPICAL_LAB - (16, 0, 0), deviation], 1)


def _find_eosin(levels: Tensor, tissue: Tensor) -> tuple[Tensor, np.ndarray]:
    """The tissue with more red than its mean, and the images where hardly any has haematoxylin."""
    red = levels[:, :1]
    excess = pixels.mix(pixels.to_density(levels, _WHITE), _RED_EXCESS)
    terms = torch.cat([tissue, red, excess.gt_(_LEAST_RED_EXCESS)], 1).mul_(tissue)
    count, total_red, nuclear = pixels.sums(terms).T
    mean_red = pixels.constant((total_red / count.clip(1))[:, None], red)
    return tissue * (red >= mean_red), nuclear < _LEAST_NUCLEAR_SHARE * count


def _to_roots(levels: Tensor) -> Tensor:
    linear = _power(levels + _SRGB_SHIFT, *_DECODE)
    return _power(pixels.mix(linear, _XYZ), *_ROOT)


def _from_roots(roots: Tensor) -> Tensor:
    linear = pixels.mix(_power(roots, *_CUBE), _RGB)
    return _power(linear, *_ENCODE).sub_(_SRGB_SHIFT)


def _power(x: Tensor, exponent: float, knee: float, slope: float) -> Tensor:
    """Overwrites x. On a CPU, `where` and a fractional `pow` would each take several times this."""
    above = x.clamp(min=knee)
    below = x.sub_(above)
    if exponent == 3:
        above.pow_(3)
    else:
        library, view = pixels.math_for(above)
        library.log(view, out=view)
        view *= exponent
        library.exp(view, out=view)
    return above.add_(below, alpha=slope)
