"""The torch operators: allocation, the primitives' arguments, and the derivative.

The activation takes two arguments, since a schema has no unions: `slopes` is PReLU's weight, and
where that is None, `slope` is a number. The statistics are (N, groups) float64.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime.dtypes import real_dtype
from hpkern._runtime.layouts import layout_of
from hpkern._runtime.memory import new_empty, with_huge_pages
from hpkern._runtime.operators import operator
from hpkern._runtime.validation import check_tensor
from hpkern.ops.norm import checks, reference
from hpkern.ops.norm.primitives import KERNELS, Parameters

Gradients = tuple[Tensor | None, ...]
"""Of x, weight, bias and slopes."""


@operator("norm_forward")
def forward(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    slope: float,
    eps: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, mean and rstd."""
    checks.check_arguments(x, groups, weight, bias, slopes, eps)
    kernels = KERNELS.primitives(KERNELS.resolve(backend, x, weight, bias, slopes))
    layout = layout_of(x)
    y, (mean, rstd) = with_huge_pages(layout.empty(x)), _empty_statistics(x, groups)
    parameters = _parameters(x, mean, rstd, weight, bias, slopes, slope)
    kernels.forward(layout.arrange(x), y, parameters, eps, layout.channels_last)
    return y, mean, rstd


@operator("norm_forward_", mutates=("x",))
def forward_in_place(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    slope: float,
    eps: float,
    backend: str,
) -> None:
    """Replace x by `forward`'s y."""
    checks.check_arguments(x, groups, weight, bias, slopes, eps)
    kernels = KERNELS.primitives(KERNELS.resolve(backend, x, weight, bias, slopes))
    layout = layout_of(x)
    if x.stride() != layout.strides:
        raise ValueError(f"x must be contiguous or channels-last, got the strides {x.stride()}")
    parameters = _parameters(x, *_empty_statistics(x, groups), weight, bias, slopes, slope)
    kernels.forward(x, x, parameters, eps, layout.channels_last)
    torch.autograd.graph.increment_version(x)


forward_in_place.register_fake(lambda *_: None)


def _empty_statistics(x: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    mean = new_empty(x, x.shape[0], groups, dtype=torch.float64)
    return mean, torch.empty_like(mean)


@forward.register_fake
def _(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    checks.check_arguments(x, groups, weight, bias, slopes)
    return layout_of(x).empty(x), *_empty_statistics(x, groups)


def _save_for_forward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _, weight, bias, slopes, ctx.slope, _, ctx.backend = inputs
    _, mean, rstd = output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(mean, rstd)
    ctx.save_for_backward(x, mean, rstd, weight, bias, slopes)


def _differentiate_forward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 8
    needs = ctx.needs_input_grad[0], *ctx.needs_input_grad[2:5]
    x, mean, rstd, weight, bias, slopes = ctx.saved_tensors
    grad_x, *others = gradients(
        grad, x, mean, rstd, weight, bias, slopes, ctx.slope, needs, ctx.backend
    )
    return grad_x, None, *others, None, None, None


forward.register_autograd(_differentiate_forward, _save_for_forward)


@operator("norm_apply", mutates=("out",))
def apply(
    x: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    slope: float,
    out: Tensor,
    backend: str,
) -> None:
    """Write y into `out`, from given statistics. Without `x`, `out` is also the input."""
    x = out if x is None else x
    checks.check_arguments(x, checks.check_statistics(x, mean, rstd), weight, bias, slopes)
    check_tensor(out, "out", x.shape, x.dtype)
    kernels = KERNELS.primitives(KERNELS.resolve(backend, x, mean, rstd, weight, bias, slopes, out))
    layout, parameters = layout_of(out), _parameters(x, mean, rstd, weight, bias, slopes, slope)
    target = out if layout.holds(out) else with_huge_pages(layout.empty(x))
    kernels.apply(layout.arrange(x), target, parameters, layout.channels_last)
    if target is not out:
        out.detach().copy_(target)
    torch.autograd.graph.increment_version(out)


apply.register_fake(lambda *_: None)


def gradients(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    slope: float,
    needs: Sequence[bool],
    backend: str,
) -> Gradients:
    """The gradients in `needs`, else None. If autograd is recording, they are differentiable."""
    inputs = x, weight, bias, slopes
    needs = [need and each is not None for need, each in zip(needs, inputs, strict=True)]
    found: Gradients
    if backend == "reference" or torch.is_grad_enabled():
        found = reference.backward(grad, x, mean, rstd, weight, bias, slopes, slope)
    else:
        found = backward(grad, x, mean, rstd, weight, bias, slopes, slope, needs, backend)
    return tuple(each if need else None for need, each in zip(needs, found, strict=True))


@operator("norm_backward")
def backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    slope: float,
    needs: Sequence[bool],
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, weight, bias and slopes. Those not in `needs` have no elements."""
    checks.check_arguments(x, checks.check_statistics(x, mean, rstd), weight, bias, slopes)
    check_tensor(grad, "grad", x.shape, x.dtype)
    backend = KERNELS.resolve(backend, x, grad, mean, rstd, weight, bias, slopes)
    layout, parameters = layout_of(x), _parameters(x, mean, rstd, weight, bias, slopes, slope)
    grad_x = with_huge_pages(layout.empty(x)) if needs[0] else None
    grad_weight, grad_bias, grad_slopes = _empty_gradients(parameters[2:5], needs[1:])
    KERNELS.primitives(backend).backward(
        layout.arrange(x), layout.arrange(grad), parameters, grad_x, grad_weight, grad_bias,
        grad_slopes, layout.channels_last,
    )  # fmt: skip
    return _as_outputs(x, (grad_x, grad_weight, grad_bias, grad_slopes), (x, weight, bias, slopes))


@backward.register_fake
def _(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    slope: float,
    needs: Sequence[bool],
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_x = layout_of(x).empty(x) if needs[0] else None
    others = _empty_gradients((weight, bias, slopes), needs[1:])
    return _as_outputs(x, (grad_x, *others), (x, weight, bias, slopes))


def _empty_gradients(tensors: Sequence[Tensor | None], needs: Sequence[bool]) -> Gradients:
    return tuple(
        new_empty(each, each.shape) if need and each is not None else None
        for need, each in zip(needs, tensors, strict=True)
    )


def _as_outputs(x: Tensor, grads: Gradients, inputs: Sequence[Tensor | None]) -> Any:
    """Each gradient in its input's dtype. An operator cannot return None."""
    return tuple(
        new_empty(x, 0) if grad is None or each is None else _as_type(grad, each.dtype)
        for grad, each in zip(grads, inputs, strict=True)
    )


def _parameters(
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    slope: float,
) -> Parameters:
    """As the primitives take them: contiguous, and in the type of the arithmetic."""
    dtype = real_dtype(x.dtype)
    weight, bias, slopes = [
        None if each is None else _as_type(each, dtype).contiguous()
        for each in (weight, bias, slopes)
    ]
    return mean.contiguous(), rstd.contiguous(), weight, bias, slopes, slope


def _as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # asking first is quicker
