"""What a back end supplies for class activation maps. csrc/cam/kernels.h gives the shapes.

CPU     csrc/cam/cpu_sum.cpp and cpu_render.cpp
CUDA    csrc/cam/cuda_sum.cu and cuda_render.cu
Triton  triton/__init__.py
"""

from typing import Protocol

from torch import Tensor

from hpkern._runtime.backends import Kernels


class Primitives(Protocol):
    """Each one starts from the features: on a GPU, a second call would cost more than the kernels.

    `partials` is room for the extrema of each chunk of a large map, or None for small maps.
    """

    def weighted_sum(self, features: Tensor, weights: Tensor, raw: Tensor, /) -> None:
        """Write the raw maps."""

    def maps(
        self, features: Tensor, weights: Tensor, raw: Tensor, partials: Tensor | None,
        maps: Tensor, blank: Tensor | None, relu: bool, normalize: bool, /,
    ) -> None:  # fmt: skip
        """Write the raw maps, and from them minmax(resize(relu(raw)))."""

    def overlays(
        self, features: Tensor, weights: Tensor, raw: Tensor, partials: Tensor | None,
        images: Tensor, table: Tensor, overlays: Tensor, alpha: float, /,
    ) -> None:  # fmt: skip
        """Write the raw maps, and blend the finished maps' colours into the images."""


KERNELS = Kernels[Primitives]("cam", ("cpu", "cuda", "triton"))
