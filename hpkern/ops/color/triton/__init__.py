"""The kernels of csrc/color/kernels.h in Triton; csrc/color/math.h explains the arithmetic.

A program takes consecutive pixels of one image as a (groups, P) block per channel. A thread holds
whole groups of P neighbours, so interleaved channels are separated within its registers. Each byte
is read once and written once. Arithmetic is float32.
"""

import triton
import triton.language as tl
from torch import Tensor

from hpkern._runtime import triton_launch

_THREADS = 128  # on an H100, at 64 to 1024 images of 224², 64 and 256 were within 5%

_ROUNDER = tl.constexpr(1.5 * 2**23)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # which cannot run assembly
_LN2 = tl.constexpr(0.6931471805599453)


def log_affine(
    images: Tensor,
    out: Tensor,
    in_range: Tensor | None,
    alpha: Tensor | None,
    beta: Tensor | None,
    matrix: Tensor | None,
    bound: Tensor | None,
    gamuts: Tensor | None,
    space: tuple[float, ...],
    scaling: tuple[float, ...],
) -> None:
    # With a gamut, 16 pixels a thread would take nearly all of its registers.
    per_thread = 4 if gamuts is not None else 16 // out.element_size()
    parameters = in_range, alpha, beta, matrix, bound, gamuts, space, scaling
    _launch_map(images, out, per_thread, *parameters)


