"""The torch operators: allocation, the sequence of primitives, and derivatives.

They take the arguments of reference.py, and tensors that are all float32 or all float64.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime.memory import new_empty, with_huge_pages
from hpkern._runtime.operators import operator
from hpkern._runtime.validation import check_tensor
from hpkern.ops.spatial import checks, reference
from hpkern.ops.spatial.primitives import KERNELS, Primitives

_BORDER = checks.PADDINGS.index("border")
_VOXELS_PER_HISTOGRAM = 2**14  # enough to outweigh adding the histograms up
_COEFFICIENTS = (0, 3, 5)  # for no gradient of NCC, for the first volume's, and for both


def _kernels(backend: str, first: Tensor, *others: Tensor | None) -> Primitives:
    checks.check_real(first, *others)
    return KERNELS.primitives(KERNELS.resolve(backend, first, *others))


def _empty(like: Tensor, *shape: int) -> Tensor:
    return with_huge_pages(new_empty(like, shape))


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _dense_samples(volume: Tensor) -> Tensor:
    """One volume that was expanded to a batch, such as an atlas, is not copied."""
    return (
        volume[:1].contiguous().expand_as(volume) if volume.stride(0) == 0 else volume.contiguous()
    )


def _padding_code(padding: str) -> int:
    if padding not in checks.PADDINGS:
        raise ValueError(f"padding must be one of {checks.PADDINGS}, got {padding!r}")
    return checks.PADDINGS.index(padding)


# Sampling.


@operator("warp")
def warp(
    volume: Tensor,
    field: Tensor | None,
    affine: Tensor | None,
    size: Sequence[int],
    padding: str,
    fill: float,
    backend: str,
) -> Tensor:
    checks.check_sampling(volume, field, affine, size)
    kernels, code = _kernels(backend, volume, field, affine), _padding_code(padding)
    out = _empty(volume, *volume.shape[:2], *size)
    if out.numel():
        kernels.sample(
            _dense_samples(volume), _dense(field), _dense(affine), out, code, fill, False
        )
    return out


@operator("warp_nearest")
def warp_nearest(
    volume: Tensor,
    field: Tensor | None,
    affine: Tensor | None,
    size: Sequence[int],
    padding: str,
    fill: Tensor,
    backend: str,
) -> Tensor:
    """The volume may have any type, and `fill` is a scalar of that type."""
    checks.check_sampling(volume, field, affine, size)
    checks.check_real(*(each for each in (field, affine) if each is not None))
    check_tensor(fill, "fill", (), volume.dtype)
    kernels = KERNELS.primitives(KERNELS.resolve(backend, volume, field, affine, fill))
    out = _empty(volume, *volume.shape[:2], *size)
    # Voxels are only copied, so any type of the same size will do.
    bits = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}[volume.itemsize]
    source, target, fill = (each.view(bits) for each in (_dense_samples(volume), out, fill))
    if out.numel():
        code = _padding_code(padding)
        kernels.sample_nearest(source, _dense(field), _dense(affine), target, code, fill)
    return out


def _empty_warped(volume: Tensor, _: Any, __: Any, size: Sequence[int], *___: Any) -> Tensor:
    return new_empty(volume, (*volume.shape[:2], *size))


warp.register_fake(_empty_warped)
warp_nearest.register_fake(_empty_warped)


@operator("warp_backward")
def warp_backward(
    grad: Tensor,
    volume: Tensor,
    field: Tensor | None,
    affine: Tensor | None,
    padding: str,
    of_positions: bool,
    backend: str,
) -> Tensor:
    """The gradient with respect to the positions, (N, 3, *size), or else to the volume."""
    checks.check_sampling(volume, field, affine, grad.shape[2:])
    check_tensor(grad, "grad", (*volume.shape[:2], *grad.shape[2:]), volume.dtype)
    kernels, code = _kernels(backend, volume, field, affine, grad), _padding_code(padding)
    out = _empty(volume, *_gradient_shape(grad, volume, of_positions))
    if not grad.numel():
        return out.zero_()
    grad, field, affine = grad.contiguous(), _dense(field), _dense(affine)
    if of_positions:
        kernels.position_gradient(grad, _dense_samples(volume), field, affine, out, code, False)
    else:
        kernels.scatter(grad, field, affine, out.zero_(), code)
    return out


def _gradient_shape(grad: Tensor, volume: Tensor, of_positions: bool) -> Sequence[int]:
    return (grad.shape[0], 3, *grad.shape[2:]) if of_positions else volume.shape


@warp_backward.register_fake
def _(grad: Tensor, volume: Tensor, *others: Any) -> Tensor:
    *_, of_positions, _ = others
    return new_empty(volume, _gradient_shape(grad, volume, of_positions))


def _save_for_warp(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, _, ctx.padding, _, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _differentiate_warp(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    volume, field, affine = ctx.saved_tensors
    of_volume, of_field, of_affine = ctx.needs_input_grad[:3]
    grad_volume = grad_field = grad_affine = None
    if of_volume:
        grad_volume = warp_backward(grad, volume, field, affine, ctx.padding, False, ctx.backend)
    if of_field or of_affine:
        slopes = warp_backward(grad, volume, field, affine, ctx.padding, True, ctx.backend)
    # Products are written out, since a matrix product would round to TF32 or follow autocast.
    if of_field and affine is None:
        grad_field = slopes
    elif of_field:
        rows = affine[:, :, :3, None, None, None].unbind(1)
        grad_field = rows[0] * slopes[:, :1]
        grad_field.addcmul_(rows[1], slopes[:, 1:2]).addcmul_(rows[2], slopes[:, 2:])
    if of_affine:
        grad_affine = _affine_gradient(slopes, field)
    return grad_volume, grad_field, grad_affine, None, None, None, None


def _affine_gradient(slopes: Tensor, field: Tensor | None) -> Tensor:
    """Σ slopes ⊗ (x + field, 1) over the voxels."""
    if field is None:  # x varies along one axis, so the others can be summed first
        along_rows, across_planes = slopes.sum(4), slopes.sum(2)
        profiles = along_rows.sum(3), along_rows.sum(2), across_planes.sum(2)
        columns = [
            (each * torch.arange(each.shape[2], device=each.device)).sum(2) for each in profiles
        ]
        return torch.stack([*columns, profiles[0].sum(2)], 2)
    places = reference.positions(field, None, field.shape[2:])
    columns = [(slopes * place).sum((2, 3, 4)) for place in places]
    return torch.stack([*columns, slopes.sum((2, 3, 4))], 2)


warp.register_autograd(_differentiate_warp, _save_for_warp)


@operator("compose_fields")
def compose(first: Tensor, second: Tensor | None, backend: str) -> Tensor:
    """Without `second`, the field is composed with itself, which needs only one gradient."""
    first, second = _fields(first, second)
    kernels, out = _kernels(backend, first, second), _empty(first, *second.shape)
    if out.numel():
        kernels.sample(first, second, None, out, _BORDER, 0.0, True)
    return out


@compose.register_fake
def _(first: Tensor, second: Tensor | None, _: str) -> Tensor:
    return new_empty(first, (first if second is None else second).shape)


@operator("compose_fields_backward")
def compose_backward(grad: Tensor, first: Tensor, second: Tensor | None, backend: str) -> Tensor:
    """The gradient of `second`, or without it the whole gradient of `first`."""
    is_square = second is None
    first, second = _fields(first, second)
    check_tensor(grad, "grad", second.shape, first.dtype)
    kernels, out = _kernels(backend, first, second, grad), _empty(first, *second.shape)
    if out.numel():
        grad = grad.contiguous()
        kernels.position_gradient(grad, first, second, None, out, _BORDER, True)
        if is_square:
            kernels.scatter(grad, second, None, out, _BORDER)
    return out


@compose_backward.register_fake
def _(grad: Tensor, *_: Any) -> Tensor:
    return new_empty(grad, grad.shape)


def _fields(first: Tensor, second: Tensor | None) -> tuple[Tensor, Tensor]:
    checks.check_fields(first, first if second is None else second)
    first = first.contiguous()
    return first, first if second is None else second.contiguous()


def _save_for_compose(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _differentiate_compose(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    first, second = ctx.saved_tensors
    if second is None:
        return compose_backward(grad, first, None, ctx.backend), None, None
    grad_first = grad_second = None
    if ctx.needs_input_grad[0]:
        grad_first = warp_backward(grad, first, second, None, "border", False, ctx.backend)
    if ctx.needs_input_grad[1]:
        grad_second = compose_backward(grad, first, second, ctx.backend)
    return grad_first, grad_second, None


compose.register_autograd(_differentiate_compose, _save_for_compose)


# Smoothing.


@operator("gaussian_smooth")
def gaussian_smooth(volume: Tensor, sigma: Sequence[float], backend: str) -> Tensor:
    checks.check_volume(volume)
    kernels, radius = _kernels(backend, volume), checks.gaussian_radius(sigma)
    out = _empty(volume, *volume.shape)
    if out.numel():
        kernels.smooth(volume.contiguous(), out, sigma, radius)
    return out


@gaussian_smooth.register_fake
def _(volume: Tensor, *_: Any) -> Tensor:
    return new_empty(volume, volume.shape)


def _save_for_smooth(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.sigma, ctx.backend = inputs


def _differentiate_smooth(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """A symmetric filter with reflection at the faces is its own transpose."""
    return gaussian_smooth(grad, ctx.sigma, ctx.backend), None, None


gaussian_smooth.register_autograd(_differentiate_smooth, _save_for_smooth)


# Local NCC.


@operator("ncc_sums")
def ncc_sums(
    first: Tensor,
    second: Tensor,
    weight: Tensor | None,
    window: Sequence[int],
    eps: float,
    gradients: int,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Return the sums, and coefficients for the gradients of the first 0, 1 or 2 volumes."""
    checks.check_pair(first, second, weight)
    radius, eps = checks.window_radius(window), checks.eps_of_variances(eps, window)
    kernels, row_sums = _kernels(backend, first, second, weight), new_empty(first, first.shape[:4])
    coefficients = _empty(first, _COEFFICIENTS[gradients], *first.shape)
    volumes = first.contiguous(), second.contiguous(), _dense(weight)
    kernels.ncc(*volumes, row_sums, coefficients if len(coefficients) else None, radius, eps)
    return row_sums.sum((2, 3)), coefficients


