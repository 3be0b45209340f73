"""What a back end supplies for block PCA. csrc/bpca/kernels.h gives each one's shapes and formula.

CPU     csrc/bpca/cpu_sums.cpp (moments, correlate), cpu_maps.cpp (project, expand), and
        cpu_solver.cpp
CUDA    csrc/bpca/cuda_sums.cu, cuda_maps.cu and cuda_solver.cu, likewise
Triton  triton/__init__.py
"""

from typing import Any, Protocol

from torch import Tensor

from hpkern._runtime.backends import Kernels

Blocks = Any
"""From `BlockLayout.blocks`: a strided view for a GPU, a volume and its windows for the CPU."""


class Solver(Protocol):
    """The steps on small matrices. algebra.py stands in where a window is too large for them."""

    def solve(self, sums: Tensor, mean: Tensor, components: Tensor, spectrum: Tensor, /) -> None:
        """From the moments to each group's basis."""

    def update(
        self, moments: Tensor, mean: Tensor, components: Tensor, covariance: Tensor, steps: Tensor,
        momentum: float, /,
    ) -> None:  # fmt: skip
        """Move running statistics towards a step's moments."""

    def solve_backward(
        self, sums: Tensor, spectrum: Tensor, j: int, count: int, grad_mean: Tensor | None,
        grad_vector: Tensor | None, eigvec_grad: Tensor, offset: Tensor, /,
    ) -> None:  # fmt: skip
        """From `correlate`'s sums to the two vectors with which `expand` gives the gradient."""


class Primitives(Solver, Protocol):
    """Each pass reads the volume once, for the one component `j`."""

    def moments(
        self, x: Blocks, sums: Tensor, shared: bool, y: Tensor | None, mean: Tensor | None,
        components: Tensor | None, j: int, /,
    ) -> None:  # fmt: skip
        """Sum the blocks and their outer products. Given `y`, also `project`."""

    def project(
        self, x: Blocks, y: Tensor, mean: Tensor | None, components: Tensor, j: int, /
    ) -> None:
        """Write each centred block's score on the component."""

    def correlate(
        self, x: Blocks, g: Tensor, sums: Tensor, y: Tensor | None, mean: Tensor | None,
        components: Tensor | None, j: int, /,
    ) -> None:  # fmt: skip
        """Sum the centred blocks, plain and weighted by `g`. Given `y`, also `project`."""

    def expand(
        self, out: Blocks, g: Tensor, components: Tensor, j: int, offset: Tensor | None,
        x: Blocks | None, mean: Tensor | None, eigvec_grad: Tensor | None, /,
    ) -> None:  # fmt: skip
        """Write the blocks g·v + offset. Given `x`, add the gradient through the eigenvector."""


KERNELS = Kernels[Primitives]("bpca", ("cpu", "cuda", "triton"))
