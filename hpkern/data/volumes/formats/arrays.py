"""NumPy's .npy and .npz files."""

import math
import tokenize
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from hpkern.data.volumes.formats.stored import (
    Kind,
    Stored,
    channels_first,
    check_numbers,
    check_size,
    checked_affine,
    without_orientation,
)
from hpkern.data.volumes.grid import format_shape, is_oriented

KEYS = {
    "image": ("vol", "image", "img", "data", "arr_0"),
    "labels": ("seg", "label", "labels", "mask"),
}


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


def write_npy(path: Path, stored: Stored) -> None:
    with path.open("wb") as file:
        np.save(file, stored.values)


def write_npz(path: Path, stored: Stored) -> None:
    key = KEYS["image" if stored.values.dtype.kind == "f" else "labels"][0]
    arrays: dict[str, Any] = {key: stored.values}
    if is_oriented(stored.header):
        arrays["affine"] = stored.affine
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def place_array(values: np.ndarray, affine: np.ndarray | None = None) -> Stored:
    """A bare array as a volume. Without an affine it has voxels of 1 mm, and no orientation."""
    while values.ndim > 3 and values.shape[0] == 1:  # channels come first in saved tensors
        values = values[0]
    if math.prod(values.shape[3:]) > 1:
        raise ValueError(
            f"a bare array of {format_shape(values.shape)} does not say which axis holds the "
            "channels; save it as a 4D NIfTI file, or each channel by itself"
        )
    if affine is None:
        return without_orientation(Stored(channels_first(values), np.eye(4)))
    return Stored(channels_first(values), checked_affine(affine))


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
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise EOFError(error) from error
    check_numbers(dtype)
    check_size(shape)
    wanted = math.prod(shape) * dtype.itemsize
    if len(data := file.read(wanted)) < wanted:
        raise EOFError(f"expected {wanted} bytes, got {len(data)}")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
