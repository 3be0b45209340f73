"""What a back end supplies for the norm. csrc/norm/kernels.h gives the shapes and layouts.

CPU     csrc/norm/cpu_forward.cpp and cpu_backward.cpp
Triton  triton/__init__.py
"""

from typing import Protocol

from torch import Tensor

from hpkern._runtime.backends import Kernels

Parameters = tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, float]
"""mean, rstd, weight, bias, PReLU's slopes, and the slope that holds if there are none."""


class Primitives(Protocol):
    """Each takes both of its passes over a group at once, so that it can keep the group cached."""

    def forward(
        self, x: Tensor, y: Tensor, parameters: Parameters, eps: float, channels_last: bool, /
    ) -> None:
        """Write the mean and rstd of `parameters`, then `apply` them."""

    def apply(self, x: Tensor, y: Tensor, parameters: Parameters, channels_last: bool, /) -> None:
        """Write y, which may be x."""

    def backward(
        self, x: Tensor, grad: Tensor, parameters: Parameters, grad_x: Tensor | None,
        grad_weight: Tensor | None, grad_bias: Tensor | None, grad_slopes: Tensor | None,
        channels_last: bool, /,
    ) -> None:  # fmt: skip
        """Write the gradients that are not None."""


KERNELS = Kernels[Primitives]("norm", ("cpu", "triton"))
