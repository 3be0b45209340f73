"""The float types that kernels take."""

import torch

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are computed: `Real` of csrc/common/tensor.h."""
    return dtype if dtype == torch.float64 else torch.float32
