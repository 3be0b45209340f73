"""Reading and writing 3D images and label maps."""

import contextlib
import gzip
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import torch
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.freesurfer.mghformat import MGHError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError
from zlib_ng import gzip_ng, zlib_ng

from hpkern._files import check_suffix
from hpkern.data import array_files
from hpkern.data.grids import Grid, by
from hpkern.data.volumes import Volume

WRITTEN_SUFFIXES = (".nii.gz", ".nii", ".mgz")
ARRAY_SUFFIXES = (".npz", ".npy", ".pkl")
SUFFIXES = (*WRITTEN_SUFFIXES, ".nii.bz2", ".mgh", ".hdr", ".img", *ARRAY_SUFFIXES)
FOREIGN_FORMATS = {".dcm": "DICOM", ".nrrd": "NRRD", ".mha": "MetaImage", ".mhd": "MetaImage"}

IMAGE_KEYS = ("vol", "image", "img", "data", "arr_0")
LABEL_KEYS = ("seg", "label", "labels", "mask")

_BAD_STREAM: Any = (zlib.error, zlib_ng.error, gzip.BadGzipFile, zipfile.BadZipFile)
_SLICES_AT_ONCE = 16  # fastest of 8 to 256, for 160×192×224 in float32 on Zen 5
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and micrometres
_PLACEMENT = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)
# The thesis's and VoxelMorph's arrays are all this crop of FreeSurfer's LIA grid.
_FREESURFER_SHAPE = (160, 192, 224)
_FREESURFER_AFFINE = ((-1, 0, 0, 80), (0, 0, 1, -112), (0, -1, 0, 96), (0, 0, 0, 1))


def read_volume(path: str | Path, item: int | None = None) -> Volume:
    """A 3D image as float32, in the file's own units and axis order.

    NaN, which tools write where they have no data, becomes 0, or the lowest value if that is
    negative. `item` picks an array of a .pkl file that holds a pair of cases.
    """
    with naming(path):
        values, affine, header = _read(Path(path), IMAGE_KEYS, item)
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
    with naming(path):
        values, affine, header = _read(Path(path), LABEL_KEYS, item)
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
    if suffix_of(path) == ".mgz":
        image: Any = nib.MGHImage(values.numpy(), volume.affine)
    else:
        image = nifti(values.numpy(), volume.affine, volume.header)
    save(path, image)


def save(path: Path, image: Any, level: int = 2) -> None:
    """Write a nibabel image. zlib-ng's level 2 packs as tightly as nibabel's, in half the time."""
    with path.open("wb") as file:
        if not _is_gzipped(path):
            return image.to_stream(file)
        # A name in the gzip header, which may be a patient's, would outlast renaming the file.
        with gzip_ng.GzipFile("", "wb", level, file, mtime=0) as packed:
            image.to_stream(packed)


def nifti(values: np.ndarray, affine: np.ndarray, source: Any = None) -> nib.Nifti1Image:
    """A NIfTI image placed like the `source` header, or without one by `affine`."""
    image = (nib.Nifti1Image if max(values.shape) < 2**15 else nib.Nifti2Image)(values, None)
    header = image.header
    if source is None:
        header.set_qform(affine, "scanner")
        header.set_sform(affine, "scanner")
        header.set_xyzt_units("mm")
    else:
        for key in _PLACEMENT:
            header[key] = source[key]
        header["pixdim"][:4] = source["pixdim"][:4]
    return image


def millimetres_in(header: Any) -> float:
    """The length of a NIfTI header's unit."""
    return _MILLIMETRES.get(int(header["xyzt_units"]) % 8, 1.0)


def suffix_of(path: Path) -> str:
    """In lower case, and with both parts of .nii.gz."""
    name = path.name.lower()
    return next((each for each in SUFFIXES if name.endswith(each)), path.suffix.lower())


