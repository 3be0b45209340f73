"""The torch operators: validation, allocation, and the derivatives of the two jitters.

Images are (N, 3, H, W), and each parameter has a first axis of N.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime.caching import cached
from hpkern._runtime.memory import new_empty, with_huge_pages
from hpkern._runtime.operators import operator
from hpkern._runtime.validation import check_tensor
from hpkern.ops.color import checks, reference
from hpkern.ops.color.checks import GAMUT_SHAPE, HED_STAINS, TABLE_SHAPE, UNSCALED
from hpkern.ops.color.primitives import CPU_KERNELS, KERNELS

_GRADIENT_TILE = 4096  # Pixels per partial sum. It is fixed, so no sum depends on the threads.

# For a call of `log_affine` without them: a bound that never binds, and the gamut of all colours.
_NO_BOUND, _ALL_COLOURS = (2.0, 1.0, 1.0), ((0.0, 0.0, 0.0, 1.0),) * 5


@operator("hed_jitter")
def hed_jitter(
    images: Tensor,
    alpha: Tensor,
    beta: Tensor,
    stains: Sequence[float],
    density: str,
    scaling: Sequence[float],
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    kernels = KERNELS.primitives(KERNELS.resolve(backend, images))
    out = with_huge_pages(_empty_like(images, dtype, scaling))
    alpha, beta = _parameter(alpha, "alpha", images, (3,)), _parameter(beta, "beta", images, (3,))
    space, in_range = _encode_space(tuple(stains), density), _range_flag(images)
    if out.numel():
        kernels.log_affine(images, out, in_range, alpha, beta, None, None, None, space, (*scaling,))
    return _if_in_range(out, in_range, images)


@operator("hed_jitter_backward")
def hed_jitter_backward(
    grad_out: Tensor,
    images: Tensor,
    alpha: Tensor,
    beta: Tensor,
    stains: Sequence[float],
    density: str,
    scaling: Sequence[float],
    for_images: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Return the images' gradient (empty unless `for_images`) and partial sums of the others."""
    kernels = KERNELS.primitives(KERNELS.resolve(backend, images, grad_out))
    grad_images, partials = _empty_gradients(images, for_images)
    check_tensor(grad_out, "grad_out", images.shape, images.dtype)
    alpha, beta = _parameter(alpha, "alpha", images, (3,)), _parameter(beta, "beta", images, (3,))
    if images.numel():
        target = with_huge_pages(grad_images) if for_images else None
        constants = _encode_space(tuple(stains), density), (*scaling,), _GRADIENT_TILE
        kernels.log_affine_backward(images, grad_out, target, partials, alpha, beta, *constants)
    return grad_images, partials


def _empty_gradients(images: Tensor, for_images: bool) -> tuple[Tensor, Tensor]:
    checks.check_images(images, ndims=(4,))
    if not images.is_floating_point():
        raise TypeError(f"only float images have a gradient, got {images.dtype}")
    count, _, height, width = images.shape
    tiles = (height * width + _GRADIENT_TILE - 1) // _GRADIENT_TILE
    grad_images = _empty_like(images, images.dtype) if for_images else new_empty(images, 0)
    return grad_images, new_empty(images, count, tiles, 6, dtype=torch.float32)


def _save_for_hed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    images, alpha, beta, stains, density, scaling, _, ctx.backend = inputs
    ctx.constants = stains, density, scaling
    ctx.save_for_backward(images, alpha, beta)


