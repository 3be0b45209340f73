"""Validation, for the operator and the reference alike."""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from hpkern._runtime.dtypes import FLOATS

LABEL_DTYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)

# Of an axis, and of the classes. Up to here float32 holds each class, and no weight rounds to 1.
MAX_SIZE = 1 << 22


class Slab(NamedTuple):
    """A part of a call, along the first spatial axis.

    The scores are those from slice `start` of `depth`. The labels to make from them are slices
    `out_start` to `out_stop`, the latter not included.
    """

    start: int
    depth: int
    out_start: int
    out_stop: int


def check_arguments(scores: Tensor, size: Sequence[int], dtype: torch.dtype) -> None:
    if not isinstance(scores, Tensor) or scores.dtype not in FLOATS:
        found = scores.dtype if isinstance(scores, Tensor) else type(scores).__name__
        raise TypeError(f"scores must be a float32, float64 or half tensor, got {found}")
    if scores.ndim not in (4, 5) or not _are_sizes(scores.shape[1:]):
        raise ValueError(
            f"scores must be (N, classes, h, w) or (N, classes, d, h, w), with 1 to {MAX_SIZE} "
            f"along each axis but N, got {tuple(scores.shape)}"
        )
    if isinstance(size, int) or len(size) != scores.ndim - 2 or not _are_sizes(size):
        raise ValueError(
            f"size must be {scores.ndim - 2} integers from 1 to {MAX_SIZE}, got {size}"
        )
    if dtype not in LABEL_DTYPES:
        raise TypeError(f"dtype must be uint8, int16, int32 or int64, got {dtype}")
    if scores.shape[1] - 1 > torch.iinfo(dtype).max:
        raise ValueError(f"{dtype} cannot hold the labels of {scores.shape[1]} classes")


def check_slab(slab: Slab, slices: int, out_depth: int) -> None:
    """Raise unless a slab of this many slices of scores has all that its labels need."""
    stop = slab.start + slices
    if not 0 <= slab.start < stop <= slab.depth <= MAX_SIZE:
        raise ValueError(f"slices {slab.start} to {stop} do not lie in a depth of {slab.depth}")
    # An output lies at or after the slab's first slice if, counted from the far end, it lies at
    # or before it.
    first = out_depth - outputs_within(slab.depth - slab.start, slab.depth, out_depth)
    if not first <= slab.out_start <= slab.out_stop <= outputs_within(stop, slab.depth, out_depth):
        raise ValueError(
            f"slices {slab.out_start} to {slab.out_stop} of the labels need more than slices "
            f"{slab.start} to {stop} of the scores"
        )


def outputs_within(slices: int, depth: int, out_depth: int) -> int:
    """How many slices of labels need no more than the first `slices` slices of scores."""
    if slices == depth:
        return out_depth
    return ((2 * slices - 1) * out_depth + depth) // (2 * depth)


def _are_sizes(sizes: Sequence[int]) -> bool:
    return all(
        isinstance(each, (Integral, torch.SymInt)) and 1 <= each <= MAX_SIZE for each in sizes
    )
