"""Reinhard et al. 2001, in CIELAB and over tissue only."""

import numpy as np
from torch import Tensor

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

# From linear sRGB to X, Y and Z, each divided by its value for white.
_XYZ = np.array([[0.4124, 0.2126, 0.0193], [0.3576, 0.7152, 0.1192], [0.1805, 0.0722, 0.9505]])
_XYZ /= _XYZ.sum(0) * _LINEAR_WHITE
_RGB = np.linalg.inv(_XYZ)
# From the cube roots of those to L* + 16, a* and b*.
_LAB = np.array([[0.0, 500, 0], [116, -500, 200], [0, 0, -200]])
_ROOTS = np.linalg.inv(_LAB)

_TYPICAL_LAB = np.array([66.0, 25, -15])  # subtracted, so that float32 variances keep their digits


class Reinhard(TableNormalizer):
    """Match the mean and the standard deviation of the tissue's L*, a* and b* to the template's.

    Glass is neither measured nor changed. `template` and `source` have the means in their first row
    and the deviations in their second.

    Args:
        max_gain: The most that a deviation is multiplied by.
    """

    statistics_shape = (2, 3)
    measured_pixels = 96 * 96

    def measure(self, levels: Tensor) -> np.ndarray:
        lab = pixels.mix(_to_roots(levels), _LAB, -_TYPICAL_LAB)
        _, mean, covariance = pixels.moments(lab, pixels.is_tissue(levels))
        deviation = np.sqrt(covariance.diagonal(0, 1, 2).clip(0))
        return np.stack([mean + _TYPICAL_LAB - (16, 0, 0), deviation], 1)

    def check_template(self, statistics: np.ndarray) -> None:
        if statistics[1, 0] < 0.1:
            raise ValueError("the template is one flat colour, with no tissue structure to match")

    def compute(self, images: Tensor, source: np.ndarray, template: np.ndarray) -> Tensor:
        source = np.broadcast_to(source, (len(images), *self.statistics_shape))
        gain = np.minimum(template[1] / np.maximum(source[:, 1], 1e-6), self.max_gain)
        shift = template[0] + (16, 0, 0) - gain * (source[:, 0] + (16, 0, 0))
        matrix, bias = (_LAB * gain[:, None]) @ _ROOTS, (shift[:, None] @ _ROOTS)[:, 0]

        def recolour(levels: Tensor, group: slice) -> Tensor:
            roots = pixels.mix(_to_roots(levels), matrix[group], bias[group])
            return pixels.spare_glass(levels, _from_roots(roots))

        return pixels.map_colours(images, recolour)


def _to_roots(levels: Tensor) -> Tensor:
    linear = _power(levels + _SRGB_SHIFT, _GAMMA, _SRGB_KNEE, _SRGB_SLOPE)
    return _power(pixels.mix(linear, _XYZ), 1 / 3, _LAB_KNEE**3, 1 / _LAB_SLOPE)


def _from_roots(roots: Tensor) -> Tensor:
    linear = pixels.mix(_power(roots, 3, _LAB_KNEE, _LAB_SLOPE), _RGB)
    return _power(linear, 1 / _GAMMA, _SRGB_KNEE**_GAMMA, 1 / _SRGB_SLOPE).sub_(_SRGB_SHIFT)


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
