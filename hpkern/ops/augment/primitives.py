"""What a back end supplies for augmentation. csrc/augment/kernels.h gives the shapes and types.

CPU     csrc/augment/cpu_reorient.cpp, cpu_warp.cpp and cpu_degrade.cpp
"""

from typing import Protocol

from torch import Tensor

from hpkern._runtime.backends import Kernels


class Primitives(Protocol):
    """Each writes the result of its namesake in reference.py."""

    def reorient(self, source: Tensor, out: Tensor, orientations: Tensor, /) -> None: ...

    def warp(
        self, images: Tensor, colours: Tensor, nearest: Tensor | None, orientations: Tensor,
        zoom: Tensor, knots: Tensor, strength: Tensor, sigma: Tensor, /,
    ) -> None: ...  # fmt: skip

    def degrade(
        self, colours: Tensor, out: Tensor, brightness: Tensor | None, contrast: Tensor | None,
        noise: Tensor, blur: Tensor, seeds: Tensor, /,
    ) -> None: ...  # fmt: skip


KERNELS = Kernels[Primitives]("augment", ("cpu",))
