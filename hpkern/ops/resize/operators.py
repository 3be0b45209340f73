"""The torch operator.

A class that is best at all eight corners of a cell is best throughout it. So a first pass finds
each voxel's best class, and the second interpolates only near the borders between classes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime.dtypes import real_dtype
from hpkern._runtime.memory import new_empty, with_huge_pages
from hpkern._runtime.operators import operator
from hpkern.ops.resize import checks
from hpkern.ops.resize.checks import Slab
from hpkern.ops.resize.primitives import KERNELS

# The first pass reads every score. With this many voxels for each label, that costs as much as it
# saves (14 smooth classes of 96×128×128, AVX2).
_MAX_SHRINKAGE = 2


@operator("resize_argmax")
def resize_argmax(
    scores: Tensor, size: Sequence[int], slab: Sequence[int], dtype: torch.dtype, backend: str
) -> Tensor:
    """`slab` has the fields of a `Slab`."""
    result = with_huge_pages(_empty_labels(scores, size, slab, dtype))
    kernels = KERNELS.primitives(KERNELS.resolve(backend, scores))
    if result.numel() == 0:
        return result
    labels, part, winners = result, Slab(*slab), None
    if scores.ndim == 4:  # An image's rows become slices, so that slabs keep their axis.
        scores, labels = scores.unsqueeze(3), labels.unsqueeze(2)
    if part.depth * math.prod(scores.shape[3:]) < _MAX_SHRINKAGE * math.prod(size):
        winners = new_empty(scores, len(scores), *scores.shape[2:], dtype=real_dtype(scores.dtype))
        kernels.find_winners(scores, with_huge_pages(winners))
    kernels.find_labels(scores, winners, labels, part.start, part.depth, part.out_start, size[0])
    return result


@resize_argmax.register_fake
def _(
    scores: Tensor, size: Sequence[int], slab: Sequence[int], dtype: torch.dtype, *_: Any
) -> Tensor:
    return _empty_labels(scores, size, slab, dtype)


def _empty_labels(
    scores: Tensor, size: Sequence[int], slab: Sequence[int], dtype: torch.dtype
) -> Tensor:
    part = Slab(*slab)
    checks.check_arguments(scores, size, dtype)
    checks.check_slab(part, scores.shape[2], size[0])
    slices = part.out_stop - part.out_start
    return new_empty(scores, scores.shape[0], slices, *size[1:], dtype=dtype)
