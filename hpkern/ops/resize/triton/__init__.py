"""The primitives of csrc/resize/kernels.h in Triton.

A program takes VOXELS consecutive voxels, and goes through their classes CLASSES at a time. That is
one class if each has a plane of its own, and a few if they lie side by side, so that loads use
whole sectors in both layouts. Voxels whose corners have one winner load no scores, and a program
that has only such voxels skips the loop. The arithmetic is float32, or float64 for float64.

`sizes` are the last three of a shape, and strides are those of (N, K, d, h, w).
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from hpkern._runtime.triton_launch import launch

# Not tuned on a GPU. A thread holds one value of a tile, and the addresses of its corners.
_TILE_SIZE, _WARPS, _NEIGHBOURING_CLASSES = 256, 8, 8


def find_winners(scores: Tensor, winners: Tensor) -> None:
    grid, tile = _tiling(scores, winners.numel())
    launch(
        winners_kernel, grid, scores, scores.stride(), scores.shape[1], tuple(scores.shape[2:]),
        winners, winners.numel(), *tile, num_warps=_WARPS,
    )  # fmt: skip


def find_labels(
    scores: Tensor,
    winners: Tensor | None,
    labels: Tensor,
    start: int,
    depth: int,
    out_start: int,
    out_depth: int,
) -> None:
    grid, tile = _tiling(scores, labels.numel())
    launch(
        labels_kernel, grid, scores, scores.stride(), scores.shape[1], tuple(scores.shape[2:]),
        winners, labels, tuple(labels.shape[1:]), labels.numel(), start, depth, out_start,
        out_depth, *tile, num_warps=_WARPS,
    )  # fmt: skip


def _tiling(scores: Tensor, voxels: int) -> tuple[tuple[int], tuple[int, int]]:
    """The grid, and the kernels' VOXELS and CLASSES."""
    classes = _NEIGHBOURING_CLASSES if scores.stride(1) == 1 else 1
    return (math.ceil(voxels * classes / _TILE_SIZE),), (_TILE_SIZE // classes, classes)


@triton.jit
def _voxels(sizes, VOXELS: tl.constexpr):
    """This program's voxels as a column: their flat indices, samples and coordinates."""
    index = tl.program_id(0).to(tl.int64) * VOXELS + tl.arange(0, VOXELS)[:, None]
    row = index // sizes[2]
    plane = row // sizes[1]
    return index, plane // sizes[0], plane % sizes[0], row % sizes[1], index % sizes[2]


@triton.jit
def _load(pointer, mask):
    value = tl.load(pointer, mask, 0.0)
    return value if value.dtype == tl.float64 else value.to(tl.float32)


@triton.jit
def _offer(best, label, score, k, classes):
    """Classes are offered from first to last, so only a better score, or a first NaN, wins."""
    wins = ((score > best) | (score != score)) & (best == best) & (k < classes)
    return tl.where(wins, score, best), tl.where(wins, k, label)


@triton.jit
def _first_best(best, label, classes):
    """The best of each voxel's CLASSES candidates, and whether its score is below +inf."""
    is_nan = best != best
    has_nan = tl.max(is_nan.to(tl.int32), 1, keep_dims=True) > 0
    largest = tl.max(tl.where(is_nan, float("inf"), best), 1, keep_dims=True)
    is_best = tl.where(has_nan, is_nan, best == largest)
    return tl.min(tl.where(is_best, label, classes), 1, keep_dims=True), largest < float("inf")


@triton.jit
def winners_kernel(
    scores_ptr, strides, classes, sizes, winners_ptr, voxels,
    VOXELS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    REAL: tl.constexpr = winners_ptr.dtype.element_ty
    index, sample, z, y, x = _voxels(sizes, VOXELS)
    source = scores_ptr + sample * strides[0] + z * strides[2] + y * strides[3] + x * strides[4]
    best = tl.full([VOXELS, CLASSES], float("-inf"), REAL)
    label = tl.zeros([VOXELS, CLASSES], tl.int32)
    for first in range(0, classes, CLASSES):
        k = first + tl.arange(0, CLASSES)[None, :]
        score = _load(source + k.to(tl.int64) * strides[1], (index < voxels) & (k < classes))
        best, label = _offer(best, label, score, k, classes)
    winner, is_ordinary = _first_best(best, label, classes)
    winner = tl.where(is_ordinary, winner.to(REAL), float("nan"))
    tl.store(winners_ptr + index, winner, index < voxels)


@triton.jit
def _taps(output, size, out_size, REAL: tl.constexpr):
    """`reference.taps`, with the step from the lower tap to the upper in place of the latter."""
    unit = tl.zeros_like(output) + 2 * out_size
    position = tl.minimum(tl.maximum((2 * output + 1) * size - out_size, 0), (size - 1) * unit)
    remainder = position % unit
    weight = tl.where(remainder > 0, remainder.to(REAL) / unit.to(REAL), 0.5)
    return position // unit, tl.minimum(remainder, 1), weight


@triton.jit
def _blend(lower, upper, weight):
    return (1 - weight) * lower + weight * upper


@triton.jit
def _bilinear(corner, mask, y_step, x_step, y_weight, x_weight):
    lower = _blend(_load(corner, mask), _load(corner + x_step, mask), x_weight)
    upper = _blend(_load(corner + y_step, mask), _load(corner + y_step + x_step, mask), x_weight)
    return _blend(lower, upper, y_weight)


@triton.jit
def labels_kernel(
    scores_ptr, strides, classes, sizes, winners_ptr, labels_ptr, out_sizes, voxels, start, depth,
    out_start, out_depth, VOXELS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    REAL: tl.constexpr = tl.float64 if scores_ptr.dtype.element_ty == tl.float64 else tl.float32
    index, sample, out_z, out_y, out_x = _voxels(out_sizes, VOXELS)
    z, z_step, z_weight = _taps(out_start + out_z, depth, out_depth, REAL)
    y, y_step, y_weight = _taps(out_y, sizes[1], out_sizes[1], REAL)
    x, x_step, x_weight = _taps(out_x, sizes[2], out_sizes[2], REAL)
    z -= start

    exists = index < voxels
    undecided = exists
    if winners_ptr is not None:
        cell = winners_ptr + ((sample * sizes[0] + z) * sizes[1] + y) * sizes[2] + x
        winner = tl.load(cell, exists, 0.0)
        undecided = winner != winner
        for corner in tl.static_range(1, 8):
            rows = corner // 4 * z_step * sizes[1] + corner // 2 % 2 * y_step
            undecided |= (
                tl.load(cell + rows * sizes[2] + corner % 2 * x_step, exists, 0.0) != winner
            )
        decided_label = tl.where(undecided, 0.0, winner).to(tl.int32)
        tl.store(labels_ptr + index, decided_label, exists & ~undecided)

    if tl.max(undecided.to(tl.int32)) > 0:
        source = scores_ptr + sample * strides[0] + z * strides[2] + y * strides[3] + x * strides[4]
        to_z, to_y, to_x = z_step * strides[2], y_step * strides[3], x_step * strides[4]
        best = tl.full([VOXELS, CLASSES], float("-inf"), REAL)
        label = tl.zeros([VOXELS, CLASSES], tl.int32)
        for first in range(0, classes, CLASSES):
            k = first + tl.arange(0, CLASSES)[None, :]
            corners, mask = source + k.to(tl.int64) * strides[1], undecided & (k < classes)
            lower = _bilinear(corners, mask, to_y, to_x, y_weight, x_weight)
            upper = _bilinear(corners + to_z, mask, to_y, to_x, y_weight, x_weight)
            best, label = _offer(best, label, _blend(lower, upper, z_weight), k, classes)
        tl.store(labels_ptr + index, _first_best(best, label, classes)[0], undecided)
