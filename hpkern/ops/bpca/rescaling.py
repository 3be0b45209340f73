"""Bringing groups of extreme size near 1, where their squares and reciprocals can be computed.

Scaling x by s scales y and the mean by s, and changes neither the components nor x's gradient.
"""

import torch
from torch import Tensor

from hpkern._runtime.dtypes import real_dtype

_MIN_VARIANCE, _MAX_VARIANCE = 2.0**-120, 2.0**120
_SAFE_EXPONENT = 50


def scale_for(x: Tensor, spectrum: Tensor) -> Tensor | None:
    """A power of two for each group, (G, 1, 1, 1, 1); or None if x's `spectrum` is sound.

    Reading the spectrum synchronises a GPU's stream, so there it is done only for float64. The GPU
    kernels rescale narrower types by themselves.
    """
    is_double = x.dtype == torch.float64
    if not x.is_cpu and (not is_double or torch.cuda.is_current_stream_capturing()):
        return None
    groups, rows, taps = spectrum.shape
    for variance in spectrum.as_strided((groups,), (rows * taps,)).tolist():
        if not _MIN_VARIANCE < variance < _MAX_VARIANCE and (variance or is_double):
            axes = (1, 2, 3, 4) if groups > 1 else (0, 1, 2, 3, 4)
            largest = x.amax(axes, keepdim=True).maximum(-x.amin(axes, keepdim=True))
            scale = towards_one(largest.to(real_dtype(x.dtype)))
            return scale.to(x.dtype) if (scale != 1).any() else None
    return None


def towards_one(sizes: Tensor) -> Tensor:
    """Powers of two that bring extreme sizes near 1, and 1 for the others."""
    tiny = torch.finfo(sizes.dtype).tiny
    exponents = sizes.clamp(tiny, 1 / tiny).log2().round()
    extreme = (exponents.abs() > _SAFE_EXPONENT) & (sizes > 0) & sizes.isfinite()
    return (-exponents).exp2().where(extreme, 1)
