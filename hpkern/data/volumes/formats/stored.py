"""What a format's reader returns, and the checks that every reader makes."""

import math
from typing import Literal, NamedTuple

import numpy as np
from nibabel import Nifti1Header, affines

from hpkern.data.volumes.grid import MAX_VOXELS, format_shape

Kind = Literal["image", "labels"]
"""Which of the two is wanted from a file that can hold both."""


class Stored(NamedTuple):
    values: np.ndarray
    """(D, H, W), or (C, D, H, W) for several channels, in the file's own type."""
    affine: np.ndarray
    """From indices to RAS millimetres."""
    header: Nifti1Header | None = None


def check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_VOXELS:
        raise ValueError(f"its {format_shape(shape)} voxels are past the limit of {MAX_VOXELS:,}")


def check_numbers(dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        raise ValueError(f"expected one real number a voxel, got {dtype}")


def channels_first(values: np.ndarray) -> np.ndarray:
    """The values of `Stored`, from an array whose axes after the third are channels."""
    check_numbers(values.dtype)
    if values.ndim < 2 or not values.size:
        raise ValueError(f"expected a 3D volume, got the shape {values.shape}")
    grid_shape = (*values.shape, 1)[:3]
    if values.size == math.prod(grid_shape):
        return values.reshape(grid_shape)
    return np.moveaxis(values.reshape(*grid_shape, -1), -1, 0)


def without_orientation(stored: Stored) -> Stored:
    """Mark the affine as a stand-in, with the header by which NIfTI says so."""
    header = Nifti1Header()  # its qform_code and sform_code are 0
    header["pixdim"][1:4] = affines.voxel_sizes(stored.affine)
    return stored._replace(header=header)


def checked_affine(affine: np.ndarray) -> np.ndarray:
    affine = affine.astype(np.float64)
    usable = (
        affine.shape == (4, 4) and np.isfinite(affine).all() and affine[3].tolist() == [0, 0, 0, 1]
    )
    if not usable or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise ValueError(f"its affine does not place voxels in 3D space: {affine.tolist()}")
    return affine
