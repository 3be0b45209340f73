"""Checks that several operations make of their tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor


def check_tensor(
    tensor: Tensor | None, name: str, shape: Sequence[int], dtype: torch.dtype
) -> None:
    """Raise unless the tensor is None, or has this shape and dtype."""
    if tensor is not None and (tensor.shape != tuple(shape) or tensor.dtype != dtype):
        raise ValueError(
            f"{name} must be {tuple(shape)} {dtype}, got {tuple(tensor.shape)} {tensor.dtype}"
        )


def common_device(first: Tensor, *others: Tensor | None) -> torch.device:
    """The device that all the tensors are on. Raises if there is none."""
    device = first.device
    for tensor in others:
        if tensor is not None and tensor.device != device:
            raise RuntimeError(f"expected tensors on one device, got {device} and {tensor.device}")
    return device