def hsv(
    images: Tensor,
    out: Tensor,
    in_range: Tensor | None,
    hue: Tensor,
    saturation: Tensor,
    scaling: tuple[float, ...],
) -> None:
    parameters = in_range, hue, saturation, None, None, None, None, scaling
    _launch_map(images, out, 16 // out.element_size(), *parameters)


def _launch_map(images: Tensor, out: Tensor, per_thread: int, *parameters: object) -> None:
    count, _, height, width = images.shape
    # On an H100, more pixels a thread made interleaved float output 1.4 to 2.3 times slower.
    widest = 4 if out.element_size() == 2 and out.stride(1) == 1 else per_thread
    group, interleaved, cropped, views = _plan(widest, images, out)
    block = _THREADS * (4 if group == 1 else per_thread)
    tiles = -(-height * width // block)
    triton_launch.launch(
        _map_kernel, (count * tiles,), images, out, *views, *parameters, height * width, width,
        tiles, block // group, group, interleaved, cropped, num_warps=_THREADS // 32,
    )  # fmt: skip


def log_affine_backward(
    images: Tensor,
    grad_out: Tensor,
    grad_images: Tensor | None,
    partials: Tensor,
    alpha: Tensor,
    beta: Tensor,
    space: tuple[float, ...],
    scaling: tuple[float, ...],
    tile: int,
) -> None:
    count, _, height, width = images.shape
    target = images if grad_images is None else grad_images
    group, interleaved, cropped, views = _plan(4, images, grad_out, target)
    tiles = partials.shape[1]
    triton_launch.launch(
        _backward_kernel, (count * tiles,), images, grad_out, grad_images, *views, partials,
        alpha, beta, space, scaling, height * width, width, tiles, tile,
        _THREADS, group, interleaved, cropped, num_warps=_THREADS // 32,
    )  # fmt: skip


def _plan(widest: int, *tensors: Tensor) -> tuple[int, bool, bool, list[tuple[int, ...]]]:
    """The pixels per group, whether groups are interleaved, whether rows have gaps, the strides."""
    _, _, height, width = tensors[0].shape
    views = [each.stride() for each in tensors]
    interleaved = all(channel == 1 and pixel == 3 for _, channel, _, pixel in views)
    cropped = any(row != width * pixel for _, _, row, pixel in views)
    if not interleaved and any(pixel != 1 for *_, pixel in views):
        return 1, False, cropped, views
    # A power of two divides all of these distances exactly if it divides their bitwise OR.
    steps = width if cropped else height * width
    for image, channel, row, _ in views:
        steps |= image | (0 if interleaved else channel) | (row if cropped else 0)
    group = next(size for size in (widest, 4, 1) if steps % size == 0)
    return group, interleaved and group > 1, cropped, views


@triton.jit
def _map_kernel(
    images, out, source, target, in_range, first, second, matrix, bound, gamuts, space, scaling,
    pixels, width, tiles,
    GROUPS: tl.constexpr, P: tl.constexpr, INTERLEAVED: tl.constexpr, CROPPED: tl.constexpr,
):  # fmt: skip
    """`first` and `second` are alpha and beta or, without a `space`, hue and saturation."""
    image = (tl.program_id(0) // tiles).to(tl.int64)
    pixel = ((tl.program_id(0) % tiles).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)) * P
    x = _load(images, source, image, pixel, pixels, width, P, INTERLEAVED, CROPPED)
    if images.dtype.element_ty != tl.uint8:
        is_colour = [tl.abs(x[c] - 0.5) <= 1.0 for c in (0, 1, 2)]
        all_colours = tl.min((is_colour[0] & is_colour[1] & is_colour[2]).to(tl.int32))
        tl.store(in_range, 0, mask=all_colours == 0)
        x = _saturate(x[0]), _saturate(x[1]), _saturate(x[2])
    if space is None:
        y = _hsv(x, tl.load(first + image), tl.load(second + image))
    else:
        if matrix is None:
            rows, bias = _jitter_coefficients(first, second, space, image)
        else:
            rows, bias = _matrix_coefficients(matrix, space, image)
        _, _, y = _log_affine(x, rows, bias, space[18])
        y = _saturate(y[0]), _saturate(y[1]), _saturate(y[2])
    if bound is not None:
        own = bound + 3 * image
        limit = tl.minimum(_saturate(tl.load(own + 1) * (tl.load(own) - x[1])), tl.load(own + 2))
        y = [tl.minimum(tl.maximum(y[c], x[c] - limit), x[c] + limit) for c in (0, 1, 2)]
        weight = _gamut_weight(x, gamuts + 20 * image)
        y = [x[c] + weight * (y[c] - x[c]) for c in (0, 1, 2)]
    if out.dtype.element_ty != tl.uint8:
        y = [y[c] * scaling[c] + scaling[3 + c] for c in (0, 1, 2)]
    _store(out, target, image, pixel, pixels, y, P, INTERLEAVED)


@triton.jit
def _backward_kernel(
    images, grad_out, grad_images, source, upstream, target, partials, alpha, beta, space, scaling,
    pixels, width, tiles, TILE: tl.constexpr,
    GROUPS: tl.constexpr, P: tl.constexpr, INTERLEAVED: tl.constexpr, CROPPED: tl.constexpr,
):  # fmt: skip
    image = (tl.program_id(0) // tiles).to(tl.int64)
    begin = (tl.program_id(0) % tiles).to(tl.int64) * TILE
    rows, bias = _jitter_coefficients(alpha, beta, space, image)
    offset = space[18]
    zero = tl.zeros((GROUPS,), tl.float32)
    grad_alpha, grad_beta = (zero, zero, zero), (zero, zero, zero)
    end = tl.minimum(pixels, begin + TILE)
    while begin < end:  # Triton 3.6's interpreter cannot take a tensor as a range's bound
        pixel = begin + tl.arange(0, GROUPS) * P
        begin += GROUPS * P
        stored = _load(images, source, image, pixel, pixels, width, P, INTERLEAVED, CROPPED)
        grad = _load(grad_out, upstream, image, pixel, pixels, width, P, INTERLEAVED, CROPPED)
        x = _saturate(stored[0]), _saturate(stored[1]), _saturate(stored[2])
        log, factor, y = _log_affine(x, rows, bias, offset)
        direct = [
            tl.where(_saturate(y[c]) == y[c], grad[c] * scaling[c] * factor[c], 0.0)
            for c in (0, 1, 2)
        ]
        grad_exponent = [direct[c] * (x[c] + offset) for c in (0, 1, 2)]
        log_ratio = [(log[c] - space[19]) * _LN2 for c in (0, 1, 2)]
        grad_stain = [_dot(grad_exponent, space, 9 + 3 * i, 1) for i in (0, 1, 2)]
        grad_alpha = [
            grad_alpha[i] + tl.sum(grad_stain[i] * _dot(log_ratio, space, i, 3), 1)
            for i in (0, 1, 2)
        ]
        grad_beta = [grad_beta[i] - tl.sum(grad_stain[i], 1) for i in (0, 1, 2)]
        if grad_images is not None:
            grad = [
                direct[i] + _dot(grad_exponent, rows[i], 0, 1) * _reciprocal(x[i] + offset)
                for i in (0, 1, 2)
            ]
            grad = [tl.where(x[i] == stored[i], grad[i], 0.0) for i in (0, 1, 2)]
            _store(grad_images, target, image, pixel, pixels, grad, P, INTERLEAVED)
    partials += 6 * tl.program_id(0).to(tl.int64)
    for i in tl.static_range(3):
        tl.store(partials + i, tl.sum(grad_alpha[i]))
        tl.store(partials + 3 + i, tl.sum(grad_beta[i]))


@triton.jit
def _dot(x, numbers, START: tl.constexpr, STEP: tl.constexpr):
    return x[0] * numbers[START] + x[1] * numbers[START + STEP] + x[2] * numbers[START + 2 * STEP]


@triton.jit
def _saturate(x):
    return tl.clamp(x, 0.0, 1.0)


@triton.jit
def _gamut_weight(x, planes):
    depth = [_depth(x, planes + 4 * k) for k in (0, 1, 2, 3, 4)]
    either = tl.maximum(depth[0], depth[1])
    return _saturate(tl.minimum(tl.minimum(either, depth[2]), tl.minimum(depth[3], depth[4])))


@triton.jit
def _depth(x, plane):
    return tl.load(plane + 3) + _dot(x, [tl.load(plane + c) for c in (0, 1, 2)], 0, 1)


@triton.jit
def _jitter_coefficients(alpha, beta, space, image):
    """The rows of A, and the bias in log2. `space` is unmix, mix, offset and log2(white)."""
    gain = [tl.load(alpha + 3 * image + k) - 1.0 for k in (0, 1, 2)]
    shift = [tl.load(beta + 3 * image + k) * (1 / _LN2) for k in (0, 1, 2)]
    rows = ()
    for i in tl.static_range(3):
        weights = [space[3 * i + k] * gain[k] for k in (0, 1, 2)]
        rows += ([_dot(weights, space, 9 + c, 3) for c in (0, 1, 2)],)
    return rows, [_white_bias(rows, space, c) - _dot(shift, space, 9 + c, 3) for c in (0, 1, 2)]


@triton.jit
def _matrix_coefficients(matrix, space, image):
    rows = ()
    for i in tl.static_range(3):
        row = matrix + 9 * image + 3 * i
        rows += ([tl.load(row + c) - (1.0 if c == i else 0.0) for c in (0, 1, 2)],)
    return rows, [_white_bias(rows, space, c) for c in (0, 1, 2)]


@triton.jit
def _white_bias(rows, space, C: tl.constexpr):
    return -space[19] * (rows[0][C] + rows[1][C] + rows[2][C])


@triton.jit
def _log_affine(x, rows, bias, offset):
    """The logarithms, the factors on x + offset, and the colour before clipping."""
    log = [_log2(x[c] + offset) for c in (0, 1, 2)]
    factor = [
        tl.exp2(bias[c] + log[0] * rows[0][c] + log[1] * rows[1][c] + log[2] * rows[2][c])
        for c in (0, 1, 2)
    ]
    return log, factor, [x[c] + (x[c] + offset) * (factor[c] - 1.0) for c in (0, 1, 2)]


@triton.jit
def _approximate(x, INSTRUCTION: tl.constexpr):
    """One special-function instruction: tl.log2 is a polynomial, and a division rescales."""
    code: tl.constexpr = INSTRUCTION + ".approx.ftz.f32 $0, $1;"
    return tl.inline_asm_elementwise(code, "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def _log2(x):
    return tl.log2(x) if _INTERPRETED else _approximate(x, "lg2")


@triton.jit
def _reciprocal(x):
    return 1.0 / x if _INTERPRETED else _approximate(x, "rcp")


@triton.jit
def _hsv(x, hue_shift, change):
    r, g, b = x
    value = tl.maximum(tl.maximum(r, g), b)
    chroma = value - tl.minimum(tl.minimum(r, g), b)
    difference = tl.where(value == r, g - b, tl.where(value == g, b - r, r - g))
    sector = tl.where(value == r, 0.0, tl.where(value == g, 1 / 3, 2 / 3))
    hue = difference * _reciprocal(6.0 * chroma + 1e-30) + (
        sector + (hue_shift - tl.floor(hue_shift))
    )
    angle = 6.0 * (hue - (hue + _ROUNDER - _ROUNDER))
    saturation = chroma * _reciprocal(value + 1e-30)
    chroma = value * _saturate(saturation * (1.0 + change - tl.maximum(change, 0.0) * saturation))
    return (
        value - chroma * _saturate(tl.abs(angle) - 1.0),
        value - chroma * _saturate(2.0 - tl.abs(angle + 1.0)),
        value - chroma * _saturate(2.0 - tl.abs(angle - 1.0)),
    )


@triton.jit
def _addresses(
    tensor, strides, image, pixel, width,
    P: tl.constexpr, INTERLEAVED: tl.constexpr, CROPPED: tl.constexpr,
):  # fmt: skip
    """Three (groups, P) blocks: the channels or, if interleaved, each group's thirds."""
    if CROPPED:
        start = pixel // width * strides[2] + pixel % width * strides[3]
    else:
        start = pixel * strides[3]
    start = (image * strides[0] + start) // P * P  # This only tells Triton the alignment.
    step = P if INTERLEAVED else tl.cast(strides[1], tl.int64) // P * P
    return [tensor + (start[:, None] + k * step + tl.arange(0, P)[None, :]) for k in (0, 1, 2)]


@triton.jit
def _load(
    tensor, strides, image, pixel, pixels, width,
    P: tl.constexpr, INTERLEAVED: tl.constexpr, CROPPED: tl.constexpr,
):  # fmt: skip
    addresses = _addresses(tensor, strides, image, pixel, width, P, INTERLEAVED, CROPPED)
    x = [tl.load(each, (pixel < pixels)[:, None], other=0) for each in addresses]
    if tensor.dtype.element_ty == tl.uint8:
        lifted = [(each.to(tl.uint32) | 0x4B000000).to(tl.float32, bitcast=True) for each in x]
        x = [(each - 2.0**23) * (1 / 255) for each in lifted]
    else:
        x = [each.to(tl.float32) for each in x]
    if INTERLEAVED:
        values = _columns(x[0]) + _columns(x[1]) + _columns(x[2])
        x = [_block(values, c, 3, P) for c in (0, 1, 2)]
    return x


@triton.jit
def _store(tensor, strides, image, pixel, pixels, x, P: tl.constexpr, INTERLEAVED: tl.constexpr):
    if INTERLEAVED:
        r, g, b = _columns(x[0]), _columns(x[1]), _columns(x[2])
        values = ()
        for i in tl.static_range(P):
            values += (r[i], g[i], b[i])
        x = [_block(values, k * P, 1, P) for k in (0, 1, 2)]
    if tensor.dtype.element_ty == tl.uint8:
        x = [(each * 255.0 + _ROUNDER).to(tl.uint32, bitcast=True) for each in x]
    addresses = _addresses(tensor, strides, image, pixel, 1, P, INTERLEAVED, False)
    for k in tl.static_range(3):
        tl.store(addresses[k], x[k].to(tensor.dtype.element_ty), (pixel < pixels)[:, None])


@triton.jit
def _columns(block):
    """A tuple of a block's columns."""
    GROUPS: tl.constexpr = block.shape[0]
    P: tl.constexpr = block.shape[1]
    if P == 2:
        return tl.split(block)
    else:
        left, right = tl.split(block.reshape(GROUPS, 2, P // 2).permute(0, 2, 1))
        return _columns(left) + _columns(right)


@triton.jit
def _block(columns, START: tl.constexpr, STEP: tl.constexpr, P: tl.constexpr):
    """The block of P columns from START on, STEP apart."""
    if P == 2:
        return tl.join(columns[START], columns[START + STEP])
    else:
        even = _block(columns, START, 2 * STEP, P // 2)
        odd = _block(columns, START + STEP, 2 * STEP, P // 2)
        return tl.join(even, odd).reshape(even.shape[0], P)