@contextlib.contextmanager
def naming(path: str | Path) -> Iterator[None]:
    """Turn whatever goes wrong in reading a file into a ValueError that names it."""
    try:
        yield
    except FileNotFoundError as error:
        raise ValueError(f"cannot read {path}: {error.filename or 'it'} is missing") from error
    except (EOFError, WrapStructError, *_BAD_STREAM) as error:
        raise ValueError(f"cannot read {path}: it is truncated or damaged ({error})") from error
    except (OSError, ValueError, OverflowError, HeaderDataError, MGHError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _read(
    path: Path, keys: tuple[str, ...], item: int | None
) -> tuple[np.ndarray, np.ndarray, Any]:
    suffix = suffix_of(path)
    if path.is_dir():
        raise ValueError("it is a folder; if it is a DICOM series, convert it with dcm2niix")
    if not path.exists():
        raise ValueError("there is no such file")
    if suffix in FOREIGN_FORMATS:
        raise ValueError(f"{FOREIGN_FORMATS[suffix]} is not read; convert the volume to NIfTI")
    if suffix not in SUFFIXES:
        raise ValueError(f"expected a name that ends in one of {', '.join(SUFFIXES)}")
    if not path.stat().st_size:
        raise ValueError("the file is empty")
    if suffix not in ARRAY_SUFFIXES:
        return _read_image(path)
    values, affine = _read_array(path, keys, item)
    while values.ndim > 3 and values.shape[0] == 1:  # channels come first in saved tensors
        values = values[0]
    values = values.reshape(_volume_shape(values.shape, values.dtype))
    if affine is None:
        affine = np.array(_FREESURFER_AFFINE) if values.shape == _FREESURFER_SHAPE else np.eye(4)
    return values, _checked(affine), None


def _read_array(
    path: Path, keys: tuple[str, ...], item: int | None
) -> tuple[np.ndarray, np.ndarray | None]:
    if suffix_of(path) == ".npy":
        with path.open("rb") as file:
            return array_files.read_array(file), None
    if suffix_of(path) == ".pkl":
        arrays = array_files.read_pickle(path)
        if item is None:
            if len(arrays) > 2:
                raise ValueError(f"it holds {len(arrays)} arrays; save the one you mean by itself")
            item = len(arrays) - 1 if keys == LABEL_KEYS else 0
        if item >= len(arrays):
            raise ValueError(f"expected at least {item + 1} arrays, got {len(arrays)}")
        return arrays[item], None
    present = array_files.archive_keys(path)
    known = [key for key in keys if key in present]
    if not known and len(present) != 1:
        raise ValueError(f"expected an array named one of {keys}, got {present}")
    affine = array_files.read_archived(path, "affine") if "affine" in present else None
    return array_files.read_archived(path, (known or present)[0]), affine


def _read_image(path: Path) -> tuple[np.ndarray, np.ndarray, Any]:
    ending = path.name[-len(suffix_of(path)) :][:4]
    if not (ending.islower() or ending.isupper()):  # nibabel would open the lower-case name
        raise ValueError(f"its suffix mixes capitals and small letters; rename {ending}")
    try:
        image: Any = nib.load(path)
    except (ImageFileError, KeyError, TypeError):
        raise ValueError("its header is truncated, or is not that of a NIfTI or MGH file") from None
    header = image.header if isinstance(image, nib.Nifti1Pair) else None
    if header is None and not isinstance(image, nib.MGHImage | nib.AnalyzeImage):
        raise ValueError(f"expected a volume, got a {type(image).__name__}")
    if isinstance(image, nib.Spm2AnalyzeImage) and not path.with_suffix(".mat").exists():
        raise ValueError(
            "Analyze 7.5 records no orientation, so left and right are unknown; "
            "convert it to NIfTI with the right affine"
        )
    proxy = image.dataobj
    shape = _volume_shape(tuple(map(int, proxy.shape)), proxy.dtype)
    unit = 1 if header is None else millimetres_in(header)
    affine = _checked(np.diag([unit, unit, unit, 1]) @ image.affine)
    return _voxels(proxy, shape), affine, header


def _voxels(proxy: Any, shape: tuple[int, ...]) -> np.ndarray:
    """In C order. Files hold the opposite, so a thread turns each slab while the next is read."""
    opener: Any = gzip_ng.open if _is_gzipped(Path(proxy.file_like)) else ImageOpener
    with opener(proxy.file_like) as file, ThreadPoolExecutor(1) as turner:
        layout = (shape, proxy.dtype, proxy.offset, proxy.slope, proxy.inter)
        stored = ArrayProxy(file, layout, mmap=False)
        try:
            values = np.empty(shape, stored[:1, 0, 0].dtype)
            parts = [
                np.s_[..., k : k + _SLICES_AT_ONCE] for k in range(0, shape[2], _SLICES_AT_ONCE)
            ]
            list(turner.map(np.copyto, (values[k] for k in parts), (stored[k] for k in parts)))
            file.read(2**20)  # gzip tests its checksum only at the end, where nibabel never looks
        except ValueError as error:
            raise EOFError(f"it ends before the last of its {by(shape)} voxels") from error
        except OSError as error:
            raise EOFError(str(error).partition(" from ")[0]) from error
    return values


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".mgz")


def _volume_shape(shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    array_files.check_numbers(dtype)
    if len(shape) < 2 or min(shape) < 1:
        raise ValueError(f"expected a 3D volume, got the shape {shape}")
    if (count := int(np.prod(shape[3:]))) > 1:
        raise ValueError(
            f"expected one 3D volume, got {count} in the {len(shape)}D shape {by(shape)}; "
            "save the one you want by itself"
        )
    array_files.check_size(shape)
    return (*shape, 1)[:3]


def _checked(affine: np.ndarray) -> np.ndarray:
    affine = affine.astype(np.float64)
    usable = (
        affine.shape == (4, 4) and np.isfinite(affine).all() and affine[3].tolist() == [0, 0, 0, 1]
    )
    if not usable or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise ValueError(f"its affine does not place voxels in 3D space: {affine.tolist()}")
    return affine
