"""The float types that kernels take."""

import torch

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

_DEVICES_WITHOUT_FLOAT64 = ("mps",)  # Apple's GPUs


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are computed: `Real` of csrc/common/tensor.h."""
    return dtype if dtype == torch.float64 else torch.float32


def widest_dtype(device: torch.device) -> torch.dtype:
    """The most precise float type that a device has."""
    return torch.float32 if device.type in _DEVICES_WITHOUT_FLOAT64 else torch.float64
