"""Validation, shared by the public functions and the operators."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

Number = TypeVar("Number", int, float)
Padding = Literal["zeros", "border"] | float

PADDINGS = ("zeros", "border", "fill")  # in the order of csrc/spatial/kernels.h

MAX_SIDE = 2**22  # float32 can still tell the halves of a voxel apart
MAX_VOXELS = 2**31 - 1  # of one channel, within which the kernels' offsets are 32-bit
MAX_WINDOW = 255
MAX_SIGMA = 1000
MAX_BINS = 128
_SIGMAS_KEPT = 3


def check_real(first: Tensor, *others: Tensor | None) -> None:
    """For the operators, which convert nothing."""
    dtypes = {each.dtype for each in (first, *others) if each is not None}
    if dtypes != {torch.float32} and dtypes != {torch.float64}:
        raise TypeError(f"expected tensors that are all float32 or all float64, got {dtypes}")


def check_volume(volume: Tensor, name: str = "the volume") -> None:
    if volume.dim() != 5:
        raise ValueError(f"{name} must be (N, C, D, H, W), got {tuple(volume.shape)}")
    if volume.is_complex():
        raise TypeError(f"{name} must be real, got {volume.dtype}")
    _check_size(volume.shape[2:], name)


def _check_size(size: Sequence[int], name: str) -> None:
    depth, height, width = size
    if depth < 1 or height < 1 or width < 1:
        raise ValueError(f"{name} must have a voxel along each axis, got the size {tuple(size)}")
    if any(side > MAX_SIDE for side in size) or depth * height * width > MAX_VOXELS:
        raise ValueError(
            f"{name} may have {MAX_VOXELS:,} voxels in a channel and {MAX_SIDE:,} along an axis, "
            f"got the size {tuple(size)}"
        )


def check_sampling(
    volume: Tensor, field: Tensor | None, affine: Tensor | None, size: Sequence[int]
) -> None:
    """`size` is that of the output, and `affine` has a matrix for each sample."""
    if field is None and affine is None:
        raise ValueError("expected a field, an affine map or both")
    if field is not None and (
        volume.dim() != 5 or field.dim() != 5 or field.shape[:2] != (volume.shape[0], 3)
    ):
        raise ValueError(
            "expected a volume (N, C, D, H, W) and a field (N, 3, D, H, W), "
            f"got {tuple(volume.shape)} and {tuple(field.shape)}"
        )
    check_volume(volume)
    if len(size) != 3 or (field is not None and field.shape[2:] != tuple(size)):
        raise ValueError(f"size must be three integers, and the field's if any; got {tuple(size)}")
    _check_size(size, "the output")
    if affine is not None and affine.shape != (volume.shape[0], 3, 4):
        raise ValueError(
            f"expected one affine map, or one for each of {volume.shape[0]} samples, of 3×4 or "
            f"4×4; got {tuple(affine.shape)}"
        )


def check_fields(first: Tensor, second: Tensor) -> None:
    if first.dim() != 5 or second.dim() != 5 or not first.shape[1] == second.shape[1] == 3:
        raise ValueError(
            f"expected fields (N, 3, D, H, W), got {tuple(first.shape)} and {tuple(second.shape)}"
        )
    check_sampling(first, second, None, second.shape[2:])


def split_padding(padding: Padding) -> tuple[str, float]:
    """One of `PADDINGS`, and the value outside."""
    if isinstance(padding, numbers.Real):
        return "fill", float(padding)
    if not isinstance(padding, str) or padding not in ("zeros", "border"):
        raise ValueError(f"padding must be 'zeros', 'border' or a number, got {padding!r}")
    return padding, 0.0


def check_pair(first: Tensor, second: Tensor, weight: Tensor | None) -> None:
    if first.dim() != 5 or first.shape != second.shape:
        raise ValueError(
            "expected two volumes of one shape (N, C, D, H, W), "
            f"got {tuple(first.shape)} and {tuple(second.shape)}"
        )
    check_volume(first, "each volume")
    if first.numel() == 0:
        raise ValueError(f"there is nothing to compare in the shape {tuple(first.shape)}")
    if weight is not None and weight.shape != first.shape:
        raise ValueError(
            f"the weight must have the volumes' shape {tuple(first.shape)}, or one channel; "
            f"got {tuple(weight.shape)}"
        )


def per_axis(value: Any, kind: type[Number], name: str) -> list[Number]:
    """From one number or three."""
    values: list[Any] = [value] * 3 if isinstance(value, numbers.Real) else list(value)
    if len(values) != 3 or (kind is int and any(each != int(each) for each in values)):
        raise ValueError(f"{name} must be one {kind.__name__} or three, got {value}")
    return [kind(each) for each in values]


def window_radius(window: Sequence[int]) -> list[int]:
    is_odd = len(window) == 3 and all(side > 0 and side % 2 == 1 for side in window)
    if not is_odd or not 3 <= max(window) <= MAX_WINDOW:
        got = window[0] if len(set(window)) == 1 else tuple(window)
        raise ValueError(f"the window must be odd, and from 3 to {MAX_WINDOW} long, got {got}")
    return [side // 2 for side in window]


def eps_of_variances(eps: float, window: Sequence[int]) -> float:
    """`eps` is defined for sums over the window, and the moments here are means."""
    if not 0 < eps < math.inf:
        raise ValueError(f"eps must be positive, got {eps}")
    return max(eps / math.prod(window) ** 2, 1e-30)  # which float32 can hold


def gaussian_radius(sigma: Sequence[float]) -> list[int]:
    if len(sigma) != 3 or not all(0 <= each <= MAX_SIGMA for each in sigma):
        raise ValueError(f"sigma must be from 0 to {MAX_SIGMA} voxels, got {tuple(sigma)}")
    return [int(_SIGMAS_KEPT * each + 0.5) for each in sigma]


def check_bins(bins: int) -> None:
    if not 4 <= bins <= MAX_BINS:
        raise ValueError(f"bins must be from 4 to {MAX_BINS}, got {bins}")
