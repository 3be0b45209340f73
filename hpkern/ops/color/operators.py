"""The torch operators: allocation, autograd and calling a back end's kernels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime.eager import define_operator
from hpkern._runtime.memory import new_empty, with_huge_pages
from hpkern._runtime.validation import check_tensor, common_device
from hpkern.ops.color import arguments, reference
from hpkern.ops.color.primitives import KERNELS

_GRADIENT_TILE = 4096  # pixels per partial sum; fixed, so that sums do not depend on the threads


@functools.lru_cache
def stain_space(stains: tuple[float, ...], offset: float, white: float) -> tuple[float, ...]:
    """The fields of StainSpace in csrc/color/kernels.h."""
    return (*arguments.inverse(stains), *stains, offset, math.log2(white))


def _empty(images: Tensor, dtype: torch.dtype) -> Tensor:
    interleaved = 0 < images.stride(1) < images.stride(3)
    layout = torch.channels_last if interleaved else torch.contiguous_format
    return torch.empty_like(images, dtype=dtype, memory_format=layout)


def _kernels(backend: str, images: Tensor) -> Any:
    return KERNELS.primitives(KERNELS.resolve(backend, images))


def _parameter(values: Tensor, name: str, images: Tensor) -> Tensor:
    values = (values.cpu() if images.is_cpu else values).float().contiguous()
    arguments.require_finite(values, name)
    return values if values.device == images.device else values.to(images.device)


def mapped(kernel: Callable[..., bool], images: Tensor, dtype: torch.dtype, *others: Any) -> Tensor:
    out = with_huge_pages(_empty(images, dtype))
    if out.numel() and not kernel(images, out, *others):
        arguments.require_colours(images)
    return out


def _check(images: Tensor, dtype: torch.dtype, shape: tuple[int, ...], **named: Tensor) -> None:
    """For a direct call of an operator. Each parameter is `shape` for each image."""
    arguments.check_images(images)
    arguments.output_format(images.dtype, None, None, dtype)
    check_tensor(images, "images", (len(images), 3, *images.shape[-2:]), images.dtype)
    for name, values in named.items():
        check_tensor(values, name, (len(images), *shape), values.dtype)


def _check_backward(grad_out: Tensor, images: Tensor, alpha: Tensor, beta: Tensor, *_: Any) -> None:
    _check(images, images.dtype, (3,), alpha=alpha, beta=beta)
    common_device(images, grad_out)
    check_tensor(grad_out, "grad_out", images.shape, images.dtype)
    if not images.is_floating_point():
        raise TypeError(f"only float images have a gradient, got {images.dtype}")


def _hed_jitter(
    images: Tensor,
    alpha: Tensor,
    beta: Tensor,
    stains: Sequence[float],
    density: str,
    scaling: Sequence[float],
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    kernels = _kernels(backend, images)
    alpha, beta = _parameter(alpha, "alpha", images), _parameter(beta, "beta", images)
    space = stain_space(tuple(stains), *arguments.offset_and_white(density))
    return mapped(kernels.log_affine, images, dtype, alpha, beta, None, None, space, (*scaling,))


def _hed_jitter_backward(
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
    grad_images, partials = _empty_gradients(images, for_images)
    if images.numel():
        _kernels(backend, images).log_affine_backward(
            images,
            grad_out,
            with_huge_pages(grad_images) if for_images else None,
            partials,
            _parameter(alpha, "alpha", images),
            _parameter(beta, "beta", images),
            stain_space(tuple(stains), *arguments.offset_and_white(density)),
            tuple(scaling),
            _GRADIENT_TILE,
        )
    return grad_images, partials


def _empty_gradients(images: Tensor, for_images: bool) -> tuple[Tensor, Tensor]:
    count, _, height, width = images.shape
    tiles = (height * width + _GRADIENT_TILE - 1) // _GRADIENT_TILE
    grad_images = _empty(images, images.dtype) if for_images else new_empty(images, 0)
    return grad_images, new_empty(images, count, tiles, 6, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    *ctx.constants, _, ctx.backend = inputs[3:]


def _hed_gradients(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    images, alpha, beta = ctx.saved_tensors
    if images.dtype == torch.uint8:
        images, grad_out = images / 255, grad_out.float()
    for_images, for_alpha, for_beta = ctx.needs_input_grad[:3]
    grad_images, partials = hed_jitter_backward(
        grad_out, images, alpha, beta, *ctx.constants, for_images, ctx.backend
    )
    sums = partials.sum(1) if for_alpha or for_beta else partials
    return (
        grad_images if for_images else None,
        sums[:, :3].to(alpha) if for_alpha else None,
        sums[:, 3:].to(beta) if for_beta else None,
        *[None] * 5,
    )


def _log_affine(
    images: Tensor,
    matrix: Tensor,
    offset: float,
    white: float,
    backend: str,
    bound: Tensor | None = None,
) -> Tensor:
    kernels = _kernels(backend, images)
    change = _parameter(matrix - torch.eye(3, device=matrix.device), "matrix", images)
    alpha, beta = change.new_ones(len(images), 3), change.new_zeros(len(images), 3)
    parameters = alpha, beta, change, None if bound is None else _parameter(bound, "bound", images)
    space = stain_space(arguments.HED_STAINS, offset, white)
    return mapped(kernels.log_affine, images, images.dtype, *parameters, space, arguments.UNSCALED)


def _check_log_affine(
    images: Tensor,
    matrix: Tensor,
    offset: float,
    white: float,
    backend: str,
    bound: Tensor | None = None,
) -> None:
    _check(images, images.dtype, (3, 3), matrix=matrix)
    if bound is not None:
        _check(images, images.dtype, (3,), bound=bound)


def _hsv_jitter(
    images: Tensor,
    hue: Tensor,
    saturation: Tensor,
    scaling: Sequence[float],
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    kernels = _kernels(backend, images)
    hue, saturation = _parameter(hue, "hue", images), _parameter(saturation, "saturation", images)
    return mapped(kernels.hsv, images, dtype, hue, saturation, (*scaling,))


def _hsv_gradients(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    images, hue, saturation = ctx.saved_tensors
    x = images / 255 if images.dtype == torch.uint8 else images.float()
    [scaling] = ctx.constants
    channels = [
        each * scale for each, scale in zip(grad_out.float().unbind(1), scaling[:3], strict=True)
    ]
    _, pull_back = torch.func.vjp(
        reference.shift_hsv, x, *(each.to(x).view(-1, 1, 1, 1) for each in (hue, saturation))
    )[:2]
    grads = zip(
        pull_back(torch.stack(channels, 1)), ctx.saved_tensors, ctx.needs_input_grad, strict=False
    )
    return *(
        grad.reshape(like.shape).to(like) if needed else None for grad, like, needed in grads
    ), *[None] * 3


hed_jitter_backward = define_operator(
    "hed_jitter_backward",
    _hed_jitter_backward,
    lambda _, images, *others: _empty_gradients(images, others[-2]),
    check=_check_backward,
)
hed_jitter = define_operator(
    "hed_jitter",
    _hed_jitter,
    lambda images, *others: _empty(images, others[-2]),
    _hed_gradients,
    _save,
    check=lambda images, a, b, *others: _check(images, others[-2], (3,), alpha=a, beta=b),
)
log_affine = define_operator(
    "log_affine",
    _log_affine,
    lambda images, *_: _empty(images, images.dtype),
    check=_check_log_affine,
)
hsv_jitter = define_operator(
    "hsv_jitter",
    _hsv_jitter,
    lambda images, *others: _empty(images, others[-2]),
    _hsv_gradients,
    _save,
    check=lambda images, h, s, *others: _check(images, others[-2], (), hue=h, saturation=s),
)
