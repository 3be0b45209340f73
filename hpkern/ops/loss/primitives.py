"""What a back end supplies for the loss. csrc/loss/kernels.h gives the shapes and formulas.

CPU     csrc/loss/cpu.cpp
Triton  triton/__init__.py
"""

from typing import Protocol

from torch import Tensor

from hpkern._runtime.backends import Kernels


class Primitives(Protocol):
    """Each reads the logits once, and keeps their softmax only in registers or the cache."""

    def class_sums(
        self, logits: Tensor, labels: Tensor, sums: Tensor, ignore_index: int | None, squared: bool,
        channels_last: bool, /,
    ) -> None:  # fmt: skip
        """Write `reference.class_sums`. A label out of range makes its sample's counts NaN."""

    def backward(
        self, logits: Tensor, labels: Tensor, grad_sums: Tensor, grad_logits: Tensor,
        ignore_index: int | None, squared: bool, channels_last: bool, /,
    ) -> None:  # fmt: skip
        """From the gradient of the sums to that of the logits."""


KERNELS = Kernels[Primitives]("loss", ("cpu", "triton"))
