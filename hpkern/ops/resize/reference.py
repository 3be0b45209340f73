"""The operation in plain PyTorch, which does hold the resized scores."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpkern._runtime.dtypes import real_dtype
from hpkern.ops.resize.checks import Slab


def taps(outputs: Tensor, size: int, out_size: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The two scores along an axis that each output lies between, and the upper one's weight.

    Output o lies at (o + ½) · size / out_size − ½, within the axis. That is worked out in
    integers, so a slab gets the same weights as the whole. An output that lies on a score takes
    half of it twice: a neighbour's infinity, times a weight of 0, would make it NaN.
    """
    unit = 2 * out_size
    position = ((2 * outputs + 1) * size - out_size).clamp(0, (size - 1) * unit)
    lower, remainder = position // unit, position % unit
    is_between = remainder > 0
    weight = torch.where(is_between, remainder.to(dtype) / unit, 0.5)
    return lower, torch.where(is_between, lower + 1, lower), weight


def resize_argmax(scores: Tensor, size: Sequence[int], slab: Slab, dtype: torch.dtype) -> Tensor:
    scores = scores.to(real_dtype(scores.dtype))
    for axis in range(3, scores.ndim):
        outputs = torch.arange(size[axis - 2], device=scores.device)
        scores = _blend(
            scores, axis, *taps(outputs, scores.shape[axis], len(outputs), scores.dtype)
        )
    outputs = torch.arange(slab.out_start, slab.out_stop, device=scores.device)
    lower, upper, weight = taps(outputs, slab.depth, size[0], scores.dtype)
    return _blend(scores, 2, lower - slab.start, upper - slab.start, weight).argmax(1).to(dtype)


def _blend(scores: Tensor, axis: int, lower: Tensor, upper: Tensor, weight: Tensor) -> Tensor:
    weight = weight.view(len(weight), *[1] * (scores.ndim - 1 - axis))
    below, above = scores.index_select(axis, lower), scores.index_select(axis, upper)
    return (1 - weight) * below + weight * above
