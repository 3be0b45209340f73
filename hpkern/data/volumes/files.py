"""Reading and writing 3D images and label maps."""

import contextlib
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from hpkern._files import check_suffix
from hpkern.data.volumes.formats import FORMATS, WRITTEN_SUFFIXES, format_of, nifti, suffix_of
from hpkern.data.volumes.formats.stored import Kind, Stored
from hpkern.data.volumes.grid import Grid, format_shape
from hpkern.data.volumes.resampling import resample
from hpkern.data.volumes.volume import Volume

MAX_CHANNELS = 64

_DAMAGE_ERRORS = (EOFError, zlib.error, zipfile.BadZipFile, *nifti.DAMAGE_ERRORS)
_OTHER_ERRORS = (OSError, ValueError, OverflowError, *nifti.HEADER_ERRORS)


def read_volume(path: str | Path, item: int | None = None) -> Volume:
    """A 3D image as float32, in the file's own units and axis order.

    The path may be a folder of DICOM slices, or one of them. NaN, which tools write where they have
    no data, becomes 0, or the lowest value if that is negative. `item` picks an array of a .pkl
    file that holds a pair of cases. It warns if the file records no orientation.
    """
    image = _read_image(Path(path), item)
    with errors_naming(path):
        _check_one_channel(image.values.shape)
    if not image.grid.is_oriented:
        warnings.warn(
            f"{path} records no orientation, so its left and right are unknown. It is used with "
            "its axes as they are stored, which suits only other files that are stored alike",
            stacklevel=2,
        )
    return image


def read_channels(paths: Sequence[Path], item: int | None = None) -> Volume:
    """One (C, D, H, W) image from the channels of all these files, on the grid of the first.

    Values are as in `read_volume`. The caller must see to `grid.is_oriented`.
    """
    first = _read_image(paths[0], item)
    others = (_on_grid(_read_image(each, item), each, paths[0], first.grid) for each in paths[1:])
    parts = [image.channels for image in (first, *others)]
    if (count := sum(map(len, parts))) > MAX_CHANNELS:
        raise ValueError(
            f"cannot read {paths[0]}: an image may have {MAX_CHANNELS} channels at most, "
            f"got {count}; is it a time series?"
        )
    return first.with_values(torch.cat(parts) if len(parts) > 1 else parts[0])


def read_labels(
    path: str | Path, item: int | None = None, image: tuple[Path, Grid] | None = None
) -> Volume:
    """A label map with the file's own ids, as uint8 if they fit and as int32 otherwise.

    `item` picks an array of a .pkl file that holds a pair of cases. Given the file and
    grid of the `image` that they label, they must hold the same voxels, and get its axes.
    """
    with errors_naming(path):
        values, affine, header = _read(Path(path), "labels", item)
        _check_one_channel(values.shape)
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
    return labels if image is None else _on_grid(labels, Path(path), *image)


def check_not_blank(path: Path, image: Volume) -> None:
    """One blank channel among others is allowed: it stands for a sequence that was not acquired."""
    ranges = [channel.aminmax() for channel in image.channels]
    if all(low == high for low, high in ranges):
        raise ValueError(f"the image {path} is blank: every voxel is {ranges[0].min:g}")


def write_volume(path: Path, volume: Volume) -> None:
    """Save an image as float32, or a label map as uint8 or int32, in the format of the suffix.

    On the grid of a NIfTI file it gets that file's qform and sform, so that every program lays
    one on the other, whichever form it trusts.
    """
    check_suffix(path, WRITTEN_SUFFIXES)
    values = volume.values.cpu()
    if values.is_floating_point():
        values = values.float()
    else:
        values = values.byte() if values.min() >= 0 and values.max() < 256 else values.int()
    write = FORMATS[suffix_of(path)].write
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
    if not path.exists():
        raise ValueError("there is no such file")
    file_format = format_of(path)
    if path.is_file() and not path.stat().st_size:
        raise ValueError("the file is empty")
    return file_format.read(path, kind, item)


def _read_image(path: Path, item: int | None) -> Volume:
    with errors_naming(path):
        values, affine, header = _read(path, "image", item)
        with np.errstate(over="ignore"):
            values = np.require(values, np.float32, ["C", "W"])
        for channel in values.reshape(-1, *values.shape[-3:]):
            if not np.isfinite(channel).all():
                _fill_missing(channel)
    return Volume(torch.from_numpy(values), affine, header)


def _fill_missing(values: np.ndarray) -> None:
    missing = np.isnan(values)
    if infinite := np.isinf(values).sum():
        raise ValueError(f"{infinite} of its values are infinite")
    if missing.all():
        raise ValueError("all its values are NaN")
    values[missing] = min(0, np.nanmin(values))


def _check_one_channel(shape: Sequence[int]) -> None:
    if len(shape) > 3:
        raise ValueError(
            f"expected one 3D volume, got {shape[0]} in the 4D shape "
            f"{format_shape((*shape[1:], shape[0]))}; save the one you want by itself"
        )


def _on_grid(volume: Volume, path: Path, owner: Path, grid: Grid) -> Volume:
    """The volume from `path` on the grid of the file `owner`, whose voxels it must share."""
    own = volume.grid
    are_bare = not (own.is_oriented or grid.is_oriented)
    if grid.matches(own) or (are_bare and own.shape == grid.shape):
        return Volume(volume.values, grid.affine, grid.header)
    if own.is_oriented and grid.is_oriented and grid.canonical().matches(own.canonical()):
        # Converters from DICOM flip or swap axes. Exact flips and swaps copy the values.
        turned = resample(volume, own.canonical()).values
        return resample(Volume(turned, grid.canonical().affine), grid)
    raise ValueError(f"{path} and {owner} are on different grids: {own} against {grid}")