def _differentiate_hed(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    images, alpha, beta = ctx.saved_tensors
    if images.dtype == torch.uint8:
        images, grad_out = images / 255, grad_out.float()
    for_images, for_alpha, for_beta = ctx.needs_input_grad[:3]
    stains, density, scaling = ctx.constants
    grad_images, partials = hed_jitter_backward(
        grad_out, images, alpha, beta, stains, density, scaling, for_images, ctx.backend
    )
    sums = partials.sum(1) if for_alpha or for_beta else partials
    return (
        grad_images if for_images else None,
        sums[:, :3].to(alpha) if for_alpha else None,
        sums[:, 3:].to(beta) if for_beta else None,
        *[None] * 5,
    )


@operator("hsv_jitter")
def hsv_jitter(
    images: Tensor,
    hue: Tensor,
    saturation: Tensor,
    scaling: Sequence[float],
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    kernels = KERNELS.primitives(KERNELS.resolve(backend, images))
    out = with_huge_pages(_empty_like(images, dtype, scaling))
    hue, in_range = _parameter(hue, "hue", images, ()), _range_flag(images)
    saturation = _parameter(saturation, "saturation", images, ())
    if out.numel():
        kernels.hsv(images, out, in_range, hue, saturation, (*scaling,))
    return _if_in_range(out, in_range, images)


def _save_for_hsv(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    images, hue, saturation, ctx.scaling, _, _ = inputs
    ctx.save_for_backward(images, hue, saturation)


def _differentiate_hsv(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    """There is no kernel for this, so it differentiates the reference's formula."""
    inputs = images, hue, saturation = ctx.saved_tensors
    x = images / 255 if images.dtype == torch.uint8 else images.float()
    hue, saturation = (each.to(x).view(-1, 1, 1, 1) for each in (hue, saturation))
    channels = zip(grad_out.float().unbind(1), ctx.scaling[:3], strict=True)
    grad_colours = torch.stack([channel * scale for channel, scale in channels], 1)
    grads = torch.func.vjp(reference.shift_hsv, x, hue, saturation)[1](grad_colours)
    wanted = [
        grad.reshape(input.shape).to(input) if needed else None
        for grad, input, needed in zip(grads, inputs, ctx.needs_input_grad, strict=False)
    ]
    return *wanted, None, None, None


@operator("log_affine")
def log_affine(
    images: Tensor,
    matrix: Tensor,
    offset: float,
    white: float,
    backend: str,
    bound: Tensor | None = None,
    gamut: Tensor | None = None,
) -> Tensor:
    kernels = KERNELS.primitives(KERNELS.resolve(backend, images))
    out = with_huge_pages(_empty_like(images, images.dtype))
    if bound is None:
        bound = checks.per_image(_NO_BOUND, images, (3,))
    if gamut is None:
        gamut = checks.per_image(_ALL_COLOURS, images, GAMUT_SHAPE)
    bound, gamut = _parameter(bound, "bound", images, (3,)), _gamuts(gamut, images)
    matrix = _parameter(matrix, "matrix", images, (3, 3))
    space, in_range = checks.stain_space(HED_STAINS, offset, white).encode(), _range_flag(images)
    if out.numel():
        kernels.log_affine(images, out, in_range, None, None, matrix, bound, gamut, space, UNSCALED)
    return _if_in_range(out, in_range, images)


@operator("separate_stains")
def separate_stains(images: Tensor, stains: Sequence[float], density: str, backend: str) -> Tensor:
    kernels = CPU_KERNELS.primitives(CPU_KERNELS.resolve(backend, images))
    out = with_huge_pages(_empty_planes(images, 3))
    space, in_range = _encode_space(tuple(stains), density), _range_flag(images)
    if out.numel():
        kernels.separate_stains(images, out, in_range, space)
    return _if_in_range(out, in_range, images)


@operator("combine_stains")
def combine_stains(
    amounts: Tensor, stains: Sequence[float], density: str, dtype: torch.dtype, backend: str
) -> Tensor:
    kernels = CPU_KERNELS.primitives(CPU_KERNELS.resolve(backend, amounts))
    out, space = (
        with_huge_pages(_empty_planes(amounts, 3, dtype)),
        _encode_space(tuple(stains), density),
    )
    checks.check_amounts(amounts)
    if out.numel():
        kernels.combine_stains(amounts, out, space)
    return out


@operator("rgb_to_lab")
def rgb_to_lab(images: Tensor, backend: str) -> Tensor:
    kernels = CPU_KERNELS.primitives(CPU_KERNELS.resolve(backend, images))
    out = _empty_planes(images, 3)
    if out.numel():
        kernels.rgb_to_lab(images, out)
    return out


@operator("lab_affine")
def lab_affine(images: Tensor, gain: Tensor, shift: Tensor, gamut: Tensor, backend: str) -> Tensor:
    kernels = CPU_KERNELS.primitives(CPU_KERNELS.resolve(backend, images))
    out, gamut = with_huge_pages(_empty_like(images, images.dtype)), _gamuts(gamut, images)
    gain, shift = _parameter(gain, "gain", images, (3,)), _parameter(shift, "shift", images, (3,))
    if out.numel():
        kernels.lab_affine(images, out, gain, shift, gamut)
    return out


@operator("gamut_weights")
def gamut_weights(images: Tensor, gamut: Tensor, backend: str) -> Tensor:
    kernels = CPU_KERNELS.primitives(CPU_KERNELS.resolve(backend, images))
    out, gamut = _empty_planes(images, 1), _gamuts(gamut, images)
    if out.numel():
        kernels.gamut_weights(images, out, gamut)
    return out


@operator("gamut_counts")
def gamut_counts(images: Tensor, gamuts: Tensor, backend: str) -> Tensor:
    kernels = CPU_KERNELS.primitives(CPU_KERNELS.resolve(backend, images, gamuts))
    out = _zero_counts(images, gamuts)
    if images.numel():
        kernels.gamut_counts(images, out, gamuts.contiguous())
    return out


def _zero_counts(images: Tensor, gamuts: Tensor) -> Tensor:
    checks.check_images(images, ndims=(4,))
    check_tensor(gamuts, "gamuts", (*gamuts.shape[:1], *GAMUT_SHAPE), torch.float32)
    return new_empty(images, images.shape[0], gamuts.shape[0], dtype=torch.int64).zero_()


@operator("gamut_blend")
def gamut_blend(images: Tensor, colours: Tensor, gamut: Tensor, backend: str) -> Tensor:
    kernels = CPU_KERNELS.primitives(CPU_KERNELS.resolve(backend, images, colours))
    out, gamut = with_huge_pages(_empty_like(images, images.dtype)), _gamuts(gamut, images)
    check_tensor(colours, "colours", images.shape, torch.float32)
    if out.numel():
        kernels.gamut_blend(images, out, colours, gamut)
    return out


@operator("look_up")
def look_up(images: Tensor, table: Tensor, backend: str) -> Tensor:
    kernels = CPU_KERNELS.primitives(CPU_KERNELS.resolve(backend, images, table))
    out = with_huge_pages(_empty_like(images, images.dtype))
    check_tensor(images, "images", images.shape, torch.uint8)
    check_tensor(table, "table", TABLE_SHAPE, torch.int32)
    if out.numel():
        kernels.look_up(images, out, table.contiguous())
    return out


@operator("replace_colours")
def replace_colours(images: Tensor, colours: Tensor, backend: str) -> Tensor:
    kernels = CPU_KERNELS.primitives(CPU_KERNELS.resolve(backend, images, colours))
    checks.check_images(colours, ndims=(4,))
    count, _, height, width = colours.shape
    check_tensor(colours, "colours", colours.shape, torch.uint8)
    check_tensor(images, "images", (count, 4, height, width), torch.uint8)
    out = with_huge_pages(torch.empty_like(images))
    if out.numel():
        kernels.replace_colours(images, out, colours)
    return out


def _empty_like(images: Tensor, dtype: torch.dtype, scaling: Sequence[float] = UNSCALED) -> Tensor:
    """Validate the images, and allocate a result that is interleaved if they are."""
    checks.check_images(images, ndims=(4,))
    checks.check_output_dtype(images.dtype, dtype, scaling)
    _, channel_stride, _, column_stride = images.stride()
    layout = torch.channels_last if 0 < channel_stride < column_stride else torch.contiguous_format
    return torch.empty_like(images, dtype=dtype, memory_format=layout)


def _empty_planes(images: Tensor, channels: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Validate the images, and allocate a result that is contiguous, as the reference's is."""
    checks.check_images(images, ndims=(4,))
    checks.check_output_dtype(torch.uint8, dtype, UNSCALED)
    count, _, height, width = images.shape
    return new_empty(images, count, channels, height, width, dtype=dtype)


def _parameter(values: Tensor, name: str, images: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Validate a parameter, and return it as contiguous float32 on the images' device."""
    checks.check_per_image(values, name, images.shape[0], shape)
    if images.is_cpu and not values.is_cpu:
        values = values.cpu()
    values = values.float().contiguous()
    checks.check_finite(values, name)
    return values if images.is_cpu else values.to(images.device)


def _gamuts(gamut: Tensor, images: Tensor) -> Tensor:
    return _parameter(gamut, "gamut", images, GAMUT_SHAPE)


@cached
def _encode_space(stains: tuple[float, ...], density: str) -> tuple[float, ...]:
    return checks.stain_space(stains, *checks.offset_and_white(density)).encode()


def _range_flag(images: Tensor) -> Tensor | None:
    return None if images.dtype == torch.uint8 else images.new_ones(1, dtype=torch.int32)


def _if_in_range(out: Tensor, in_range: Tensor | None, images: Tensor) -> Tensor:
    if in_range is not None:
        checks.check_range_flag(in_range, images)
    return out


hed_jitter.register_autograd(_differentiate_hed, _save_for_hed)
hsv_jitter.register_autograd(_differentiate_hsv, _save_for_hsv)


@hed_jitter.register_fake
def _(
    images: Tensor, alpha: Tensor, beta: Tensor, stains: Sequence[float], density: str,
    scaling: Sequence[float], dtype: torch.dtype, backend: str,
) -> Tensor:  # fmt: skip
    return _empty_like(images, dtype, scaling)


@hed_jitter_backward.register_fake
def _(grad_out: Tensor, images: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, for_images, _backend = others
    return _empty_gradients(images, for_images)


@hsv_jitter.register_fake
def _(
    images: Tensor, hue: Tensor, saturation: Tensor, scaling: Sequence[float], dtype: torch.dtype,
    backend: str,
) -> Tensor:  # fmt: skip
    return _empty_like(images, dtype, scaling)


log_affine.register_fake(lambda images, *_: _empty_like(images, images.dtype))
separate_stains.register_fake(lambda images, *_: _empty_planes(images, 3))
combine_stains.register_fake(lambda amounts, _s, _d, dtype, _: _empty_planes(amounts, 3, dtype))
rgb_to_lab.register_fake(lambda images, _: _empty_planes(images, 3))
lab_affine.register_fake(lambda images, *_: _empty_like(images, images.dtype))
gamut_weights.register_fake(lambda images, *_: _empty_planes(images, 1))
gamut_counts.register_fake(lambda images, gamuts, _: _zero_counts(images, gamuts))
gamut_blend.register_fake(lambda images, *_: _empty_like(images, images.dtype))
look_up.register_fake(lambda images, *_: _empty_like(images, images.dtype))
replace_colours.register_fake(lambda images, *_: torch.empty_like(images))
