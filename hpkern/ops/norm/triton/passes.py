"""The norm's Triton kernels, with the formulas of csrc/norm/formula.h and cpu_backward.cpp.

A program takes CHANNELS channels of one sample, over a chunk of `tiles` tiles of VOXELS voxels. It
sums in the type of the arithmetic, and writes its partial sums in float64 as (N, C, chunks, sums),
so a group's are adjacent. Each direction reads its inputs twice and writes its output once.

`sizes` is (C, voxels, channels in a group), and strides are those of (N, C, voxels).
"""

import triton
import triton.language as tl


@triton.jit
def _locate(sizes, chunks, CHANNELS: tl.constexpr):
    """The program's sample, its channels as a column, and its chunk."""
    program, rows = tl.program_id(0).to(tl.int64), tl.cdiv(sizes[0], CHANNELS)
    row = program // chunks
    return row // rows, row % rows * CHANNELS + tl.arange(0, CHANNELS)[:, None], program % chunks


@triton.jit
def _tile(sizes, channel, tile, VOXELS: tl.constexpr):
    """A tile's voxels as a row, and which of its elements exist."""
    voxel = tile * VOXELS + tl.arange(0, VOXELS)[None, :]
    return voxel, (channel < sizes[0]) & (voxel < sizes[1])


@triton.jit
def _address(pointer, strides, sample, channel, voxel):
    return pointer + sample * strides[0] + channel * strides[1] + voxel * strides[2]


@triton.jit
def _load(pointer, strides, sample, channel, voxel, mask):
    values = tl.load(_address(pointer, strides, sample, channel, voxel), mask, 0.0)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def _total(values):
    return tl.sum(values, 1, keep_dims=True).to(tl.float64)


@triton.jit
def _store_sums(pointer, sums, sizes, chunks, sample, channel, chunk):
    first = pointer + ((sample * sizes[0] + channel) * chunks + chunk) * len(sums)
    for index in tl.static_range(len(sums)):
        tl.store(first + index, sums[index], channel < sizes[0])


@triton.jit
def moments_kernel(
    x_ptr, x_strides, moments_ptr, sizes, chunks, tiles, CHANNELS: tl.constexpr,
    VOXELS: tl.constexpr,
):  # fmt: skip
    """Sum each value less its group's first, and the squares of those differences."""
    sample, channel, chunk = _locate(sizes, chunks, CHANNELS)
    # Float32 sums would cancel about an outlier, so they are taken about the first tile's mean.
    voxel, mask = _tile(sizes, channel, chunk * tiles, VOXELS)
    x = _load(x_ptr, x_strides, sample, channel, voxel, mask)
    remaining = sizes[1] - chunk * tiles * VOXELS
    centre = tl.sum(x, 1, keep_dims=True) / tl.minimum(remaining, VOXELS)
    sums = tl.where(mask, x - centre, 0.0)
    squares = sums * sums
    for tile in range(1, tiles):
        voxel, mask = _tile(sizes, channel, chunk * tiles + tile, VOXELS)
        x = _load(x_ptr, x_strides, sample, channel, voxel, mask)
        difference = tl.where(mask, x - centre, 0.0)
        sums += difference
        squares += difference * difference

    first = _load(x_ptr, x_strides, sample, channel - channel % sizes[2], 0, channel < sizes[0])
    offset = centre.to(tl.float64) - first.to(tl.float64)
    count, total = tl.minimum(remaining, tiles * VOXELS), _total(sums)
    moments = total + count * offset, _total(squares) + offset * (2 * total + count * offset)
    _store_sums(moments_ptr, moments, sizes, chunks, sample, channel, chunk)


