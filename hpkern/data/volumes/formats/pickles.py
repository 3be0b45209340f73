"""Pickled tuples of NumPy arrays, which are read without running code from the file."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from hpkern.data.volumes.formats.arrays import place_array
from hpkern.data.volumes.formats.stored import Kind, Stored, check_numbers

MAX_PICKLE_BYTES = 2**32

# The thesis's pickles all hold this crop of FreeSurfer's LIA grid.
_THESIS_SHAPE = (160, 192, 224)
_THESIS_AFFINE = np.array([[-1, 0, 0, 80], [0, 0, 1, -112], [0, -1, 0, 96], [0, 0, 0, 1]])


def read(path: Path, kind: Kind, item: int | None) -> Stored:
    """Without `item`, the file holds (image) or (image, labels)."""
    arrays = read_pickle(path)
    if item is None:
        if len(arrays) > 2:
            raise ValueError(f"it holds {len(arrays)} arrays; save the one you mean by itself")
        item = len(arrays) - 1 if kind == "labels" else 0
    if item >= len(arrays):
        raise ValueError(f"expected at least {item + 1} arrays, got {len(arrays)}")
    is_thesis = arrays[item].squeeze().shape == _THESIS_SHAPE
    return place_array(arrays[item], _THESIS_AFFINE if is_thesis else None)


def read_pickle(path: Path) -> list[np.ndarray]:
    """The arrays of a pickled tuple. Nothing that the file names is imported or called."""
    if (size := path.stat().st_size) > MAX_PICKLE_BYTES:
        raise ValueError(f"its {size:,} bytes are past the limit of {MAX_PICKLE_BYTES:,}")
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
