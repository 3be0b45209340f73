"""Where a volume's voxels lie in space."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from nibabel import Nifti1Header, affines, orientations

MAX_VOXELS = 1024**3

# Headers hold float32, and tools round them differently.
_POSITION_TOLERANCE = 0.02  # voxels


@dataclass(frozen=True, eq=False)
class Grid:
    """A shape, and the 4×4 affine from voxel indices to RAS millimetres."""

    shape: tuple[int, ...]
    affine: np.ndarray
    header: Nifti1Header | None = field(default=None, repr=False)
    """The header of the NIfTI file that this grid came from, so that results are placed alike."""

    @property
    def is_oriented(self) -> bool:
        """False for the grid of a file that does not say which way its axes point."""
        return is_oriented(self.header)

    @property
    def spacing(self) -> tuple[float, ...]:
        return tuple(affines.voxel_sizes(self.affine).tolist())

    @property
    def extent(self) -> np.ndarray:
        """The lengths of its sides in millimetres."""
        return np.multiply(self.shape, self.spacing)

    @property
    def centre(self) -> np.ndarray:
        return affines.apply_affine(self.affine, (np.array(self.shape) - 1) / 2)

    def matches(self, other: "Grid") -> bool:
        """Whether equal indices mean the same place in both grids."""
        drift = np.abs(np.linalg.solve(self.affine, other.affine) - np.eye(4))
        return self.shape == other.shape and (drift @ [*self.shape, 1]).max() < _POSITION_TOLERANCE

    def canonical(self) -> "Grid":
        """The same voxels, with the axes swapped and flipped to point nearest to R, A and S."""
        orientation = orientations.io_orientation(self.affine)
        shape = tuple(self.shape[axis] for axis in np.argsort(orientation[:, 0]))
        return Grid(shape, self.affine @ orientations.inv_ornt_aff(orientation, self.shape))

    def with_spacing(self, spacing: Sequence[float]) -> "Grid":
        """The same axes and centre, covered by voxels of another size."""
        if len(spacing) != 3 or not all(0 < each < np.inf for each in spacing):
            raise ValueError(f"spacing must be three positive numbers, got {spacing}")
        steps = np.divide(spacing, self.spacing)
        steps[np.abs(steps - 1) < 1e-4] = 1
        old = np.array(self.shape)
        new = np.ceil(old / steps - 1e-3).clip(min=1)
        shift = (old - 1) / 2 - steps * (new - 1) / 2
        return Grid(tuple(map(int, new)), self.affine @ affines.from_matvec(np.diag(steps), shift))

    def with_shape(self, shape: Sequence[int]) -> "Grid":
        """Cropped or padded by whole voxels, evenly on both sides."""
        shift = -((np.array(shape) - self.shape) // 2)
        return Grid(tuple(map(int, shape)), self.affine @ affines.from_matvec(np.eye(3), shift))

    def __str__(self) -> str:
        spacing = "×".join(f"{each:.4g}" for each in self.spacing)
        if not self.is_oriented:
            return f"{format_shape(self.shape)} voxels of {spacing} mm, with no orientation"
        axes = "".join(orientations.aff2axcodes(self.affine))
        origin = ", ".join(f"{each:.6g}" for each in self.affine[:3, 3])
        return f"{format_shape(self.shape)} voxels of {spacing} mm, {axes}, from ({origin})"


def is_oriented(header: Nifti1Header | None) -> bool:
    return header is None or bool(header["qform_code"] > 0 or header["sform_code"] > 0)


def format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))
