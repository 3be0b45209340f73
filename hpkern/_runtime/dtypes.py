"""The float types that kernels take."""

import torch

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

_DEVICES_WITHOUT_FLOAT64 = ("mps",)  # Apple's GPUs


def real_dtype(*operands: torch.dtype | torch.Tensor | None) -> torch.dtype:
    """The type of the arithmetic, `Real` of csrc/common/tensor.h: float64 if any operand has it."""
    for each in operands:
        if (each.dtype if isinstance(each, torch.Tensor) else each) == torch.float64:
            return torch.float64
    return torch.float32


def widest_dtype(device: torch.device) -> torch.dtype:
    """The most precise float type that a device has."""
    return torch.float32 if device.type in _DEVICES_WITHOUT_FLOAT64 else torch.float64
