"""CPU kernels that are no operators: they stand in for a few steps of PyTorch, where they can."""

import torch
from torch import Tensor

from hpkern._runtime import backends
from hpkern._runtime.library import is_plain, is_traced


def may_run_natively(x: Tensor) -> bool:
    """Whether it has values in the CPU's memory, and nothing needs to see the steps taken on it."""
    if not x.is_cpu or is_traced():
        return False
    if type(x) is not Tensor and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__:
        x = x.as_subclass(Tensor)  # such as MONAI's, which only add attributes
    return (
        is_plain(x)
        and not (x.requires_grad and torch.is_grad_enabled())
        and backends.requested(x.device) in ("auto", "cpu")
        and x.numel() > 0
    )
