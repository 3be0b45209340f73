"""Smoothing and local NCC, with one launch for each axis.

Each pass moves its volumes through memory once, and finds a voxel's neighbours in the cache. NCC's
moments are pooled as in `reference.ncc_sums`.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from hpkern._runtime import triton_launch

_VOXELS = 512


@triton.jit
def _locate(count, size, stride, VOXELS: tl.constexpr):
    """This program's voxels, which of them exist, and their coordinates along the axis."""
    first = tl.program_id(0).to(tl.int64) * VOXELS
    step = tl.arange(0, VOXELS)
    # Only the run's start needs a 64-bit division, which is slow.
    within = (first % (size * stride)).to(tl.uint32) + step.to(tl.uint32)
    coordinate = within // tl.cast(stride, tl.uint32) % tl.cast(size, tl.uint32)
    return first + step, first + step < count, coordinate.to(tl.int32)


@triton.jit
def smooth_kernel(
    volume,
    out,
    falloff: tl.float64,  # -1 / (2 σ²)
    count,
    size,
    stride,
    RADIUS: tl.constexpr,
    VOXELS: tl.constexpr,
):
    real: tl.constexpr = out.dtype.element_ty
    index, exists, x = _locate(count, size, stride, VOXELS)
    total, weights = tl.zeros([VOXELS], real), tl.zeros((), real)
    for k in range(-RADIUS, RADIUS + 1):
        near = tl.where(x + k < 0, -1 - x - k, x + k)
        if size < RADIUS:  # it is reflected more than once
            near %= 2 * size
        near = tl.minimum(near, 2 * size - 1 - near)
        weight = tl.exp(tl.full((), falloff, real) * k * k)
        total += weight * tl.load(volume + index + (near - x) * stride, exists)
        weights += weight
    tl.store(out + index, total / weights, exists)


@triton.jit
def moments_kernel(
    first,  # the parts' means
    second,
    inner,  # (3, ...): their two variances and covariance, or None for single voxels
    out,  # (5, ...): the pooled means and moments. On the last axis, only the windows' scores.
    weight,
    coefficients,  # (COEFFICIENTS, ...)
    eps: tl.float64,
    count,
    size,
    stride,
    RADIUS: tl.constexpr,
    VOXELS: tl.constexpr,
    IS_LAST: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
):
    real: tl.constexpr = out.dtype.element_ty
    index, exists, x = _locate(count, size, stride, VOXELS)
    apart = tl.cast(count, tl.int64)
    middle1, middle2 = tl.load(first + index, exists), tl.load(second + index, exists)
    sum1 = tl.zeros([VOXELS], real)
    sum2, squares1, squares2, products = sum1, sum1, sum1, sum1
    for k in range(-RADIUS, RADIUS + 1):
        at, inside = index + tl.cast(k, tl.int64) * stride, exists & (x + k >= 0) & (x + k < size)
        a, b = tl.load(first + at, inside, 0) - middle1, tl.load(second + at, inside, 0) - middle2
        sum1, sum2 = sum1 + a, sum2 + b
        squares1, squares2, products = squares1 + a * a, squares2 + b * b, products + a * b
        if inner is not None:
            squares1 += tl.load(inner + at, inside, 0)
            squares2 += tl.load(inner + apart + at, inside, 0)
            products += tl.load(inner + 2 * apart + at, inside, 0)
    parts: tl.constexpr = 2 * RADIUS + 1
    shift1, shift2 = sum1 / parts, sum2 / parts
    mean1, mean2 = middle1 + shift1, middle2 + shift2
    variance1, variance2 = squares1 / parts - shift1 * shift1, squares2 / parts - shift2 * shift2
    covariance = products / parts - shift1 * shift2
    if IS_LAST:
        variance1 = tl.where(variance1 < 0, 0, variance1)
        variance2 = tl.where(variance2 < 0, 0, variance2)
        shrink = 1 / (1 + variance1)  # or the product of the variances could overflow
        floor = tl.full((), eps, real) * shrink
        r = covariance * shrink / (variance1 * shrink * variance2 + floor)
        share = 1 if weight is None else tl.load(weight + index, exists)
        tl.store(out + index, share * tl.where(r * covariance > 1, 1, r * covariance), exists)
        cross = share * r
        own1, own2 = -cross * (r * variance2), -cross * (r * variance1)
        terms = (cross, own1, cross * mean2 + own1 * mean1, own2, cross * mean1 + own2 * mean2)
        for j in tl.static_range(COEFFICIENTS):
            tl.store(coefficients + j * apart + index, terms[j], exists)
    else:
        pooled = (mean1, mean2, variance1, variance2, covariance)
        for j in tl.static_range(5):
            tl.store(out + j * apart + index, pooled[j], exists)


