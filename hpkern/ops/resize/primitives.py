"""What a back end supplies for `resize_argmax`. csrc/resize/kernels.h gives the shapes.

CPU     csrc/resize/cpu_winners.cpp, cpu_labels.cpp
Triton  triton/__init__.py
"""

from typing import Protocol

from torch import Tensor

from hpkern._runtime.backends import Kernels


class Primitives(Protocol):
    def find_winners(self, scores: Tensor, winners: Tensor, /) -> None:
        """Write each voxel's best class, or NaN if its best score is +inf or NaN."""

    def find_labels(
        self, scores: Tensor, winners: Tensor | None, labels: Tensor, start: int, depth: int,
        out_start: int, out_depth: int, /,
    ) -> None:  # fmt: skip
        """Write the labels, without interpolating between voxels whose winners are equal."""


KERNELS = Kernels[Primitives]("resize", ("cpu", "triton"))
