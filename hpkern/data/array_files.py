"""Reading NumPy arrays from .pkl, .npz and .npy files without running code from them."""

import math
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from hpkern.data.grids import MOST_VOXELS, by

MOST_PICKLE_BYTES = 2**32


def check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_VOXELS:
        raise ValueError(f"its {by(shape)} voxels are past the limit of {MOST_VOXELS:,}")


def check_numbers(dtype: np.dtype) -> None:
    if dtype.kind not in "biuf":
        raise ValueError(f"expected one real number a voxel, got {dtype}")


def read_pickle(path: Path) -> list[np.ndarray]:
    """The arrays of a pickled tuple. Nothing that the file names is imported or called."""
    if (size := path.stat().st_size) > MOST_PICKLE_BYTES:
        raise ValueError(f"its {size:,} bytes are past the limit of {MOST_PICKLE_BYTES:,}")
    with path.open("rb") as file:
        try:
            content = _ArrayUnpickler(file, encoding="latin1").load()
        except (pickle.UnpicklingError, EOFError, TypeError, AttributeError, LookupError) as error:
            raise ValueError(f"it is truncated, or not a pickle of arrays ({error})") from error
    items = content if isinstance(content, tuple | list) else [content]
    if not all(isinstance(each, _Array) and hasattr(each, "values") for each in items):
        kinds = ("array" if isinstance(each, _Array) else type(each).__name__ for each in items[:5])
        raise ValueError(f"expected a tuple of arrays, got {', '.join(kinds)}")
    return [each.values for each in items]


def archive_keys(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def read_archived(path: Path, key: str) -> np.ndarray:
    with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as file:
        return read_array(file)


def read_array(file: IO[bytes]) -> np.ndarray:
    """An .npy stream, whose size is checked before it is read."""
    npy = np.lib.format
    try:
        old = npy.read_magic(file) == (1, 0)
        shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(
            file
        )
    except ValueError as error:
        raise EOFError(error) from error
    check_numbers(dtype)
    check_size(shape)
    wanted = math.prod(shape) * dtype.itemsize
    if len(data := file.read(wanted)) < wanted:
        raise EOFError(f"expected {wanted} bytes, got {len(data)}")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


# NumPy's own constructors would let a file build arrays of object pointers from raw bytes.
# These stand-ins accept what NumPy writes, and only ever make arrays of numbers.


class _DType:
    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(str(code))
        check_numbers(self.dtype)

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: object) -> None:
        self.values: np.ndarray

    def __setstate__(self, state: tuple) -> None:
        _, shape, dtype, fortran, data = state
        data = _latin1(data) if isinstance(data, str) else data
        self.values = _from_buffer(data, dtype, shape, "F" if fortran else "C").values


def _from_buffer(data: bytes, dtype: _DType, shape: tuple, order: Any, axes: Any = None) -> _Array:
    array, flat = _Array(), np.frombuffer(data, dtype.dtype)
    permuted = axes is not None
    array.values = (
        flat.reshape(shape).transpose(axes) if permuted else flat.reshape(shape, order=order)
    )
    return array


def _latin1(text: str, *_: object) -> bytes:
    return text.encode("latin1")


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module.partition(".")[0], name:
            case "numpy", "ndarray" | "_reconstruct":
                return _Array
            case "numpy", "dtype":
                return _DType
            case "numpy", "_frombuffer":
                return _from_buffer
            case "_codecs", "encode":
                return _latin1
        raise ValueError(f"it holds {module}.{name}, but only NumPy arrays are loaded")
