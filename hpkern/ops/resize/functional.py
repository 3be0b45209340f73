"""`resize_argmax`, for whole scores and for scores that come a slab at a time."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from hpkern._runtime import torch_compat
from hpkern.ops.resize import checks, operators, reference
from hpkern.ops.resize.checks import Slab
from hpkern.ops.resize.primitives import KERNELS


def resize_argmax(
    scores: Tensor,
    size: Sequence[int],
    dtype: torch.dtype = torch.int64,
    *,
    backend: str | None = None,
) -> Tensor:
    """Resize class scores linearly and take their argmax, without holding them at the new size.

    Up to ties, this is `F.interpolate(scores, size, mode="trilinear").argmax(1)`, or "bilinear".

    Args:
        scores: (N, K, d, h, w) or (N, K, h, w), of any float type. Any strides are read in place.
        size: The labels' size. Each axis may grow or shrink, with align_corners=False.
        dtype: The labels' type: uint8, int16, int32 or int64.
        backend: Overrides `hpkern.use_backend` for this call.

    Returns:
        (N, *size) labels.
    """
    checks.check_arguments(scores, size, dtype)
    return _labels(scores, size, Slab(0, scores.shape[2], 0, size[0]), dtype, backend)


def resize_argmax_slabs(
    slabs: Iterable[Tensor],
    depth: int,
    size: Sequence[int],
    dtype: torch.dtype = torch.int64,
    *,
    backend: str | None = None,
) -> Iterator[Tensor]:
    """`resize_argmax` for scores that come a slab at a time, as from sliding windows.

    Args:
        slabs: Consecutive pieces of the scores along their first spatial axis, of one slice or
            more and without overlap. Only a copy of the latest slice is kept, so a slab's memory
            may be used again for the next.
        depth: The length of that axis, in all the slabs together.
        size: The size of all the labels together.
        dtype: The labels' type.
        backend: Overrides `hpkern.use_backend` for this call.

    Yields:
        For each slab, the next slices of labels: all that the scores so far decide, which may be
        none. Joined along axis 1, they are exactly the labels of `resize_argmax`.
    """
    start, out_start, previous = 0, 0, None
    for scores in slabs:
        checks.check_arguments(scores, size, dtype)
        stop = start + scores.shape[2]
        if stop > depth:
            raise ValueError(f"the slabs have more slices than the depth, {depth}")
        pieces = []
        if previous is not None:  # the labels that lie between two slabs
            seam = torch.cat([previous, scores[:, :, :1]], 2)
            out_stop = checks.outputs_within(start + 1, depth, size[0])
            slab = Slab(start - 1, depth, out_start, out_stop)
            pieces.append(_labels(seam, size, slab, dtype, backend))
            out_start = out_stop
        out_stop = checks.outputs_within(stop, depth, size[0])
        pieces.append(
            _labels(scores, size, Slab(start, depth, out_start, out_stop), dtype, backend)
        )
        start, out_start, previous = stop, out_stop, scores[:, :, -1:].detach().clone()
        del scores  # so that it is freed before the next slab is made
        yield torch.cat(pieces, 1)
    if start != depth:
        raise ValueError(f"the slabs have {start} slices, but the depth is {depth}")


def _labels(
    scores: Tensor, size: Sequence[int], slab: Slab, dtype: torch.dtype, backend: str | None
) -> Tensor:
    scores = torch_compat.without_subclass(scores).detach()
    backend = KERNELS.select_for_layer(scores, backend)
    if backend == "reference":
        return reference.resize_argmax(scores, size, slab, dtype)
    return operators.resize_argmax(scores, list(size), list(slab), dtype, backend)
