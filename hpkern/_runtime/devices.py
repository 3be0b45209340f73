"""Which device tensors are on, and how much it can do at once."""

import functools

import torch
from torch import Tensor


def common_device(first: Tensor, *others: Tensor | None) -> torch.device:
    device = first.device
    for tensor in others:
        if tensor is not None and tensor.device != device:
            raise RuntimeError(f"expected tensors on one device, got {device} and {tensor.device}")
    return device


def workers(device: torch.device) -> int:
    """CPU threads, or a GPU's multiprocessors."""
    if device.type == "cuda":
        return multiprocessors(device.index)
    return torch.get_num_threads()  # never cached: a forked DataLoader worker has only one


@functools.cache
def multiprocessors(index: int) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count
