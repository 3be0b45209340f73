"""Validation, for the operators and the reference alike."""

import torch
from torch import Tensor

from hpkern._runtime.dtypes import FLOATS
from hpkern._runtime.validation import check_tensor


def check_arguments(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    eps: float = 0.0,
) -> None:
    if x.dtype not in FLOATS:
        raise TypeError(f"x must be float32, float64, float16 or bfloat16, got {x.dtype}")
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"x must be (N, C, ...) with 1 to 3 spatial axes, got {tuple(x.shape)}")
    channels = x.shape[1]
    if groups < 1 or channels % groups:
        raise ValueError(f"num_groups must divide the {channels} channels, got {groups}")
    if eps < 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    if weight is not None:
        _check_parameter(weight, "weight", channels)
    if bias is not None:
        _check_parameter(bias, "bias", channels)
    if slopes is not None:
        _check_parameter(slopes, "negative_slope", 1 if slopes.numel() == 1 else channels)


def check_statistics(x: Tensor, mean: Tensor, rstd: Tensor) -> int:
    """Return the number of groups."""
    if mean.ndim != 2:
        raise ValueError(f"mean must be (N, groups), got {tuple(mean.shape)}")
    shape = *x.shape[:1], mean.shape[1]
    check_tensor(mean, "mean", shape, torch.float64)
    check_tensor(rstd, "rstd", shape, torch.float64)
    return shape[-1]


def _check_parameter(tensor: Tensor, name: str, size: int) -> None:
    if tensor.shape != (size,) or tensor.dtype not in FLOATS:
        raise ValueError(
            f"{name} must be a float tensor of shape ({size},), got {tuple(tensor.shape)} "
            f"{tensor.dtype}"
        )
