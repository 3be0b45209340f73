"""Reading and writing 3D images and label maps."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from hpkern._files import check_suffix
from hpkern.data.volumes.formats import WRITTEN_SUFFIXES, format_of, nifti
from hpkern.data.volumes.formats.stored import Kind, Stored
from hpkern.data.volumes.grid import Grid
from hpkern.data.volumes.volume import Volume

_DAMAGE_ERRORS = (EOFError, zlib.error, zipfile.BadZipFile, *nifti.DAMAGE_ERRORS)
_OTHER_ERRORS = (OSError, ValueError, OverflowError, *nifti.HEADER_ERRORS)


def read_volume(path: str | Path, item: int | None = None) -> Volume:
    """A 3D image as float32, in the file's own units and axis order.

    NaN, which tools write where they have no data, becomes 0, or the lowest value if that is
    negative. `item` picks an array of a .pkl file that holds a pair of cases.
    """
    with errors_naming(path):
        values, affine, header = _read(Path(path), "image", item)
        with np.errstate(over="ignore"):
            values = np.require(values, np.float32, ["C", "W"])
        if not np.isfinite(values).all():
            missing = np.isnan(values)
            if infinite := np.isinf(values).sum():
                raise ValueError(f"{infinite} of its values are infinite")
            if missing.all():
                raise ValueError("all its values are NaN")
            values[missing] = min(0, np.nanmin(values))
        return Volume(torch.from_numpy(values), affine, header)


def read_labels(
    path: str | Path, item: int | None = None, image: tuple[Path, Grid] | None = None
) -> Volume:
    """A label map with the file's own ids, as uint8 if they fit and as int32 otherwise.

    `item` picks an array of a .pkl file that holds a pair of cases. Given the file and
    grid of the `image` that they label, they must lie on that grid.
    """
    with errors_naming(path):
        values, affine, header = _read(Path(path), "labels", item)
        if values.dtype.kind == "f":
            whole = np.rint(values)
            if not (close := np.abs(values - whole) < 1e-3).all():
                raise ValueError(f"labels must be whole numbers, got {values[~close][0]:.6g}")
            values = whole
        low, high = int(values.min()), int(values.max())
        if low < 0 or high >= 2**31:
            raise ValueError(f"labels must lie between 0 and 2³¹ - 1, got {low} to {high}")
        values = np.require(values, np.uint8 if high < 256 else np.int32, ["C", "W"])
    labels = Volume(torch.from_numpy(values), affine, header)
    if image is None:
        return labels
    image_path, grid = image
    if not grid.matches(labels.grid):
        raise ValueError(
            f"the labels {path} and the image {image_path} are on different grids: "
            f"{labels.grid} against {grid}"
        )
    return Volume(labels.values, grid.affine, grid.header)


def check_not_blank(path: Path, image: Volume) -> None:
    low, high = image.values.aminmax()
    if low == high:
        raise ValueError(f"the image {path} is blank: every voxel is {low:g}")


def write_volume(path: Path, volume: Volume) -> None:
    """Save an image as float32, or a label map as uint8 or int32.

    On the grid of a NIfTI file it gets that file's qform and sform, so that every program lays
    one on the other, whichever form it trusts.
    """
    check_suffix(path, WRITTEN_SUFFIXES)
    values = volume.values.cpu()
    if values.is_floating_point():
        values = values.float()
    else:
        values = values.byte() if values.min() >= 0 and values.max() < 256 else values.int()
    write = format_of(path).write
    assert write is not None
    write(path, Stored(values.numpy(), volume.affine, volume.header))


@contextlib.contextmanager
def errors_naming(path: str | Path) -> Iterator[None]:
    """Turn whatever goes wrong in reading a file into a ValueError that names it."""
    try:
        yield
    except FileNotFoundError as error:
        raise ValueError(f"cannot read {path}: {error.filename or 'it'} is missing") from error
    except _DAMAGE_ERRORS as error:
        raise ValueError(f"cannot read {path}: it is truncated or damaged ({error})") from error
    except _OTHER_ERRORS as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _read(path: Path, kind: Kind, item: int | None) -> Stored:
    if path.is_dir():
        raise ValueError("it is a folder; if it is a DICOM series, convert it with dcm2niix")
    if not path.exists():
        raise ValueError("there is no such file")
    file_format = format_of(path)
    if not path.stat().st_size:
        raise ValueError("the file is empty")
    return file_format.read(path, kind, item)