@ncc_sums.register_fake
def _(first: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, gradients, _ = others
    coefficients = new_empty(first, (_COEFFICIENTS[gradients], *first.shape))
    return new_empty(first, first.shape[:2]), coefficients


@operator("ncc_sums_backward")
def ncc_backward(
    grad: Tensor,
    own: Tensor,
    other: Tensor,
    r: Tensor,
    s: Tensor,
    offset: Tensor,
    window: Sequence[int],
    backend: str,
) -> Tensor:
    """The gradient of the volume `own`, from its three coefficients."""
    checks.check_pair(own, other, None)
    check_tensor(grad, "grad", own.shape[:2], own.dtype)
    for coefficient in r, s, offset:
        check_tensor(coefficient, "each coefficient", own.shape, own.dtype)
    kernels, radius = (
        _kernels(backend, own, other, r, s, offset, grad),
        checks.window_radius(window),
    )
    scale, out = grad * (2 / (window[0] * window[1] * window[2])), _empty(own, *own.shape)
    own, other, r, s, offset, scale = map(Tensor.contiguous, (own, other, r, s, offset, scale))
    kernels.ncc_gradient(own, other, r, s, offset, scale, out, radius)
    return out


@ncc_backward.register_fake
def _(grad: Tensor, own: Tensor, *_: Any) -> Tensor:
    return new_empty(own, own.shape)


def _save_for_ncc(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *volumes, ctx.window, ctx.eps, ctx.gradients, ctx.backend = inputs
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*volumes, output[1])


def _differentiate_ncc(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    first, second, weight, coefficients = ctx.saved_tensors
    grads: list[Tensor | None] = [None] * 7
    if grad is None:
        return tuple(grads)
    # A program that was exported without gradients has prepared for none.
    if ctx.gradients < (needed := 2 if ctx.needs_input_grad[1] else 1):
        _, coefficients = ncc_sums(first, second, weight, ctx.window, ctx.eps, needed, ctx.backend)
    for index, (own, other) in enumerate([(first, second), (second, first)]):
        if ctx.needs_input_grad[index]:
            r, s, offset = (coefficients[each] for each in (0, 1 + 2 * index, 2 + 2 * index))
            grads[index] = ncc_backward(grad, own, other, r, s, offset, ctx.window, ctx.backend)
    return tuple(grads)


ncc_sums.register_autograd(_differentiate_ncc, _save_for_ncc)


# Joint histograms.


@operator("joint_histogram")
def joint_histogram(
    first: Tensor, second: Tensor, weight: Tensor | None, bins: int, backend: str
) -> Tensor:
    checks.check_pair(first, second, weight)
    checks.check_bins(bins)
    kernels, rows = _kernels(backend, first, second, weight), _as_rows(first, second, weight)
    count, voxels = rows[0].shape
    runs = new_empty(first, (count, -(-voxels // _VOXELS_PER_HISTOGRAM), bins, bins))
    kernels.histogram(*rows, runs)
    return runs.sum(1).view(*first.shape[:2], bins, bins)


@joint_histogram.register_fake
def _(first: Tensor, second: Tensor, weight: Tensor | None, bins: int, _: str) -> Tensor:
    return new_empty(first, (*first.shape[:2], bins, bins))


@operator("joint_histogram_backward")
def histogram_backward(
    grad: Tensor, first: Tensor, second: Tensor, weight: Tensor | None, backend: str
) -> Tensor:
    """The gradient of `first`."""
    checks.check_pair(first, second, weight)
    checks.check_bins(bins := grad.shape[-1])
    check_tensor(grad, "grad", (*first.shape[:2], bins, bins), first.dtype)
    kernels, rows = _kernels(backend, first, second, weight, grad), _as_rows(first, second, weight)
    out = _empty(first, *first.shape)
    kernels.histogram_gradient(grad.flatten(0, 1).contiguous(), *rows, out.view_as(rows[0]))
    return out


@histogram_backward.register_fake
def _(grad: Tensor, first: Tensor, *_: Any) -> Tensor:
    return new_empty(first, first.shape)


def _as_rows(
    first: Tensor, second: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    def rows(volume: Tensor) -> Tensor:
        return volume.contiguous().flatten(2).flatten(0, 1)

    return rows(first), rows(second), None if weight is None else rows(weight)


def _save_for_histogram(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *volumes, _, ctx.backend = inputs
    ctx.save_for_backward(*volumes)


def _differentiate_histogram(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    first, second, weight = ctx.saved_tensors
    grad_first = grad_second = None
    if ctx.needs_input_grad[0]:
        grad_first = histogram_backward(grad, first, second, weight, ctx.backend)
    if ctx.needs_input_grad[1]:
        grad_second = histogram_backward(grad.mT, second, first, weight, ctx.backend)
    return grad_first, grad_second, None, None, None


joint_histogram.register_autograd(_differentiate_histogram, _save_for_histogram)
