"""NumPy's .npy and .npz files."""

import math
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from hpkern.data.volumes.formats.stored import (
    Kind,
    Stored,
    check_numbers,
    check_size,
    checked_affine,
    volume_shape,
)

KEYS = {
    "image": ("vol", "image", "img", "data", "arr_0"),
    "labels": ("seg", "label", "labels", "mask"),
}

# The thesis's and VoxelMorph's arrays are all this crop of FreeSurfer's LIA grid.
_FREESURFER_SHAPE = (160, 192, 224)
_FREESURFER_AFFINE = ((-1, 0, 0, 80), (0, 0, 1, -112), (0, -1, 0, 96), (0, 0, 0, 1))


def read_npy(path: Path, kind: Kind, item: int | None) -> Stored:
    with path.open("rb") as file:
        return place_array(_read_array(file))


def read_npz(path: Path, kind: Kind, item: int | None) -> Stored:
    present = archive_keys(path)
    known = [key for key in KEYS[kind] if key in present]
    if not known and len(present) != 1:
        raise ValueError(f"expected an array named one of {KEYS[kind]}, got {present}")
    affine = _read_archived(path, "affine") if "affine" in present else None
    return place_array(_read_archived(path, (known or present)[0]), affine)


def place_array(values: np.ndarray, affine: np.ndarray | None = None) -> Stored:
    """A bare array as a volume. Without an affine it gets voxels of 1 mm."""
    while values.ndim > 3 and values.shape[0] == 1:  # channels come first in saved tensors
        values = values[0]
    values = values.reshape(volume_shape(values.shape, values.dtype))
    if affine is None:
        affine = np.array(_FREESURFER_AFFINE) if values.shape == _FREESURFER_SHAPE else np.eye(4)
    return Stored(values, checked_affine(affine))


def archive_keys(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def _read_archived(path: Path, key: str) -> np.ndarray:
    with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as file:
        return _read_array(file)


def _read_array(file: IO[bytes]) -> np.ndarray:
    """An .npy stream, whose size is checked before it is read."""
    npy = np.lib.format
    try:
        is_version_1 = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
    except ValueError as error:
        raise EOFError(error) from error
    check_numbers(dtype)
    check_size(shape)
    wanted = math.prod(shape) * dtype.itemsize
    if len(data := file.read(wanted)) < wanted:
        raise EOFError(f"expected {wanted} bytes, got {len(data)}")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
