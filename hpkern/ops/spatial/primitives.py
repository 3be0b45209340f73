"""What a back end supplies. csrc/spatial/kernels.h gives each one's shapes and formula.

CPU     csrc/spatial/cpu_warp.cpp, cpu_smooth.cpp, cpu_ncc.cpp and cpu_histogram.cpp
Triton  triton/warp.py, filters.py and histogram.py
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from hpkern._runtime.backends import Kernels


class Primitives(Protocol):
    """Tensors are contiguous and not empty, but the samples of a `volume` may share their memory.

    A `padding` is an index into `checks.PADDINGS`.
    """

    def sample(
        self, volume: Tensor, field: Tensor | None, affine: Tensor | None, out: Tensor,
        padding: int, fill: float, add_field: bool, /,
    ) -> None:  # fmt: skip
        """Interpolate linearly at affine · (x + field)."""

    def sample_nearest(
        self, volume: Tensor, field: Tensor | None, affine: Tensor | None, out: Tensor,
        padding: int, fill: Tensor, /,
    ) -> None:  # fmt: skip
        """Copy the voxel nearest to each of those positions."""

    def position_gradient(
        self, grad: Tensor, volume: Tensor, field: Tensor | None, affine: Tensor | None,
        out: Tensor, padding: int, add_field: bool, /,
    ) -> None:  # fmt: skip
        """Write the gradient of `sample` with respect to the positions."""

    def scatter(
        self, grad: Tensor, field: Tensor | None, affine: Tensor | None, total: Tensor,
        padding: int, /,
    ) -> None:  # fmt: skip
        """Add its gradient with respect to the volume to `total`, with the same bits each time."""

    def smooth(
        self, volume: Tensor, out: Tensor, sigma: Sequence[float], radius: Sequence[int], /
    ) -> None:
        """Filter with a Gaussian, reflecting at the faces."""

    def ncc(
        self, first: Tensor, second: Tensor, weight: Tensor | None, row_sums: Tensor,
        coefficients: Tensor | None, radius: Sequence[int], eps: float, /,
    ) -> None:  # fmt: skip
        """Sum the windows' squared correlations, and write what their gradients need."""

    def ncc_gradient(
        self, own: Tensor, other: Tensor, r: Tensor, s: Tensor, offset: Tensor, scale: Tensor,
        out: Tensor, radius: Sequence[int], /,
    ) -> None:  # fmt: skip
        """From three of those coefficients to the gradient with respect to `own`."""

    def histogram(
        self, first: Tensor, second: Tensor, weight: Tensor | None, out: Tensor, /
    ) -> None:
        """Write the joint histogram of each run of voxels."""

    def histogram_gradient(
        self, grad: Tensor, first: Tensor, second: Tensor, weight: Tensor | None, out: Tensor, /
    ) -> None:
        """Write its gradient with respect to `first`."""


KERNELS = Kernels[Primitives]("spatial", ("cpu", "triton"))
