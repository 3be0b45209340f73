"""Validating the augmentation steps' arguments, for the operators and the reference alike."""

import torch
from torch import Tensor

from hpkern._runtime.dtypes import real_dtype
from hpkern._runtime.validation import check_tensor

# The elastic field is smoothed from noise at a grid of knots, which reaches beyond the borders.
KNOT_SPACING = 8  # In pixels. With σ ≥ 9, the field's variance ripples by less than 1e-5.
KNOT_MARGIN = 40  # In pixels, which is over 3.6σ.

_MAX_WARPED_SIDE = 1 << 14  # The reference's weights for the field grow with its square.
_IMAGE_DTYPES = (torch.uint8, torch.float32, torch.float16, torch.bfloat16, torch.float64)


def knot_count(length: int) -> int:
    """The number of knots along a side of an image."""
    return (length + 2 * KNOT_MARGIN + KNOT_SPACING - 1) // KNOT_SPACING


def check_reorient(source: Tensor, orientations: Tensor) -> None:
    if source.ndim != 4:
        raise ValueError(f"source must have the shape (N, C, H, W), got {tuple(source.shape)}")
    check_tensor(orientations, "orientations", (source.shape[0], 3), torch.bool)


def check_warp(
    images: Tensor,
    orientations: Tensor,
    zoom: Tensor,
    knots: Tensor,
    strength: Tensor,
    sigma: Tensor,
) -> None:
    _check_images(images, images.dtype)
    count, _, height, width = images.shape
    if height > _MAX_WARPED_SIDE or width > _MAX_WARPED_SIDE:
        raise ValueError(
            f"a warped image may be at most {_MAX_WARPED_SIDE} pixels high and wide, got "
            f"{(height, width)}; cut it into tiles"
        )
    check_tensor(orientations, "orientations", (count, 3), torch.bool)
    _check_floats((count,), zoom=zoom, strength=strength, sigma=sigma)
    _check_floats((count, 2, knot_count(height), knot_count(width)), knots=knots)


def check_degrade(
    colours: Tensor,
    brightness: Tensor | None,
    contrast: Tensor | None,
    noise: Tensor,
    blur: Tensor,
    seeds: Tensor | None,
    dtype: torch.dtype,
) -> None:
    _check_images(colours, dtype)
    if (brightness is None) != (contrast is None):
        raise ValueError("brightness and contrast must be given together")
    each_image = colours.shape[:1]
    _check_floats(colours.shape, colours=colours)
    _check_floats(each_image, brightness=brightness, contrast=contrast, noise=noise, blur=blur)
    check_tensor(seeds, "seeds", each_image, torch.int64)


def _check_images(images: Tensor, dtype: torch.dtype) -> None:
    if images.ndim != 4 or images.shape[1] != 3:
        raise ValueError(f"images must have the shape (N, 3, H, W), got {tuple(images.shape)}")
    if dtype not in _IMAGE_DTYPES:
        raise TypeError(f"images must be uint8 or floating point, got {dtype}")


def _check_floats(shape: tuple[int, ...], **tensors: Tensor | None) -> None:
    """float32, or float64 for the reference."""
    for name, tensor in tensors.items():
        if tensor is not None:
            check_tensor(tensor, name, shape, real_dtype(tensor))
