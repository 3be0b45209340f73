"""The primitives of csrc/loss/kernels.h in Triton, with the formulas of csrc/loss/cpu.cpp.

A tile is all the classes of VOXELS voxels, so a softmax stays in registers. The forward pass reads
the logits once: a program adds a chunk of tiles in the type of the arithmetic, and writes float64
partial sums. The backward pass reads them again and writes their gradient, a tile per program.

`sizes` is (C, voxels), and strides are those of (N, C, voxels).
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hpkern._runtime.dtypes import real_dtype
from hpkern._runtime.layouts import flat_strides
from hpkern._runtime.memory import new_empty
from hpkern._runtime.triton_launch import launch

# Not tuned on a GPU. A thread holds 8 values of a tile, and adds at most 64 tiles in float32.
_TILE_SIZE, _WARPS, _MAX_TILES = 2048, 8, 64
_MIN_PROGRAMS = 1024  # a program takes several tiles only if this many programs remain


def class_sums(
    logits: Tensor,
    labels: Tensor,
    sums: Tensor,
    ignore_index: int | None,
    squared: bool,
    channels_last: bool,
) -> None:
    samples, (sizes, tile, tiles) = len(logits), _tiling(logits)
    tiles_per_chunk = max(min(samples * tiles // _MIN_PROGRAMS, _MAX_TILES), 1)
    chunks = math.ceil(tiles / tiles_per_chunk)
    partials = new_empty(sums, samples, chunks, 4, sizes[0])
    launch(
        sums_kernel, (samples * chunks,), logits, flat_strides(logits), labels, partials, sizes,
        chunks, tiles_per_chunk, ignore_index, squared, *tile, num_warps=_WARPS,
    )  # fmt: skip
    torch.sum(partials, 1, out=sums)


def backward(
    logits: Tensor,
    labels: Tensor,
    grad_sums: Tensor,
    grad_logits: Tensor,
    ignore_index: int | None,
    squared: bool,
    channels_last: bool,
) -> None:
    sizes, tile, tiles = _tiling(logits)
    launch(
        backward_kernel, (len(logits) * tiles,), logits, flat_strides(logits), labels,
        grad_sums.to(real_dtype(logits.dtype)), grad_logits, flat_strides(grad_logits), sizes,
        ignore_index, squared, *tile, num_warps=_WARPS,
    )  # fmt: skip


def _tiling(logits: Tensor) -> tuple[tuple[int, int], tuple[int, int], int]:
    """The kernels' `sizes`, their CLASSES and VOXELS, and the tiles in a sample."""
    classes, voxels = logits.shape[1], math.prod(logits.shape[2:])
    tile_classes = 1 << (classes - 1).bit_length()
    tile_voxels = max(_TILE_SIZE // tile_classes, 1)
    return (classes, voxels), (tile_classes, tile_voxels), math.ceil(voxels / tile_voxels)


@triton.jit
def _softmax(logits_ptr, strides, sizes, sample, classes, voxel):
    """The probabilities, and their negative logarithms."""
    offset = sample * strides[0] + classes.to(tl.int64) * strides[1] + voxel * strides[2]
    x = tl.load(logits_ptr + offset, (classes < sizes[0]) & (voxel < sizes[1]), 0.0)
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    x = tl.where(classes < sizes[0], x, float("-inf"))
    x -= tl.max(x, 0, keep_dims=True)
    powers = tl.exp(x)
    total = tl.sum(powers, 0, keep_dims=True)
    return powers * (1 / total), tl.log(total) - x


@triton.jit
def _labels(labels_ptr, sizes, sample, voxel, ignore_index):
    """Each voxel's class, or -1 if it has none; and whether its label is out of range."""
    kept = voxel < sizes[1]
    label = tl.load(labels_ptr + sample * sizes[1] + voxel, kept, 0)
    if not label.dtype.is_floating():
        label = label.to(tl.int64)
    if ignore_index is not None:
        kept &= label != ignore_index
    whole = tl.where((label >= 0) & (label < sizes[0]), label, 0).to(tl.int32)
    return tl.where(kept & (whole == label), whole, -1), kept & (whole != label)


@triton.jit
def sums_kernel(
    logits_ptr, strides, labels_ptr, partials_ptr, sizes, chunks, tiles, ignore_index,
    SQUARED: tl.constexpr, CLASSES: tl.constexpr, VOXELS: tl.constexpr,
):  # fmt: skip
    """`partials` is (N, chunks, 4, C), and a chunk is `tiles` tiles."""
    REAL: tl.constexpr = tl.float64 if logits_ptr.dtype.element_ty == tl.float64 else tl.float32
    program, classes = tl.program_id(0).to(tl.int64), tl.arange(0, CLASSES)[:, None]
    sample, first_tile = program // chunks, program % chunks * tiles
    overlap = tl.zeros([CLASSES, VOXELS], REAL)
    predicted, count, entropy = overlap, overlap, overlap
    for tile in range(tiles):
        voxel = (first_tile + tile) * VOXELS + tl.arange(0, VOXELS)[None, :]
        p, entropies = _softmax(logits_ptr, strides, sizes, sample, classes, voxel)
        label, unknown = _labels(labels_ptr, sizes, sample, voxel, ignore_index)
        p *= tl.where(label >= 0, 1.0, 0.0)
        overlap += tl.where(label == classes, p, 0.0)
        predicted += p * p if SQUARED else p
        count += tl.where(label == classes, 1.0, tl.where(unknown, float("nan"), 0.0))
        entropy += tl.where(label == classes, entropies, 0.0)
    sums = overlap, predicted, count, entropy
    for which in tl.static_range(4):
        target = partials_ptr + (program * 4 + which) * sizes[0] + classes
        tl.store(target, tl.sum(sums[which], 1, keep_dims=True), classes < sizes[0])


@triton.jit
def backward_kernel(
    logits_ptr, strides, labels_ptr, grad_sums_ptr, out_ptr, out_strides, sizes, ignore_index,
    SQUARED: tl.constexpr, CLASSES: tl.constexpr, VOXELS: tl.constexpr,
):  # fmt: skip
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(sizes[1], VOXELS)
    sample, classes = program // tiles, tl.arange(0, CLASSES)[:, None]
    voxel = program % tiles * VOXELS + tl.arange(0, VOXELS)[None, :]
    p = _softmax(logits_ptr, strides, sizes, sample, classes, voxel)[0]
    label = _labels(labels_ptr, sizes, sample, voxel, ignore_index)[0]
    p *= tl.where(label >= 0, 1.0, 0.0)

    grads, exists = grad_sums_ptr + sample * 4 * sizes[0] + classes, classes < sizes[0]
    overlap, predicted = tl.load(grads, exists, 0.0), tl.load(grads + sizes[0], exists, 0.0)
    entropy = tl.where(label == classes, tl.load(grads + 3 * sizes[0], exists, 0.0), 0.0)
    if SQUARED:
        predicted = 2 * p * predicted
    grad_p = predicted + tl.where(label == classes, overlap, 0.0)
    grad = p * (grad_p - tl.sum(p * grad_p - entropy, 0, keep_dims=True)) - entropy
    offset = sample * out_strides[0] + classes.to(tl.int64) * out_strides[1]
    tl.store(out_ptr + offset + voxel * out_strides[2], grad, exists & (voxel < sizes[1]))
