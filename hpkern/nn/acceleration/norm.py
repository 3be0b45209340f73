"""Group norm and its activation, which keep only the norm's input for the backward pass."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime.memory import with_huge_pages
from hpkern.nn.acceleration import recompute
from hpkern.nn.acceleration.recompute import Saved
from hpkern.ops.norm import functional as norm
from hpkern.ops.norm.primitives import KERNELS

Slope = float | Tensor
"""An activation's slope below zero: a number, or PReLU's weight. 1 is no activation."""


def normalize(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    slope: Slope,
    may_overwrite: bool,
) -> Tensor:
    """Group norm and an activation, whose output the next layer need not save."""
    backend = KERNELS.select_for_layer(x)
    if not torch.is_grad_enabled():
        if may_overwrite:  # Clearing fresh memory would take longer than the norm itself.
            return norm.group_norm_act_(x, groups, weight, bias, eps, slope, backend)
        return norm.group_norm_act(x, groups, weight, bias, eps, slope, backend=backend)
    y = GroupNorm.apply(x, weight, bias, slope, groups, eps, backend)
    _offer_normalized(y, eps, slope, backend)
    return y


class GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        slope: Slope,
        groups: int,
        eps: float,
        backend: str,
    ) -> Tensor:
        y, mean, rstd = norm.forward(x, groups, weight, bias, eps, slope, backend=backend)
        _save_norm(ctx, (x, mean, rstd, weight, bias), slope, eps, backend)
        ctx.is_plain_norm = ctx.slope == 1
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:  # The activation after it has done this norm's share too.
            return (None,) * 7
        return *_norm_gradients(ctx, ctx.saved_tensors, grad), None, None, None


def activate(
    y: Tensor, slope: Slope, in_place: bool, function: Callable[[Tensor], Tensor]
) -> Tensor:
    """`function(y)`, an activation. If y is a norm's output, the two share one backward pass."""
    node: Any = y.grad_fn if torch.is_grad_enabled() else None
    recipe = recompute.recipe_for(y) if getattr(node, "is_plain_norm", False) else None
    if recipe is None or _has_gradient_hooks(y):  # A hook must be given y's own gradient.
        return function(y)
    x, mean, rstd, weight, bias, _ = recipe.saved
    arguments = (mean, rstd), node.eps, node.backend, function if in_place else None
    out = GroupNormActivation.apply(x, weight, bias, slope, y, *arguments)
    _offer_normalized(out, node.eps, slope, node.backend)
    return out


def can_stand_for(base: Tensor, alias: Tensor) -> bool:
    """Whether changing `base` in place is, also to autograd, the same as changing its alias."""
    node = alias.grad_fn
    if type(base) is not Tensor or node is None or node.name() != "AliasBackward0":
        return False
    return node.next_functions[0][0] is base.grad_fn and not _has_gradient_hooks(alias)


class GroupNormActivation(torch.autograd.Function):
    """An activation of y = norm(x), whose gradient goes straight to x and the norm's parameters."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        slope: Slope,
        y: Tensor,
        statistics: tuple[Tensor, Tensor],
        eps: float,
        backend: str,
        in_place: Callable[[Tensor], Tensor] | None,
    ) -> Tensor:
        _save_norm(ctx, (x, *statistics, weight, bias), slope, eps, backend)
        # `y_is_watched` tells the backward pass whether anybody can still ask for y's gradient.
        if in_place is not None:
            ctx.y_is_watched = lambda: False
            ctx.mark_dirty(y)
            return in_place(y)
        alive, hooks = weakref.ref(y), _gradient_hooks(y)
        ctx.y_is_watched = lambda: alive() is not None or bool(hooks)
        out = with_huge_pages(torch.empty_like(y))
        return norm.apply(x, *statistics, weight, bias, slope, out, backend=backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if grad is None:
            return (None,) * 9
        if not ctx.y_is_watched():
            return *_norm_gradients(ctx, saved, grad), None, None, None, None, None
        # Return y's own gradient, and leave the rest to the norm's node.
        y = _normalize_again(ctx.eps, 1.0, ctx.backend, (*saved[:5], None), None)
        slope, grad_slope = ctx.slope, None
        if saved[5] is not None:
            slope = saved[5].view(-1, *[1] * (y.ndim - 2))
            grad_slope = (grad * y.clamp(max=0)).sum_to_size(slope.shape).view_as(saved[5])
        grad_y = grad.where(y > 0, (grad * slope).to(grad.dtype))
        return None, None, None, grad_slope, grad_y, None, None, None, None


def _save_norm(ctx: Any, tensors: Saved, slope: Slope, eps: float, backend: str) -> None:
    """`tensors` are x, mean, rstd, weight and bias. PReLU's weight is saved after them."""
    ctx.set_materialize_grads(False)
    recompute.save(ctx, *tensors, slope if isinstance(slope, Tensor) else None)
    ctx.slope, ctx.eps, ctx.backend = None if isinstance(slope, Tensor) else slope, eps, backend


def _norm_gradients(ctx: Any, saved: Saved, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, mean, rstd, weight, bias, slopes = saved
    slope, needs = ctx.slope if slopes is None else slopes, ctx.needs_input_grad[:4]
    return norm.backward(grad, x, mean, rstd, weight, bias, slope, needs, backend=ctx.backend)


def _offer_normalized(y: Tensor, eps: float, slope: Slope, backend: str) -> None:
    number = 1.0 if isinstance(slope, Tensor) else slope
    remake = functools.partial(_normalize_again, eps, number, backend)
    recompute.offer(y, remake, parameters=slice(3, 6))


def _normalize_again(
    eps: float, slope: float, backend: str, saved: Saved, out: Tensor | None
) -> Tensor:
    x, mean, rstd, weight, bias, slopes = saved
    activation = slope if slopes is None else slopes
    if torch.is_grad_enabled():  # A second derivative needs the statistics' gradients as well.
        return norm.group_norm_act(x, mean.shape[1], weight, bias, eps, activation, backend=backend)
    if out is not None and out.dtype != x.dtype:  # Concatenation promoted it.
        return out.copy_(_normalize_again(eps, slope, backend, saved, None))
    out = with_huge_pages(torch.empty_like(x)) if out is None else out
    return norm.apply(x, mean, rstd, weight, bias, activation, out, backend=backend)


def _has_gradient_hooks(tensor: Tensor) -> bool:
    return tensor.retains_grad or bool(_gradient_hooks(tensor))


def _gradient_hooks(tensor: Tensor) -> Any:
    """The dictionary that holds a tensor's hooks, present and future."""
    handle = tensor.register_hook(lambda _: None)
    handle.remove()
    return handle.hooks_dict_ref()
