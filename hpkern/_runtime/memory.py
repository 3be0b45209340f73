"""Allocating the tensors that kernels fill."""

from torch import Tensor

from hpkern._runtime import native

_HUGE_PAGES_FROM = 4 << 20  # bytes; NumPy's threshold for the same advice

# Unbound, since a subclass such as MONAI's MetaTensor overrides the method with another signature.
new_empty = Tensor.new_empty


def with_huge_pages(fresh: Tensor) -> Tensor:
    """Ask for huge pages under a new CPU tensor: 4 KiB page faults cost more than the kernels."""
    if fresh.is_cpu and fresh.nbytes >= _HUGE_PAGES_FROM:
        native.extension("cpu").advise_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh
