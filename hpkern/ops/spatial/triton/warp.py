"""Sampling. A program finds the cells of its output voxels once, and then loops over channels."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hpkern._runtime import triton_launch
from hpkern._runtime.dtypes import real_dtype
from hpkern.ops.spatial.checks import PADDINGS

_VOXELS = 256
_ZEROS, _BORDER, _FILL = (
    tl.constexpr(PADDINGS.index(each)) for each in ("zeros", "border", "fill")
)


@triton.jit
def _locate(field, affine, target, real: tl.constexpr, VOXELS: tl.constexpr):
    """This program's sample and voxels, which of those exist, and where they read."""
    voxels = target[0] * target[1] * target[2]
    runs = (voxels - 1) // VOXELS + 1
    sample = (tl.program_id(0) // runs).to(tl.int64)
    first, step = tl.program_id(0) % runs * VOXELS, tl.arange(0, VOXELS)
    index, exists = first + step, step < voxels - first
    d = (index // target[2] // target[1]).to(real)
    h = (index // target[2] % target[1]).to(real)
    w = (index % target[2]).to(real)
    if field is not None:
        d += tl.load(field + 3 * sample * voxels + index, exists, 0)
        h += tl.load(field + (3 * sample + 1) * voxels + index, exists, 0)
        w += tl.load(field + (3 * sample + 2) * voxels + index, exists, 0)
    place = (d, h, w)
    if affine is not None:
        place = ()
        for axis in tl.static_range(3):
            a = affine + 12 * sample + 4 * axis
            mapped = tl.load(a + 3) + tl.load(a) * d + tl.load(a + 1) * h + tl.load(a + 2) * w
            place = place + (mapped,)
    return sample, index, exists, place


@triton.jit
def _channel(volume, sample, c, sample_stride, source):
    return (
        volume + sample * sample_stride + tl.cast(c, tl.int64) * source[0] * source[1] * source[2]
    )


@triton.jit
def _within_faces(place, source):
    inside = (place[0] >= -0.5) & (place[0] < source[0] - 0.5)
    inside &= (place[1] >= -0.5) & (place[1] < source[1] - 0.5)
    return inside & (place[2] >= -0.5) & (place[2] < source[2] - 0.5)


@triton.jit
def _cells(place, exists, source, PADDING: tl.constexpr):
    """The fractions, and for each corner, last axis fastest, its offset and whether it counts."""
    if PADDING == _FILL:
        exists &= _within_faces(place, source)
    fractions, offsets, counted = (), (0,), (exists,)
    for axis in tl.static_range(3):
        size = source[axis]
        clamped = tl.where(place[axis] < -2, -2, tl.where(place[axis] > size, size, place[axis]))
        low = tl.floor(tl.where(clamped == clamped, clamped, -2))
        fractions = fractions + (clamped - low,)
        more_offsets, more_counted = (), ()
        for corner in tl.static_range(2 << axis):
            index = low.to(tl.int32) + corner % 2
            nearest = tl.minimum(tl.maximum(index, 0), size - 1)
            counts = counted[corner // 2]
            if PADDING == _ZEROS:
                counts &= index == nearest
            more_offsets = more_offsets + (offsets[corner // 2] * size + nearest,)
            more_counted = more_counted + (counts,)
        offsets, counted = more_offsets, more_counted
    return fractions, offsets, counted


@triton.jit
def _edges(channel, offsets, counted, fraction):
    """For each of the four edges along the last axis: the value at the place, and its slope."""
    values, slopes = (), ()
    for edge in tl.static_range(4):
        low = tl.load(channel + offsets[2 * edge], counted[2 * edge], 0)
        slope = tl.load(channel + offsets[2 * edge + 1], counted[2 * edge + 1], 0) - low
        values, slopes = values + (low + fraction * slope,), slopes + (slope,)
    return values, slopes


@triton.jit
def _lerp(low, high, fraction):
    return low + fraction * (high - low)


@triton.jit
def sample_kernel(
    volume,  # (N, C, *source)
    out,  # (N, C, *target)
    fill: tl.float64,
    field,  # (N, 3, *target), or None
    affine,  # (N, 3, 4), or None
    channels,
    sample_stride,
    source,
    target,
    PADDING: tl.constexpr,
    VOXELS: tl.constexpr,
    ADD_FIELD: tl.constexpr,
):
    real: tl.constexpr = out.dtype.element_ty
    sample, index, exists, place = _locate(field, affine, target, real, VOXELS)
    f, offsets, counted = _cells(place, exists, source, PADDING)
    for c in range(channels):
        channel = sample * channels + c
        v, _slopes = _edges(
            _channel(volume, sample, c, sample_stride, source), offsets, counted, f[2]
        )
        value = _lerp(_lerp(v[0], v[1], f[1]), _lerp(v[2], v[3], f[1]), f[0])
        at = channel * target[0] * target[1] * target[2] + index
        if PADDING == _FILL:
            value = tl.where(counted[0], value, tl.full((), fill, real))
        if ADD_FIELD:
            value += tl.load(field + at, exists)
        tl.store(out + at, value, exists)


@triton.jit
def nearest_kernel(
    volume,
    out,
    fill,  # one element
    field,
    affine,
    channels,
    sample_stride,
    source,
    target,
    PADDING: tl.constexpr,
    VOXELS: tl.constexpr,
    DOUBLE: tl.constexpr,
):
    real: tl.constexpr = tl.float64 if DOUBLE else tl.float32
    sample, index, exists, place = _locate(field, affine, target, real, VOXELS)
    inside = exists if PADDING == _BORDER else exists & _within_faces(place, source)
    offset = 0
    for axis in tl.static_range(3):
        clamped = tl.minimum(tl.where(place[axis] > 0, place[axis], 0), source[axis] - 1)
        offset = offset * source[axis] + (clamped + 0.5).to(tl.int32)
        if PADDING == _ZEROS:
            inside &= clamped == place[axis]
    for c in range(channels):
        channel = sample * channels + c
        value = tl.load(_channel(volume, sample, c, sample_stride, source) + offset, inside)
        at = channel * target[0] * target[1] * target[2] + index
        tl.store(out + at, tl.where(inside, value, tl.load(fill)), exists)


@triton.jit
def position_gradient_kernel(
    volume,
    grad,  # (N, C, *target)
    out,  # (N, 3, *target)
    field,
    affine,
    channels,
    sample_stride,
    source,
    target,
    PADDING: tl.constexpr,
    VOXELS: tl.constexpr,
    ADD_FIELD: tl.constexpr,
):
    real: tl.constexpr = out.dtype.element_ty
    sample, index, exists, place = _locate(field, affine, target, real, VOXELS)
    f, offsets, counted = _cells(place, exists, source, PADDING)
    voxels = target[0] * target[1] * target[2]
    d, h, w = tl.zeros([VOXELS], real), tl.zeros([VOXELS], real), tl.zeros([VOXELS], real)
    for c in range(channels):
        channel = sample * channels + c
        v, s = _edges(_channel(volume, sample, c, sample_stride, source), offsets, counted, f[2])
        g = tl.load(grad + channel * voxels + index, exists)
        d += g * (_lerp(v[2], v[3], f[1]) - _lerp(v[0], v[1], f[1]))
        h += g * _lerp(v[1] - v[0], v[3] - v[2], f[0])
        w += g * _lerp(_lerp(s[0], s[1], f[1]), _lerp(s[2], s[3], f[1]), f[0])
    for axis in tl.static_range(3):
        value, at = (d, h, w)[axis], (3 * sample + axis) * voxels + index
        if PADDING == _FILL:
            value = tl.where(counted[0], value, 0)
        if ADD_FIELD:
            value += tl.load(grad + at, exists)
        tl.store(out + at, value, exists)


@triton.jit
def scatter_kernel(
    total,  # (N, C, *source)
    grad,
    sums,  # like `total`, in int64
    largest,  # (N, C): the gradient that counts as `units` in the sums
    units,
    field,
    affine,
    channels,
    sample_stride,
    source,
    target,
    PADDING: tl.constexpr,
    VOXELS: tl.constexpr,
):
    sample, index, exists, place = _locate(field, affine, target, grad.dtype.element_ty, VOXELS)
    f, offsets, counted = _cells(place, exists, source, PADDING)
    for c in range(channels):
        channel = sample * channels + c
        start = _channel(0, sample, c, sample_stride, source)
        g = tl.load(grad + channel * target[0] * target[1] * target[2] + index, exists, 0)
        share = g / tl.load(largest + channel) * units
        for corner in tl.static_range(8):
            term = share
            for axis in tl.static_range(3):
                term *= f[axis] if (corner >> (2 - axis)) % 2 == 1 else 1 - f[axis]
            at, is_finite = start + offsets[corner], tl.abs(term) < math.inf
            whole = tl.where(is_finite, term, 0).to(tl.int64)
            tl.atomic_add(sums + at, whole, counted[corner] & (whole != 0), "relaxed")
            tl.atomic_add(total + at, term, counted[corner] & ~is_finite, "relaxed")


def _launch(
    kernel: triton.JITFunction,
    own: tuple,
    field: Tensor | None,
    affine: Tensor | None,
    padding: int,
    *flags: bool,
) -> None:
    """`own` starts with a tensor of the volume's shape, and one of the output's."""
    (samples, channels, *source), target = own[0].shape, tuple(own[1].shape[2:])
    grid = (samples * -(-math.prod(target) // _VOXELS),)
    shared = field, affine, channels, own[0].stride(0), tuple(source), target, padding, _VOXELS
    triton_launch.launch(kernel, grid, *own, *shared, *flags)


def sample(
    volume: Tensor,
    field: Tensor | None,
    affine: Tensor | None,
    out: Tensor,
    padding: int,
    fill: float,
    add_field: bool,
) -> None:
    _launch(sample_kernel, (volume, out, fill), field, affine, padding, add_field)


def sample_nearest(
    volume: Tensor,
    field: Tensor | None,
    affine: Tensor | None,
    out: Tensor,
    padding: int,
    fill: Tensor,
) -> None:
    is_double = real_dtype(field, affine) == torch.float64
    _launch(nearest_kernel, (volume, out, fill), field, affine, padding, is_double)


def position_gradient(
    grad: Tensor,
    volume: Tensor,
    field: Tensor | None,
    affine: Tensor | None,
    out: Tensor,
    padding: int,
    add_field: bool,
) -> None:
    _launch(position_gradient_kernel, (volume, grad, out), field, affine, padding, add_field)


def scatter(
    grad: Tensor, field: Tensor | None, affine: Tensor | None, total: Tensor, padding: int
) -> None:
    """Atomic additions come in any order, so they are made in fixed point, where that is exact.

    The unit is as fine as it can be if the largest gradient of every voxel went to one place: for
    a brain, 2⁻³⁹ of that gradient. Terms that are not finite go straight into `total`.
    """
    largest = grad.nan_to_num(0, 0, 0).abs_().amax((2, 3, 4), keepdim=True)
    largest.clamp_(min=torch.finfo(grad.dtype).tiny)
    units = 2.0 ** (62 - grad[0, 0].numel().bit_length())
    sums = torch.zeros_like(total, dtype=torch.int64)
    _launch(scatter_kernel, (total, grad, sums, largest, units), field, affine, padding)
    total.addcmul_(sums.to(total.dtype).div_(units), largest)
