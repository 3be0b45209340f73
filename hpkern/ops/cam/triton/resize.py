"""Triton kernels that resize, normalise and colour raw maps.

`sizes` is the source's depth, height and width, then the target's. See csrc/cam/math.h for cells,
candidates and the rounding of levels.
"""

import triton
import triton.language as tl

SEARCH_TILE = tl.constexpr(256)
INFINITY = tl.constexpr(float("inf"))
ROUNDING_BIAS = tl.constexpr(2.0**23)
ROUNDING_BIAS_BITS = tl.constexpr(0x4B000000)


@triton.jit
def first_in(cell, source, target):
    first = ((2 * cell - 1) * target + source - 1) // (2 * source)
    return tl.where(cell == 0, 0, tl.minimum(first, target))


@triton.jit
def weight_in(cell, output, source, target, real: tl.constexpr):
    unit = tl.full((), 1, real) / tl.cast(2 * target, real)
    return ((2 * output + 1) * source + target - 2 * target * cell).to(real) * unit


@triton.jit
def tap(output, source, target, real: tl.constexpr):
    cell = ((2 * output + 1) * source + target) // (2 * target)
    lower, upper = tl.maximum(cell - 1, 0), tl.minimum(cell, source - 1)
    return lower, upper, weight_in(cell, output, source, target, real)


