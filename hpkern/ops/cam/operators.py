"""The operators behind `cam` and `cam_overlay`: allocation, kernel calls and derivatives."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from hpkern._runtime.memory import new_empty, with_huge_pages
from hpkern._runtime.operators import operator
from hpkern.ops.cam import checks, colormaps
from hpkern.ops.cam.checks import Plan, Shape
from hpkern.ops.cam.primitives import KERNELS

# Within these limits, the kernels' coordinates inside one map fit in 32 bits.
_MAX_POSITIONS = 2**30
_MAX_AXIS_PRODUCT = 2**29

# The kernel that writes a small map finds its extrema too. A larger map is searched beforehand, in
# chunks.
_MAX_SAMPLES_WITHOUT_CHUNKS = 1024
_SAMPLES_PER_CHUNK = 512
_MAX_CHUNKS = 256


# The raw maps, which are differentiable.


@operator("cam_weighted_sum")
def weighted_sum(features: Tensor, weights: Tensor, backend: str) -> Tensor:
    plan = checks.plan_maps(features, weights)
    kernels = KERNELS.primitives(KERNELS.resolve(backend, features, weights))
    raw = with_huge_pages(new_empty(features, *plan.raw_shape, dtype=plan.dtype))
    if raw.numel() > 0:
        kernels.weighted_sum(*_flattened(features, weights, plan), raw)
    return raw


@weighted_sum.register_fake
def _(features: Tensor, weights: Tensor, backend: str) -> Tensor:
    plan = checks.plan_maps(features, weights)
    return new_empty(features, plan.raw_shape, dtype=plan.dtype)


def _save_operands(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
    features, weights, _ = inputs
    ctx.save_for_backward(features, weights)


def _differentiate_sum(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    """Two matrix products, which autograd can differentiate again."""
    features, weights = ctx.saved_tensors
    axes = {2: "kc", 3: "nkc"}.get(weights.dim(), "nkc...")
    grad_features = grad_weights = None
    with torch.autocast("cuda" if grad.is_cuda else "cpu", enabled=False):
        if ctx.needs_input_grad[0]:
            product = torch.einsum(f"nk...,{axes}->nc...", grad, weights.to(grad.dtype))
            grad_features = product.to(features.dtype)
        if ctx.needs_input_grad[1]:
            product = torch.einsum(f"nk...,nc...->{axes}", grad, features.to(grad.dtype))
            grad_weights = product.to(weights.dtype)
    return grad_features, grad_weights, None


weighted_sum.register_autograd(_differentiate_sum, setup_context=_save_operands)


# Maps for display. An operator's number of outputs is fixed, so the flags need a second one.


@operator("cam_maps")
def display_maps(
    features: Tensor,
    weights: Tensor,
    size: Sequence[int] | None,
    relu: bool,
    normalize: bool,
    backend: str,
) -> Tensor:
    plan = checks.plan_maps(features, weights, size)
    return _render(features, weights, plan, None, relu, normalize, backend)


@operator("cam_flagged_maps")
def flagged_maps(
    features: Tensor,
    weights: Tensor,
    size: Sequence[int] | None,
    relu: bool,
    normalize: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    plan = checks.plan_maps(features, weights, size)
    blank = new_empty(features, *plan.maps_shape[:2], dtype=torch.bool)
    return _render(features, weights, plan, blank, relu, normalize, backend), blank


def _render(
    features: Tensor,
    weights: Tensor,
    plan: Plan,
    blank: Tensor | None,
    relu: bool,
    normalize: bool,
    backend: str,
) -> Tensor:
    kernels = KERNELS.primitives(KERNELS.resolve(backend, features, weights))
    raw, partials = _scratch(features, plan, normalize)
    maps = with_huge_pages(new_empty(raw, *plan.maps_shape))
    if raw.numel() > 0:
        operands = _flattened(features, weights, plan)
        kernels.maps(*operands, raw, partials, maps, blank, relu, normalize)
    return maps


@display_maps.register_fake
def _(features: Tensor, weights: Tensor, size: Sequence[int] | None, *_: Any) -> Tensor:
    plan = checks.plan_maps(features, weights, size)
    return new_empty(features, plan.maps_shape, dtype=plan.dtype)


@flagged_maps.register_fake
def _(
    features: Tensor, weights: Tensor, size: Sequence[int] | None, *_: Any
) -> tuple[Tensor, Tensor]:
    plan = checks.plan_maps(features, weights, size)
    maps = new_empty(features, plan.maps_shape, dtype=plan.dtype)
    return maps, new_empty(features, plan.maps_shape[:2], dtype=torch.bool)


def _refuse_backward(*_: Any) -> NoReturn:
    raise RuntimeError(
        "hpkern's display maps are not differentiable. The raw sum is: pass size=None, relu=False "
        "and normalize=False. hpkern.reference.cam differentiates every stage."
    )


display_maps.register_autograd(_refuse_backward)
flagged_maps.register_autograd(_refuse_backward)


# Overlays.


@operator("cam_overlays")
def overlays(
    images: Tensor,
    features: Tensor,
    weights: Tensor,
    colormap: str,
    table: Tensor | None,
    alpha: float,
    backend: str,
) -> Tensor:
    """Without a `table`, as in programs that 0.3.0 exported, `colormap` names one."""
    plan = checks.plan_overlays(images, features, weights, alpha)
    if table is None:
        table = colormaps.new_table(colormap, images.device)
    checks.check_color_table(table)
    kernels = KERNELS.primitives(KERNELS.resolve(backend, features, weights, images, table))
    raw, partials = _scratch(features, plan, normalize=True)
    result = with_huge_pages(_empty_overlays(images, plan))
    rows = images.flatten(2, 3) if images.dim() == 5 else images
    if rows.shape[1] == 1:
        rows = rows.expand(-1, 3, -1, -1)
    if raw.numel() > 0:
        operands = _flattened(features, weights, plan)
        kernels.overlays(*operands, raw, partials, rows, table.contiguous(), result, alpha)
    return result


@overlays.register_fake
def _(
    images: Tensor,
    features: Tensor,
    weights: Tensor,
    colormap: str,
    table: Tensor | None,
    alpha: float,
    backend: str,
) -> Tensor:
    return _empty_overlays(images, checks.plan_overlays(images, features, weights, alpha))


def _empty_overlays(images: Tensor, plan: Plan) -> Tensor:
    if images.shape[1] == 3 and images.stride(1) == 1:
        return new_empty(images, *plan.maps_shape, 3).movedim(-1, 2)
    return new_empty(images, *plan.maps_shape[:2], 3, *plan.maps_shape[2:])


# What they share.


def _flattened(features: Tensor, weights: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    """The operands with a single axis of positions, which is a view in every usual layout."""
    if weights.dtype is not features.dtype:
        weights = weights.to(plan.dtype)
    return features.flatten(2), weights.flatten(3) if weights.dim() > 3 else weights


def _scratch(features: Tensor, plan: Plan, normalize: bool) -> tuple[Tensor, Tensor | None]:
    """Room for the raw maps and, if they are large, for the extrema of their chunks."""
    partials_shape = _partials_shape(plan)
    raw = new_empty(features, *plan.raw_shape, dtype=plan.dtype)
    return raw, new_empty(raw, *partials_shape) if partials_shape and normalize else None


@functools.lru_cache(maxsize=256)
def _partials_shape(plan: Plan) -> Shape | None:
    """Also raises for maps that are too large for the kernels."""
    source, target = plan.raw_shape[2:], plan.maps_shape[2:]
    axes = list(zip(source, target, strict=True))
    if math.prod(map(max, axes)) > _MAX_POSITIONS or max(map(math.prod, axes)) > _MAX_AXIS_PRODUCT:
        raise ValueError(
            f"cannot resize {source} to {target}: a map may have 2^30 positions, and the two "
            "lengths of an axis a product of 2^29"
        )
    # Only the two outputs beside each source sample can be extrema.
    samples = max(math.prod(source), math.prod(min(2 * old, new) for old, new in axes))
    if samples <= _MAX_SAMPLES_WITHOUT_CHUNKS:
        return None
    chunks = min(math.ceil(samples / _SAMPLES_PER_CHUNK), _MAX_CHUNKS)
    return math.prod(plan.raw_shape[:2]), chunks, 4
