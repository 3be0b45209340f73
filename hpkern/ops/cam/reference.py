"""Class activation maps in plain PyTorch. Unlike the kernels', every stage is differentiable."""

from typing import TYPE_CHECKING, Literal, overload

import torch
from torch import Tensor

from hpkern.ops.cam import checks, colormaps
from hpkern.ops.cam.checks import Plan, Size

if TYPE_CHECKING:
    from matplotlib.colors import Colormap


@overload
def cam(
    features: Tensor, weights: Tensor, size: Size = None, relu: bool = True, normalize: bool = True,
    *, return_blank: Literal[False] = False,
) -> Tensor: ...  # fmt: skip
@overload
def cam(
    features: Tensor, weights: Tensor, size: Size = None, relu: bool = True, normalize: bool = True,
    *, return_blank: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def cam(
    features: Tensor, weights: Tensor, size: Size = None, relu: bool = True, normalize: bool = True,
    *, return_blank: bool,
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
def cam(
    features: Tensor,
    weights: Tensor,
    size: Size = None,
    relu: bool = True,
    normalize: bool = True,
    *,
    return_blank: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """See `hpkern.functional.cam`."""
    checks.check_are_tensors(features=features, weights=weights)
    plan = checks.plan_maps(features, weights, size)
    maps, blank = _maps(features, weights, plan, relu, normalize)
    return (maps, blank) if return_blank else maps


def cam_overlay(
    images: Tensor,
    features: Tensor,
    weights: Tensor,
    colormap: "str | Colormap | Tensor" = "turbo",
    alpha: float = 0.5,
) -> Tensor:
    """See `hpkern.functional.cam_overlay`."""
    checks.check_are_tensors(images=images, features=features, weights=weights)
    plan = checks.plan_overlays(images, features, weights, alpha)
    table = colormaps.color_table(colormap, images.device)
    checks.check_color_table(table)
    maps, _ = _maps(features, weights, plan, relu=True, normalize=True)
    colors = table[(255 * maps.nan_to_num()).round().long()].movedim(-1, 2).to(maps.dtype)
    pixels = images[:, None].to(maps.dtype)
    blended = ((1 - alpha) * pixels + alpha * colors).round()
    return torch.where(maps[:, :, None].isnan(), pixels, blended).to(torch.uint8)


def _maps(
    features: Tensor, weights: Tensor, plan: Plan, relu: bool, normalize: bool
) -> tuple[Tensor, Tensor]:
    """The maps, and which of them are blank."""
    raw = _weighted_sum(features.to(plan.dtype), weights.to(plan.dtype))
    maps = source = raw.relu() if relu else raw
    for axis, length in enumerate(plan.maps_shape[2:], start=2):
        maps = _resize(maps, axis, length)
    if not normalize:
        return maps, maps.new_zeros(maps.shape[:2], dtype=torch.bool)
    (source_low, source_high), (low, high) = _extrema(source), _extrema(maps)
    # The ReLU would hide a negative infinity.
    finite = (source_high - source_low).isfinite() & _extrema(raw)[0].isfinite()
    blank = finite & (_is_flat(source_low, source_high) | _is_flat(low, high))
    maps = ((maps - low) / torch.where(blank, 1, high - low)).clamp(0, 1)
    return maps.masked_fill(blank, 0).masked_fill(~finite, torch.nan), blank.view(maps.shape[:2])


def _weighted_sum(features: Tensor, weights: Tensor) -> Tensor:
    axes = {2: "kc", 3: "nkc"}.get(weights.dim(), "nkc...")
    with torch.autocast("cpu" if features.is_meta else features.device.type, enabled=False):
        return torch.einsum(f"{axes},nc...->nk...", weights, features)


def _resize(maps: Tensor, axis: int, target: int) -> Tensor:
    """Linear, with align_corners=False. F.interpolate rounds its coordinates to float32."""
    source = maps.shape[axis]
    if source == target:
        return maps
    scaled = ((2 * torch.arange(target, device=maps.device) + 1) * source - target).clamp(min=0)
    lower = scaled // (2 * target)
    upper = (lower + 1).clamp(max=source - 1)
    weight = (scaled % (2 * target)).to(maps.dtype) / (2 * target)
    weight = weight.view(-1, *[1] * (maps.dim() - axis - 1))
    return maps.index_select(axis, lower).lerp(maps.index_select(axis, upper), weight)


def _extrema(maps: Tensor) -> tuple[Tensor, Tensor]:
    positions = tuple(range(2, maps.dim()))
    return maps.amin(positions, keepdim=True), maps.amax(positions, keepdim=True)


def _is_flat(low: Tensor, high: Tensor) -> Tensor:
    spread = high - low
    return (spread <= 1e-5 * torch.maximum(high, -low)) | (spread < torch.finfo(low.dtype).tiny)