@triton.jit
def candidate_tap(index, source, target, real: tl.constexpr):
    beside_sample = first_in(index // 2 + 1, source, target) - 1 + index % 2
    return tap(tl.where(2 * source < target, beside_sample, index), source, target, real)


@triton.jit
def lerp(lower, upper, weight):
    return tl.where(weight == 0, lower, lower + weight * (upper - lower))


@triton.jit
def load_rectified(pointer, RELU: tl.constexpr):
    value = tl.load(pointer)
    if RELU:
        value = tl.where(value < 0, 0, value)
    return value


@triton.jit
def along_z(column, z, sizes, RELU: tl.constexpr):
    value = load_rectified(column + z[0] * sizes[1] * sizes[2], RELU)
    if sizes[0] != 1:
        value = lerp(value, load_rectified(column + z[1] * sizes[1] * sizes[2], RELU), z[2])
    return value


@triton.jit
def sample(source, z, y, x, sizes, RELU: tl.constexpr):
    """Row `y` of the source, resized along z and x."""
    row = source + y * sizes[2]
    return lerp(along_z(row + x[0], z, sizes, RELU), along_z(row + x[1], z, sizes, RELU), x[2])


@triton.jit
def search(source, part, parts, sizes, RELU: tl.constexpr):
    """Extrema of one part of a map, before and after resizing. Spare lanes repeat a sample."""
    real: tl.constexpr = source.dtype.element_ty
    lanes = tl.arange(0, SEARCH_TILE)
    source_low = tl.full((SEARCH_TILE,), INFINITY, real)
    source_high, low, high = -source_low, source_low, -source_low
    count = sizes[0] * sizes[1] * sizes[2]
    for first in range(part * SEARCH_TILE, count, parts * SEARCH_TILE):
        value = tl.load(source + tl.minimum(first + lanes, count - 1))
        # NaN and minus infinity count as infinity, so that a ReLU cannot hide them.
        value = tl.where(value > -INFINITY, value, INFINITY)
        if RELU:
            value = tl.maximum(value, 0)
        source_low, source_high = tl.minimum(source_low, value), tl.maximum(source_high, value)

    rows, columns = tl.minimum(2 * sizes[1], sizes[4]), tl.minimum(2 * sizes[2], sizes[5])
    candidates = tl.minimum(2 * sizes[0], sizes[3]) * rows * columns
    for first in range(part * SEARCH_TILE, candidates, parts * SEARCH_TILE):
        index = tl.minimum(first + lanes, candidates - 1)
        z = candidate_tap(index // columns // rows, sizes[0], sizes[3], real)
        y = candidate_tap(index // columns % rows, sizes[1], sizes[4], real)
        x = candidate_tap(index % columns, sizes[2], sizes[5], real)
        top = sample(source, z, y[0], x, sizes, RELU)
        value = lerp(top, sample(source, z, y[1], x, sizes, RELU), y[2])
        low, high = tl.minimum(low, value), tl.maximum(high, value)
    return tl.min(source_low), tl.max(source_high), tl.min(low), tl.max(high)


@triton.jit
def extrema_kernel(
    raw,  # (N K, d, h, w)
    partials,  # (N K, chunks, 4)
    chunks,
    sizes,
    RELU: tl.constexpr,
):
    program = tl.program_id(0)
    source = raw + (program // chunks).to(tl.int64) * (sizes[0] * sizes[1] * sizes[2])
    extrema = search(source, program % chunks, chunks, sizes, RELU)
    for field in tl.static_range(4):
        tl.store(partials + 4 * program.to(tl.int64) + field, extrema[field])


@triton.jit
def merge_chunks(partials, chunks):
    extrema = partials + 4 * tl.minimum(tl.arange(0, 256), chunks - 1)
    source_low, source_high = tl.min(tl.load(extrema)), tl.max(tl.load(extrema + 1))
    return source_low, source_high, tl.min(tl.load(extrema + 2)), tl.max(tl.load(extrema + 3))


@triton.jit
def is_flat(low, high):
    tiny = tl.full((), 2.0**-1022 if low.dtype == tl.float64 else 2.0**-126, low.dtype)
    return (high - low <= 1e-5 * tl.maximum(high, -low)) | (high - low < tiny)


@triton.jit
def min_max(source_low, source_high, low, high):
    """Min-max as an offset and a scale: 0 for a blank map, NaN for one that is not finite."""
    blank = is_flat(source_low, source_high) | is_flat(low, high)
    spread = tl.where(blank, 1, high - low)
    # Rounded up, so that the maximum is clamped to exactly 1.
    if low.dtype == tl.float64:
        scale = tl.full((), 1 + 2.0**-52, tl.float64) / spread
    else:
        scale = tl.div_rn(tl.full((), 1 + 2.0**-23, tl.float32), spread)
    finite = source_high - source_low < INFINITY
    return tl.where(blank, 0, low), tl.where(finite, tl.where(blank, 0, scale), float("nan"))


@triton.jit
def blend(pixel, color, alpha):
    below = (pixel.to(tl.int32) | ROUNDING_BIAS_BITS).to(tl.float32, bitcast=True)
    above = (color.to(tl.int32) | ROUNDING_BIAS_BITS).to(tl.float32, bitcast=True)
    return (below + alpha * (above - below)).to(tl.int32, bitcast=True).to(tl.uint8)


@triton.jit
def render_kernel(
    raw,  # (N K, d, h, w)
    partials,  # (N K, chunks, 4), or None
    result,  # maps (N K, D, H, W), or overlays with an axis of 3 before or after the positions
    blank,  # (N K), or None
    images,  # (N, 3, D H, W); this and the next four are None for maps
    strides,  # of the images
    table,  # (256, 3)
    classes,
    alpha,
    chunks,
    sizes,
    runs,  # per cell
    programs,  # per map
    RELU: tl.constexpr,
    NORMALIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BANDS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    real: tl.constexpr = raw.dtype.element_ty
    STEP: tl.constexpr = 3 if INTERLEAVED else 1
    height, width = sizes[4], sizes[5]
    index, program = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
    source = raw + index * (sizes[0] * sizes[1] * sizes[2])
    positions = tl.cast(sizes[3] * height, tl.int64) * width

    if NORMALIZE:
        if partials is None:
            extrema = search(source, 0, 1, sizes, RELU)
        else:
            extrema = merge_chunks(partials + index * chunks * 4, chunks)
        low, scale = min_max(extrema[0], extrema[1], extrema[2], extrema[3])
    else:
        low, scale = 0.0, 1.0
    if blank is not None:
        tl.store(blank + index, scale == 0, program == 0)

    column_tiles = tl.cdiv(STEP * width, COLUMNS)
    lanes = tl.arange(0, BANDS * COLUMNS)  # in 2D, gathers and stores would get different layouts
    column = program % column_tiles * COLUMNS + lanes % COLUMNS
    band = program // column_tiles * BANDS + lanes // COLUMNS
    cell, layer = band // runs % (sizes[1] + 1), band // runs // (sizes[1] + 1)
    rows = tl.cdiv(tl.cdiv(height, sizes[1]), runs)
    begin = first_in(cell, sizes[1], height) + band % runs * rows
    end = tl.where(layer < sizes[3], first_in(cell + 1, sizes[1], height), 0)

    z = tap(tl.minimum(layer, sizes[3] - 1), sizes[0], sizes[3], real)
    x = tap(tl.minimum(column // STEP, width - 1), sizes[2], width, real)
    top = sample(source, z, tl.maximum(cell - 1, 0), x, sizes, RELU)
    bottom = sample(source, z, tl.minimum(cell, sizes[1] - 1), x, sizes, RELU)

    for row in range(rows):
        y = begin + row
        inside = (y < end) & (column < STEP * width)
        value = lerp(top, bottom, weight_in(cell, y, sizes[1], height, real))
        if NORMALIZE:
            value = tl.clamp((value - low) * scale, 0, 1, tl.PropagateNan.ALL)
        line = (layer * height + y).to(tl.int64)
        if images is None:
            tl.store(result + index * positions + line * width + column, value, inside)
        else:
            opacity = tl.where(scale == scale, alpha, 0).to(tl.float32)
            level = (255 * value.to(tl.float32) + ROUNDING_BIAS).to(tl.int32, bitcast=True) & 255
            pixels = images + index // classes * strides[0] + line * strides[2]
            target = result + 3 * index * positions + line * (STEP * width) + column
            if INTERLEAVED:
                if strides[3] == 3:
                    pixel = tl.load(pixels + column, inside)
                else:
                    pixel = tl.load(
                        pixels + (column // 3).to(tl.int64) * strides[3] + column % 3, inside
                    )
                color = tl.load(table + 3 * level + column % 3)
                tl.store(target, blend(pixel, color, opacity), inside)
            else:
                pixels += column.to(tl.int64) * strides[3]
                for channel in tl.static_range(3):
                    pixel = tl.load(pixels + channel * tl.cast(strides[1], tl.int64), inside)
                    color = tl.load(table + 3 * level + channel)
                    tl.store(target + channel * positions, blend(pixel, color, opacity), inside)
