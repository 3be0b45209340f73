"""How much a device can do at once."""

import functools

import torch


def workers(device: torch.device) -> int:
    """CPU threads, or a GPU's multiprocessors."""
    if device.type == "cuda":
        return multiprocessors(device.index)
    return torch.get_num_threads()  # Never cached: a forked DataLoader worker has only one.


@functools.cache
def multiprocessors(index: int) -> int:
    return torch.cuda.get_device_properties(index).multi_processor_count
