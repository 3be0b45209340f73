"""`cam` and `cam_overlay`."""

from typing import TYPE_CHECKING, Literal, overload

import torch
from torch import Tensor

from hpkern.ops.cam import checks, colormaps, operators, reference
from hpkern.ops.cam.checks import Size
from hpkern.ops.cam.primitives import KERNELS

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
    """Class activation maps: minmax(resize(relu(Σ_c weights[n, k, c] · features[n, c]))).

    Args:
        features: (N, C, H, W) or (N, C, D, H, W), of any float type. Contiguous, channels-last
            and views of ViT tokens are read in place.
        weights: (K, C), (N, K, C), or one per element, (N, K, C, *positions).
        size: The maps' size, in tensor order. Resizing is linear, with align_corners=False.
        relu: Whether to drop negative evidence, before resizing.
        normalize: Whether to stretch each map over [0, 1]. A map is blank, and comes out as zeros,
            if max − min ≤ 1e-5 · max |map| before or after resizing. One that holds a NaN or an
            infinity comes out as NaN throughout.
        return_blank: Also return which maps were blank, as (N, K) bool.

    Returns:
        (N, K, *size), float32, or float64 for float64 features. With no size, ReLU or min-max this
        is the signed sum, which is differentiable in both inputs. Any other map is for display,
        and differentiating it raises.
    """
    checks.check_are_tensors(features=features, weights=weights)
    backend = KERNELS.select(features.device)
    if backend == "reference":
        return reference.cam(features, weights, size, relu, normalize, return_blank=return_blank)
    if size is None and not relu and not normalize:
        raw = operators.weighted_sum(features, weights, backend)
        return (raw, raw.new_zeros(raw.shape[:2], dtype=torch.bool)) if return_blank else raw
    operator = operators.flagged_maps if return_blank else operators.display_maps
    size = checks.size_per_axis(size, features)
    return operator(features, weights, size, bool(relu), bool(normalize), backend)


def cam_overlay(
    images: Tensor,
    features: Tensor,
    weights: Tensor,
    colormap: "str | Colormap | Tensor" = "turbo",
    alpha: float = 0.5,
) -> Tensor:
    """Blend each class's map into its image: round((1 − α) · image + α · table[round(255 · map)]).

    The maps are those of `cam` at the images' size, but are never stored. The top of the colour map
    means evidence for the class. An image whose map is NaN comes out as it was.

    Args:
        images: (N, 3, H, W) or (N, 3, D, H, W), RGB uint8; or grey, with one channel.
        features: As for `cam`.
        weights: As for `cam`.
        colormap: A matplotlib colour map or its name, or a (256, 3) uint8 table.
        alpha: The colours' opacity.

    Returns:
        (N, K, 3, *size) uint8, channels-last in memory if the images are.
    """
    checks.check_are_tensors(images=images, features=features, weights=weights)
    backend = KERNELS.select(features.device)
    if backend == "reference":
        return reference.cam_overlay(images, features, weights, colormap, alpha)
    table = colormaps.color_table(colormap, features.device)
    return operators.overlays(images, features, weights, "", table, float(alpha), backend)
