"""What a back end supplies for convolution. The CPU's is csrc/conv/cpu_convolve.cpp.

There are no GPU kernels: cuDNN's tensor-core convolutions are the better ones there.
"""

from typing import Protocol

from torch import Tensor

from hpkern._runtime.backends import Kernels


class Primitives(Protocol):
    def convolve(
        self, source: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor | None,
        partner: Tensor | None, grad_weight: Tensor | None,
        geometry: tuple[tuple[int, ...], tuple[int, ...], bool], /,
    ) -> None:  # fmt: skip
        """Convolve `source` into `target`, and find the weight's gradient of target · partner.

        `geometry` is (stride, padding, transposed). csrc/conv/kernels.h gives the shapes.
        """


KERNELS = Kernels[Primitives]("conv", ("cpu",))
