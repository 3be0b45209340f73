"""Joint histograms. A run's histogram is a matrix product of its voxels' weights in each bin, which
needs no atomics."""

import triton
import triton.language as tl
from torch import Tensor

from hpkern._runtime import triton_launch

_PRODUCT_VOXELS = 32
_GRADIENT_VOXELS = 256


@triton.jit
def _place(value, bins):
    return tl.where(value < 0, 0, tl.where(value > 1, 1, value)) * (bins - 3) + 1


@triton.jit
def _parts(offset):
    """The two truncated powers of the cubic B-spline, before they are cubed."""
    far = tl.where(tl.abs(offset) > 2, 0, 2 - tl.abs(offset))
    return far, tl.where(far < 1, 0, far - 1)


@triton.jit
def _spline(offset):
    far, near = _parts(offset)
    return (far * far * far - 4 * near * near * near) / 6


@triton.jit
def _spline_slope(offset):
    far, near = _parts(offset)
    return (far * far - 4 * near * near) * tl.where(offset < 0, 0.5, -0.5)


@triton.jit
def histogram_kernel(
    first,  # (rows, voxels)
    second,
    weight,
    out,  # (rows, runs, bins, bins)
    voxels,
    runs,
    length,
    bins,
    BINS: tl.constexpr,
    VOXELS: tl.constexpr,
):
    real: tl.constexpr = out.dtype.element_ty
    program = tl.program_id(0).to(tl.int64)
    begin, k = program % runs * length, tl.arange(0, BINS)
    counts = tl.zeros((BINS, BINS), real)
    for done in range(0, length, VOXELS):
        step = done + tl.arange(0, VOXELS)
        at, exists = (
            program // runs * voxels + begin + step,
            step < tl.minimum(length, voxels - begin),
        )
        share = exists.to(real) if weight is None else tl.load(weight + at, exists, 0)
        down = _spline(_place(tl.load(first + at, exists, 0), bins)[None, :] - k[:, None])
        across = _spline(_place(tl.load(second + at, exists, 0), bins)[:, None] - k[None, :])
        counts += tl.dot(down * share[None, :], across, input_precision="ieee", out_dtype=real)
    cell = (program * bins + k[:, None]) * bins + k[None, :]
    tl.store(out + cell, counts, (k[:, None] < bins) & (k[None, :] < bins))


@triton.jit
def histogram_gradient_kernel(
    grad,  # (rows, bins, bins)
    first,
    second,
    weight,
    out,
    voxels,
    bins,
    VOXELS: tl.constexpr,
):
    runs = (voxels - 1) // VOXELS + 1
    program = tl.program_id(0).to(tl.int64)
    row, voxel = program // runs, program % runs * VOXELS + tl.arange(0, VOXELS)
    at, exists = row * voxels + voxel, voxel < voxels
    value = tl.load(first + at, exists, 0)
    a, b = _place(value, bins), _place(tl.load(second + at, exists, 0), bins)
    first_a = tl.minimum(tl.where(a > 1, a, 1).to(tl.int32), bins - 3) - 1
    first_b = tl.minimum(tl.where(b > 1, b, 1).to(tl.int32), bins - 3) - 1
    corner = grad + (row * bins + first_a) * bins + first_b
    total = tl.zeros([VOXELS], out.dtype.element_ty)
    for i in tl.static_range(4):
        for j in tl.static_range(4):
            slope = _spline_slope(a - first_a - i) * _spline(b - first_b - j)
            total += slope * tl.load(corner + i * bins + j)
    if weight is not None:
        total *= tl.load(weight + at, exists)
    tl.store(out + at, tl.where((value < 0) | (value > 1), 0, total * (bins - 3)), exists)


def histogram(first: Tensor, second: Tensor, weight: Tensor | None, out: Tensor) -> None:
    (rows, runs, bins, _), voxels = out.shape, first.shape[1]
    sizes = voxels, runs, -(-voxels // runs), bins, max(16, triton.next_power_of_2(bins))
    own = first, second, weight, out
    triton_launch.launch(histogram_kernel, (rows * runs,), *own, *sizes, _PRODUCT_VOXELS)


def histogram_gradient(
    grad: Tensor, first: Tensor, second: Tensor, weight: Tensor | None, out: Tensor
) -> None:
    (rows, voxels), own = first.shape, (grad, first, second, weight, out)
    grid = (rows * -(-voxels // _GRADIENT_VOXELS),)
    sizes = voxels, grad.shape[1], _GRADIENT_VOXELS
    triton_launch.launch(histogram_gradient_kernel, grid, *own, *sizes)
