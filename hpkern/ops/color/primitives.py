"""What a back end supplies for the colour maps. csrc/color/kernels.h gives the shapes and types.

CPU     csrc/color/cpu_jitter.cpp, cpu_spaces.cpp, cpu_gamut.cpp and cpu_bytes.cpp
CUDA    csrc/color/cuda.cu
Triton  triton/__init__.py
"""

from typing import Protocol

from torch import Tensor

from hpkern._runtime.backends import Kernels

Floats = tuple[float, ...]
"""The fields of a struct in csrc/color/math.h, which reach a kernel by value."""


class Primitives(Protocol):
    """The maps that every back end has. They clear `in_range` on a float that is no colour."""

    def log_affine(
        self, images: Tensor, out: Tensor, in_range: Tensor | None, alpha: Tensor | None,
        beta: Tensor | None, matrix: Tensor | None, bound: Tensor | None, gamuts: Tensor | None,
        space: Floats, scaling: Floats, /,
    ) -> None:  # fmt: skip
        """Jitter the stains by `alpha` and `beta`, or else change them by the other three."""

    def log_affine_backward(
        self, images: Tensor, grad_out: Tensor, grad_images: Tensor | None, partials: Tensor,
        alpha: Tensor, beta: Tensor, space: Floats, scaling: Floats, tile: int, /,
    ) -> None:  # fmt: skip
        """The images' gradient, and each tile's share of alpha's and beta's."""

    def hsv(
        self, images: Tensor, out: Tensor, in_range: Tensor | None, hue: Tensor,
        saturation: Tensor, scaling: Floats, /,
    ) -> None:  # fmt: skip
        """Shift the hue and change the saturation."""


class CpuPrimitives(Protocol):
    """The steps that only the CPU has. Each writes the result of its namesake in reference.py."""

    def separate_stains(
        self, images: Tensor, out: Tensor, in_range: Tensor | None, space: Floats, /
    ) -> None: ...

    def combine_stains(self, amounts: Tensor, out: Tensor, space: Floats, /) -> None: ...

    def rgb_to_lab(self, images: Tensor, out: Tensor, /) -> None: ...

    def lab_affine(
        self, images: Tensor, out: Tensor, gain: Tensor, shift: Tensor, gamuts: Tensor, /
    ) -> None: ...

    def gamut_weights(self, images: Tensor, out: Tensor, gamuts: Tensor, /) -> None: ...

    def gamut_counts(self, images: Tensor, out: Tensor, gamuts: Tensor, /) -> None: ...

    def gamut_blend(
        self, images: Tensor, out: Tensor, colours: Tensor, gamuts: Tensor, /
    ) -> None: ...

    def look_up(self, images: Tensor, out: Tensor, table: Tensor, /) -> None: ...

    def replace_colours(self, images: Tensor, out: Tensor, colours: Tensor, /) -> None: ...


KERNELS = Kernels[Primitives]("color", ("cpu", "cuda", "triton"))
CPU_KERNELS = Kernels[CpuPrimitives]("color", ("cpu",), name="color spaces")
