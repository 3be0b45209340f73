"""Sliding windows that hold only one slab of the volume at a time.

The windows, and the Gaussian that blends them, are those of MONAI's `sliding_window_inference`.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

_OVERLAP = 0.25
_SIGMA = 0.125  # of a window's side
_MIN_WEIGHT = 1e-3
_BATCH_VOXELS = 2**18

Predict = Callable[[Tensor], Tensor]
"""From windows (N, C, *patch) to values at their voxels, (N, K, *patch)."""


def blended_slabs(
    predict: Predict, image: Tensor, patch: Sequence[int], axis: int
) -> Iterator[Tensor]:
    """The blended values of a (C, D, H, W) image, in consecutive pieces along a spatial `axis`.

    A piece is (K, slices, height, width), with that axis moved to the front. It comes as soon as no
    further window overlaps it, and its memory is used again for the next.
    """
    image, weights = image.movedim(axis + 1, 1), _gaussian(patch).movedim(axis, 0)
    (depth, *plane), (thickness, *face) = image.shape[1:], weights.shape
    boxes = list(itertools.product(*map(_windows_along, plane, face)))
    batch_size = max(1, _BATCH_VOXELS // weights.numel())
    starts = [window.start for window in _windows_along(depth, thickness)]
    sums = None  # of the weighted values, and in a last channel of the weights
    for start, next_start in itertools.pairwise([*starts, depth]):
        slab = image[:, start : start + thickness]
        for first in range(0, len(boxes), batch_size):
            batch = boxes[first : first + batch_size]
            windows = torch.stack(
                [slab[..., rows, columns].movedim(1, axis + 1) for rows, columns in batch]
            )
            outputs = predict(windows).movedim(axis + 2, 2)
            if sums is None:
                weights = weights.to(outputs.device).contiguous()
                sums = weights.new_zeros(outputs.shape[1] + 1, thickness, *plane)
            for (rows, columns), output in zip(batch, outputs, strict=True):
                sums[:-1, :, rows, columns].addcmul_(output, weights)
                sums[-1, :, rows, columns] += weights
        assert sums is not None
        done = next_start - start
        yield sums[:-1, :done].div_(sums[-1, :done])
        for channel in sums:  # one at a time, which keeps the copy small
            channel[: thickness - done] = channel[done:].clone()
            channel[thickness - done :] = 0


def blended(predict: Predict, image: Tensor, patch: Sequence[int]) -> Tensor:
    """All the values at once, (K, D, H, W), on the CPU."""
    whole, start = None, 0
    for slab in blended_slabs(predict, image, patch, axis=0):
        if whole is None:
            whole = torch.empty(len(slab), *image.shape[1:])
        whole[:, start : start + slab.shape[1]] = slab
        start += slab.shape[1]
    assert whole is not None
    return whole


def thinnest_axis(shape: Sequence[int], patch: Sequence[int]) -> int:
    """The axis along which a slab is the smallest share of the volume."""
    return min(range(3), key=lambda axis: patch[axis] / shape[axis])


def _windows_along(size: int, side: int) -> list[slice]:
    """The last one is moved back to end with the volume."""
    step = int(side * (1 - _OVERLAP))
    count = math.ceil((size - side) / step) + 1
    starts = (min(index * step, size - side) for index in range(count))
    return [slice(start, start + side) for start in starts]


def _gaussian(patch: Sequence[int]) -> Tensor:
    offsets = [(torch.arange(side) - (side - 1) / 2) / (_SIGMA * side) for side in patch]
    squares = sum(each**2 for each in torch.meshgrid(offsets, indexing="ij"))
    return torch.exp(-0.5 * torch.as_tensor(squares)).clamp_(min=_MIN_WEIGHT)