@triton.jit
def window_sums_kernel(
    r,
    s,
    offset,
    out,  # (3, ...): their sums along the axis. On the last axis, only the gradient.
    own,  # this and the next two are None before the last axis
    other,
    scale,  # (N, C)
    voxels,  # of one channel
    count,
    size,
    stride,
    RADIUS: tl.constexpr,
    VOXELS: tl.constexpr,
):
    index, exists, x = _locate(count, size, stride, VOXELS)
    sum_r = tl.zeros([VOXELS], out.dtype.element_ty)
    sum_s, sum_offset = sum_r, sum_r
    for k in range(-RADIUS, RADIUS + 1):
        at, inside = index + tl.cast(k, tl.int64) * stride, exists & (x + k >= 0) & (x + k < size)
        sum_r += tl.load(r + at, inside, 0)
        sum_s += tl.load(s + at, inside, 0)
        sum_offset += tl.load(offset + at, inside, 0)
    if own is None:
        for j in tl.static_range(3):
            tl.store(
                out + j * tl.cast(count, tl.int64) + index, (sum_r, sum_s, sum_offset)[j], exists
            )
    else:
        slope = tl.load(other + index, exists) * sum_r + tl.load(own + index, exists) * sum_s
        tl.store(
            out + index, tl.load(scale + index // voxels, exists) * (slope - sum_offset), exists
        )


def _along(
    axis: int, radius: Sequence[int], kernel: triton.JITFunction, *own: object, **flags: object
) -> None:
    """`own` starts with a tensor of the volume's shape."""
    volume = own[0]
    assert isinstance(volume, Tensor)
    count, (size, *inner) = volume.numel(), volume.shape[2 + axis :]
    shared = count, size, math.prod(inner), radius[axis], _VOXELS
    triton_launch.launch(kernel, (-(-count // _VOXELS),), volume, *own[1:], *shared, **flags)


def smooth(volume: Tensor, out: Tensor, sigma: Sequence[float], radius: Sequence[int]) -> None:
    for axis, target in enumerate((out, torch.empty_like(out), out)):
        falloff = -0.5 / sigma[axis] ** 2 if radius[axis] else 0.0
        _along(axis, radius, smooth_kernel, volume, target, falloff)
        volume = target


def ncc(
    first: Tensor,
    second: Tensor,
    weight: Tensor | None,
    row_sums: Tensor,
    coefficients: Tensor | None,
    radius: Sequence[int],
    eps: float,
) -> None:
    parts: tuple[Tensor, Tensor, Tensor | None] = first, second, None
    for axis in (0, 1):
        pooled = first.new_empty(5, *first.shape)
        own = *parts, pooled, None, None, eps
        _along(axis, radius, moments_kernel, *own, IS_LAST=False, COEFFICIENTS=0)
        parts = pooled[0], pooled[1], pooled[2:]
    scores, count = torch.empty_like(first), 0 if coefficients is None else len(coefficients)
    own = *parts, scores, weight, coefficients, eps
    _along(2, radius, moments_kernel, *own, IS_LAST=True, COEFFICIENTS=count)
    torch.sum(scores, 4, out=row_sums)


def ncc_gradient(
    own: Tensor,
    other: Tensor,
    r: Tensor,
    s: Tensor,
    offset: Tensor,
    scale: Tensor,
    out: Tensor,
    radius: Sequence[int],
) -> None:
    voxels = own[0, 0].numel()
    for axis in (0, 1):
        sums = own.new_empty(3, *own.shape)
        _along(axis, radius, window_sums_kernel, r, s, offset, sums, None, None, None, voxels)
        r, s, offset = sums
    _along(2, radius, window_sums_kernel, r, s, offset, out, own, other, scale, voxels)
