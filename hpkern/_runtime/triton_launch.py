"""The one place where Triton kernels are launched; the tests compile them from here as well."""

from typing import Any

import torch
from torch import Tensor

from hpkern._runtime import torch_compat


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *others: Any, **options: Any) -> None:
    """Run a kernel on the device of its first argument, in that device's current stream."""
    index = first.get_device()  # -1 for the interpreter's CPU tensors
    if index < 0 or index == torch_compat.current_cuda_device():
        kernel[grid](first, *others, **options)
    else:
        with torch.cuda.device(index):
            kernel[grid](first, *others, **options)