@triton.jit
def statistics_kernel(
    x_ptr, x_strides, moments_ptr, mean_ptr, rstd_ptr, eps: tl.float64, sizes, chunks
):
    """From the moments to the statistics, with a program for each group."""
    group, entries = tl.program_id(0).to(tl.int64), sizes[2] * chunks
    sums, squares = tl.zeros([256], tl.float64), tl.zeros([256], tl.float64)
    for start in range(0, entries, 256):
        entry = start + tl.arange(0, 256)
        pair = moments_ptr + (group * entries + entry) * 2
        sums += tl.load(pair, entry < entries, 0.0)
        squares += tl.load(pair + 1, entry < entries, 0.0)
    count = tl.cast(sizes[1], tl.float64) * sizes[2]
    offset = tl.sum(sums) / count
    variance = tl.sum(squares) / count - offset * offset
    variance = tl.where(variance < 0, 0.0, variance)
    row = group * sizes[2]
    first = _load(x_ptr, x_strides, row // sizes[0], row % sizes[0], 0, True)
    tl.store(mean_ptr + group, first.to(tl.float64) + offset)
    tl.store(rstd_ptr + group, 1 / tl.sqrt(variance + eps))


@triton.jit
def _parameter(pointer, index, mask, absent):
    if pointer is None:
        values = tl.full(index.shape, absent, tl.float64)
    else:
        values = tl.load(pointer + index, mask, 0.0).to(tl.float64)
    return values


@triton.jit
def _constants(x_ptr, parameters, slope, slopes_stride, sizes, sample, channel):
    """The formula's (mean, scale, shift, slope); and rstd, weight and the mean's rounding error."""
    REAL: tl.constexpr = tl.float64 if x_ptr.dtype.element_ty == tl.float64 else tl.float32
    group, mask = (sample * sizes[0] + channel) // sizes[2], channel < sizes[0]
    mean = tl.load(parameters[0] + group, mask, 0.0)
    rstd = tl.load(parameters[1] + group, mask, 0.0)
    weight = _parameter(parameters[2], channel, mask, 1.0)
    lost, scale = mean - mean.to(REAL).to(tl.float64), rstd * weight
    shift = tl.fma(-lost, scale, _parameter(parameters[3], channel, mask, 0.0))
    slopes = _parameter(parameters[4], channel * slopes_stride, mask, slope)
    return (mean.to(REAL), scale.to(REAL), shift.to(REAL), slopes.to(REAL)), rstd, weight, lost


@triton.jit
def _normalize(x, formula):
    return tl.fma(x - formula[0], formula[1], formula[2])


@triton.jit
def _times_slope(values, z, formula, RELU: tl.constexpr):
    if RELU:
        values = tl.where(z <= 0, 0.0, values)
    else:
        values = tl.where(z > 0, values, values * formula[3])
    return values


@triton.jit
def apply_kernel(
    x_ptr, x_strides, y_ptr, y_strides, parameters, slope: tl.float64, slopes_stride,
    RELU: tl.constexpr, sizes, chunks, tiles, CHANNELS: tl.constexpr, VOXELS: tl.constexpr,
):  # fmt: skip
    sample, channel, chunk = _locate(sizes, chunks, CHANNELS)
    formula = _constants(x_ptr, parameters, slope, slopes_stride, sizes, sample, channel)[0]
    for tile in range(tiles):
        voxel, mask = _tile(sizes, channel, chunk * tiles + tile, VOXELS)
        z = _normalize(_load(x_ptr, x_strides, sample, channel, voxel, mask), formula)
        y = _times_slope(z, z, formula, RELU)
        tl.store(_address(y_ptr, y_strides, sample, channel, voxel), y, mask)


@triton.jit
def gradient_sums_kernel(
    x_ptr, x_strides, grad_ptr, grad_strides, sums_ptr, parameters, slope: tl.float64,
    slopes_stride, RELU: tl.constexpr, sizes, chunks, tiles, CHANNELS: tl.constexpr,
    VOXELS: tl.constexpr,
):  # fmt: skip
    """Sum the gradients of weight, bias and slopes, and the first two times the weight."""
    sample, channel, chunk = _locate(sizes, chunks, CHANNELS)
    formula, rstd, weight, lost = _constants(
        x_ptr, parameters, slope, slopes_stride, sizes, sample, channel
    )
    plain = tl.zeros([CHANNELS, VOXELS], formula[0].dtype)
    centred, negative = plain, plain
    for tile in range(tiles):
        voxel, mask = _tile(sizes, channel, chunk * tiles + tile, VOXELS)
        x = _load(x_ptr, x_strides, sample, channel, voxel, mask)
        grad = _load(grad_ptr, grad_strides, sample, channel, voxel, mask)
        z = _normalize(x, formula)
        g = _times_slope(grad, z, formula, RELU)
        plain += g
        centred += g * (x - formula[0])
        if parameters[4] is not None:
            negative += tl.where(mask & ~(z > 0), grad * z, 0.0)
    grad_bias = _total(plain)
    grad_weight = (_total(centred) - lost * grad_bias) * rstd
    sums = grad_weight, grad_bias, _total(negative), weight * grad_weight, weight * grad_bias
    _store_sums(sums_ptr, sums, sizes, chunks, sample, channel, chunk)


@triton.jit
def input_gradient_kernel(
    x_ptr, x_strides, grad_ptr, grad_strides, group_sums_ptr, out_ptr, out_strides, parameters,
    slope: tl.float64, slopes_stride, RELU: tl.constexpr, sizes, chunks, tiles,
    CHANNELS: tl.constexpr, VOXELS: tl.constexpr,
):  # fmt: skip
    """`group_sums` is (N, G, 2): the last two of `gradient_sums_kernel`'s, added over a group."""
    sample, channel, chunk = _locate(sizes, chunks, CHANNELS)
    formula, rstd, _, lost = _constants(
        x_ptr, parameters, slope, slopes_stride, sizes, sample, channel
    )
    pair = group_sums_ptr + (sample * sizes[0] + channel) // sizes[2] * 2
    per_element = -1 / (tl.cast(sizes[1], tl.float64) * sizes[2])
    factor = tl.load(pair, channel < sizes[0], 0.0) * per_element * rstd * rstd
    offset = tl.load(pair + 1, channel < sizes[0], 0.0) * per_element * rstd - lost * factor
    factor, offset = factor.to(formula[0].dtype), offset.to(formula[0].dtype)
    for tile in range(tiles):
        voxel, mask = _tile(sizes, channel, chunk * tiles + tile, VOXELS)
        x = _load(x_ptr, x_strides, sample, channel, voxel, mask)
        grad = _load(grad_ptr, grad_strides, sample, channel, voxel, mask)
        g = _times_slope(grad, _normalize(x, formula), formula, RELU)
        grad_x = g * formula[1] + ((x - formula[0]) * factor + offset)
        tl.store(_address(out_ptr, out_strides, sample, channel, voxel), grad_x, mask)
