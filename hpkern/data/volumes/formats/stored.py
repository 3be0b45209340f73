"""What a format's reader returns, and the checks that every reader makes."""

import math
from typing import Literal, NamedTuple

import numpy as np
from nibabel import Nifti1Header

from hpkern.data.volumes.grid import MAX_VOXELS, format_shape

Kind = Literal["image", "labels"]
"""Which of the two is wanted from a file that can hold both."""


class Stored(NamedTuple):
    values: np.ndarray
    """(D, H, W), in the file's own type."""
    affine: np.ndarray
    """From indices to RAS millimetres."""
    header: Nifti1Header | None = None


def check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_VOXELS:
        raise ValueError(f"its {format_shape(shape)} voxels are past the limit of {MAX_VOXELS:,}")


def check_numbers(dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        raise ValueError(f"expected one real number a voxel, got {dtype}")


def volume_shape(shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    """The three sizes of a stored array. Call it with a file's header, before reading voxels."""
    check_numbers(dtype)
    if len(shape) < 2 or min(shape) < 1:
        raise ValueError(f"expected a 3D volume, got the shape {shape}")
    if (count := int(np.prod(shape[3:]))) > 1:
        raise ValueError(
            f"expected one 3D volume, got {count} in the {len(shape)}D shape "
            f"{format_shape(shape)}; save the one you want by itself"
        )
    check_size(shape)
    return (*shape, 1)[:3]


def checked_affine(affine: np.ndarray) -> np.ndarray:
    affine = affine.astype(np.float64)
    usable = (
        affine.shape == (4, 4) and np.isfinite(affine).all() and affine[3].tolist() == [0, 0, 0, 1]
    )
    if not usable or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise ValueError(f"its affine does not place voxels in 3D space: {affine.tolist()}")
    return affine
