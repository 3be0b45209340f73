"""The operators behind `cam` and `cam_overlay`: allocation, kernel calls and derivatives."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from hpkern._runtime.eager import define_operator
from hpkern._runtime.memory import new_empty, with_huge_pages
from hpkern.ops.cam.arguments import Plan, Shape, Size, color_table, overlay_size, plan, plan_shapes
from hpkern.ops.cam.primitives import KERNELS

# Within these, the kernels' coordinates inside one map fit 32 bits.
_MOST_POSITIONS = 2**30
_LARGEST_AXIS_PRODUCT = 2**29

# A map with no more samples to search than this has no pass of its own for its extrema.
_SAMPLES_SEARCHED_IN_PLACE = 1024
_SAMPLES_PER_CHUNK = 512
_MOST_CHUNKS = 256


def _weighted_sum(features: Tensor, weights: Tensor, backend: str) -> Tensor:
    shapes = _cached_shapes(features.shape, features.dtype, weights.shape, weights.dtype, None)
    kernels = KERNELS.primitives(KERNELS.resolve(backend, features, weights))
    raw = with_huge_pages(new_empty(features, *shapes.raw, dtype=shapes.real))
    if 0 not in shapes.raw:
        kernels.weighted_sum(*_operands(features, weights, shapes), raw)
    return raw


def _display_maps(
    features: Tensor,
    weights: Tensor,
    size: Sequence[int] | None,
    relu: bool,
    normalize: bool,
    backend: str,
) -> Tensor:
    return _render(features, weights, size, relu, normalize, backend, flagged=False)[0]


def _flagged_maps(
    features: Tensor,
    weights: Tensor,
    size: Sequence[int] | None,
    relu: bool,
    normalize: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """An operator of its own, since autograd does not look into a list of varying length."""
    return _render(features, weights, size, relu, normalize, backend, flagged=True)


def _render(
    features: Tensor,
    weights: Tensor,
    size: Size,
    relu: bool,
    normalize: bool,
    backend: str,
    flagged: bool,
) -> tuple[Tensor, Any]:
    kernels = KERNELS.primitives(KERNELS.resolve(backend, features, weights))
    shapes, raw, partials = _scratch(features, weights, size, normalize)
    maps = with_huge_pages(new_empty(raw, *shapes.maps))
    blank = new_empty(raw, *shapes.maps[:2], dtype=torch.bool) if flagged else None
    if 0 not in shapes.raw:
        kernels.maps(
            *_operands(features, weights, shapes), raw, partials, maps, blank, relu, normalize
        )
    return maps, blank


def _overlays(
    images: Tensor,
    features: Tensor,
    weights: Tensor,
    colormap: str,
    table: Tensor | None,
    alpha: float,
    backend: str,
) -> Tensor:
    """`colormap` names the table if there is none: a name can be compiled, matplotlib cannot."""
    kernels = KERNELS.primitives(KERNELS.resolve(backend, features, weights, images, table))
    shapes, raw, partials = _scratch(features, weights, overlay_size(images, features, alpha), True)
    table = color_table(colormap if table is None else table, images.device)
    result = with_huge_pages(_empty_overlays(images, shapes))
    lines = images.flatten(2, 3) if images.dim() == 5 else images
    if lines.shape[1] == 1:
        lines = lines.expand(-1, 3, -1, -1)
    if 0 not in shapes.raw:
        kernels.overlays(
            *_operands(features, weights, shapes), raw, partials, lines, table, result, alpha
        )
    return result


def _operands(features: Tensor, weights: Tensor, shapes: Plan) -> tuple[Tensor, Tensor]:
    """With one axis of positions, which is a view in every usual layout."""
    if weights.dtype is not features.dtype:
        weights = weights.to(shapes.real)
    return features.flatten(2), weights.flatten(3) if weights.dim() > 3 else weights


def _scratch(
    features: Tensor, weights: Tensor, size: Size, normalize: bool
) -> tuple[Plan, Tensor, Tensor | None]:
    """Room for the raw maps and, if they are large, for the extrema of their chunks."""
    shapes, partials = _cached_plan(
        features.shape,
        features.dtype,
        weights.shape,
        weights.dtype,
        tuple(size) if type(size) is list else size,
    )
    raw = new_empty(features, *shapes.raw, dtype=shapes.real)
    return shapes, raw, new_empty(raw, *partials) if partials and normalize else None


# On a GPU, checking the arguments of every call would take as long as its kernels.
_cached_shapes = functools.lru_cache(maxsize=256)(plan_shapes)


@functools.lru_cache(maxsize=256)
def _cached_plan(*description: Any) -> tuple[Plan, Shape | None]:
    shapes = plan_shapes(*description)
    source, target = shapes.raw[2:], shapes.maps[2:]
    axes = list(zip(source, target, strict=True))
    if (
        math.prod(map(max, axes)) > _MOST_POSITIONS
        or max(map(math.prod, axes)) > _LARGEST_AXIS_PRODUCT
    ):
        raise ValueError(
            f"cannot resize {source} to {target}: a map may have 2^30 positions, and the two "
            "lengths of an axis a product of 2^29"
        )
    samples = max(math.prod(source), math.prod(min(2 * old, new) for old, new in axes))
    if samples <= _SAMPLES_SEARCHED_IN_PLACE:
        return shapes, None
    chunks = min(math.ceil(samples / _SAMPLES_PER_CHUNK), _MOST_CHUNKS)
    return shapes, (math.prod(shapes.raw[:2]), chunks, 4)


def _empty_overlays(images: Tensor, shapes: Plan) -> Tensor:
    if images.shape[1] == 3 and images.stride(1) == 1:
        return new_empty(images, *shapes.maps, 3).movedim(-1, 2)
    return new_empty(images, *shapes.maps[:2], 3, *shapes.maps[2:])


def _fake_sum(features: Tensor, weights: Tensor, backend: str) -> Tensor:
    shapes = plan(features, weights)
    return new_empty(features, shapes.raw, dtype=shapes.real)


def _fake_maps(features: Tensor, weights: Tensor, size: Size, *_: Any) -> Tensor:
    shapes = plan(features, weights, size)
    return new_empty(features, shapes.maps, dtype=shapes.real)


def _fake_flagged_maps(*arguments: Any) -> tuple[Tensor, Tensor]:
    maps = _fake_maps(*arguments)
    return maps, new_empty(maps, maps.shape[:2], dtype=torch.bool)


def _fake_overlays(
    images: Tensor,
    features: Tensor,
    weights: Tensor,
    colormap: str,
    table: Tensor | None,
    alpha: float,
    backend: str,
) -> Tensor:
    return _empty_overlays(images, plan(features, weights, overlay_size(images, features, alpha)))


def _save_operands(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
    features, weights, _ = inputs
    ctx.save_for_backward(features, weights)


def _weighted_sum_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    """Two matrix products, which autograd can differentiate again."""
    features, weights = ctx.saved_tensors
    axes = {2: "kc", 3: "nkc"}.get(weights.dim(), "nkc...")

    def product(wanted: bool, formula: str, other: Tensor, like: Tensor) -> Tensor | None:
        if not wanted:
            return None
        with torch.autocast("cuda" if upstream.is_cuda else "cpu", enabled=False):
            return torch.einsum(formula, upstream, other.to(upstream.dtype)).to(like.dtype)

    return (
        product(ctx.needs_input_grad[0], f"nk...,{axes}->nc...", weights, features),
        product(ctx.needs_input_grad[1], f"nk...,nc...->{axes}", features, weights),
        None,
    )


def _refuse_backward(*_: Any) -> NoReturn:
    raise RuntimeError(
        "hpkern's display maps are not differentiable. The raw sum is: pass size=None, relu=False "
        "and normalize=False. hpkern.reference.cam differentiates every stage."
    )


weighted_sum = define_operator(
    "cam_weighted_sum", _weighted_sum, _fake_sum, _weighted_sum_backward, _save_operands
)
display_maps = define_operator("cam_maps", _display_maps, _fake_maps, _refuse_backward)
flagged_maps = define_operator(
    "cam_flagged_maps", _flagged_maps, _fake_flagged_maps, _refuse_backward
)
overlays = define_operator("cam_overlays", _overlays, _fake_overlays)
