"""DICOM series, through SimpleITK.

ITK's own series reader spaces the slices evenly and squares them up, whatever their tags say. So
the slices are read one by one, and the grid is made from their positions.
"""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hpkern.data.folders import first_few, visible_entries
from hpkern.data.volumes.formats import itk
from hpkern.data.volumes.formats.stored import (
    Kind,
    Stored,
    channels_first,
    check_size,
    checked_affine,
    without_orientation,
)

if TYPE_CHECKING:
    import SimpleITK as sitk

SUFFIXES = (".dcm", ".dicom", ".ima")
_META_BYTES = 512  # the preamble, the mark "DICM", and then the kind of object that the file holds
_POSITION_TOLERANCE = 0.1  # of the step between slices; the tags hold rounded decimals
_IMAGE_TYPE, _SOP_CLASS, _SERIES, _ORIENTATION = "0008|0008", "0008|0016", "0020|000e", "0020|0037"

Slices = dict[Path, "sitk.ImageFileReader"]


def is_dicom(path: Path) -> bool:
    """Scanners often write no suffix, or a name of digits and dots. DICOMDIR is only an index."""
    if not path.is_file() or path.name.upper() == "DICOMDIR":
        return False
    return path.suffix.lower() in SUFFIXES or _start_of(path)[128:132] == b"DICM"


def files_in(folder: Path) -> list[Path]:
    """The DICOM files directly in a folder. Any other path has none."""
    return list(filter(is_dicom, visible_entries(folder))) if folder.is_dir() else []


def read(path: Path, kind: Kind, item: int | None) -> Stored:
    """The one series of a folder, or the whole series that a file belongs to."""
    slices = _series_at(path)
    first = next(iter(slices.values()))
    if first.GetNumberOfComponents() > 1 or "MOSAIC" in _tag(first, _IMAGE_TYPE):
        raise ValueError("it holds colour pictures or mosaics, not the slices of a volume")
    if len(slices) > 1:
        return _stack(slices)
    if first.GetSize()[2] > 1 and first.GetSpacing() == (1, 1, 1):
        raise ValueError(
            "ITK gives its frames voxels of 1 mm, as it also does for frames that are out of order "
            "or unevenly spaced; convert it to NIfTI"
        )
    stored = Stored(channels_first(_voxels(*slices.popitem())), itk.affine_of(first))
    # A file of many frames keeps its orientation in nested tags, which ITK applies but hides.
    is_oriented = _tag(first, _ORIENTATION) or any(first.GetOrigin())
    return stored if is_oriented else without_orientation(stored)


def _series_at(path: Path) -> Slices:
    all_series: dict[str, Slices] = defaultdict(dict)
    unreadable = []
    for file in files_in(path if path.is_dir() else path.parent):
        try:
            reader = itk.read_header(file, "GDCMImageIO")
        except RuntimeError:
            unreadable.append(file)
        else:
            all_series[_tag(reader, _SERIES)][file] = reader
    chosen = [each for each in all_series.values() if path.is_dir() or path in each]
    if not chosen:
        if path.is_dir() and not unreadable:
            raise ValueError("it is a folder, and holds no DICOM files")
        raise ValueError("it holds no DICOM image, or is truncated or damaged")
    if len(chosen) > 1:
        examples = [f"{min(each).name} and {len(each) - 1} more" for each in chosen]
        raise ValueError(
            f"it holds {len(chosen)} DICOM series ({first_few(examples, '; ')}); "
            "name one file of the series that you mean"
        )
    # Contours and reports lie among the slices and hold no image, but are other kinds of object.
    slice_class = _tag(next(iter(chosen[0].values())), _SOP_CLASS).encode()
    for file in unreadable:
        if len(start := _start_of(file)) < _META_BYTES or slice_class in start:
            raise EOFError(f"the slice {file.name}")
    return chosen[0]


def _stack(slices: Slices) -> Stored:
    placed = {file: itk.affine_of(reader) for file, reader in slices.items()}
    first = next(iter(slices))
    affine, (*plane, _) = placed[first].copy(), slices[first].GetSize()
    for file, reader in slices.items():
        if not _tag(reader, _ORIENTATION):
            raise ValueError(f"{file.name} does not say where its slice lies; convert it to NIfTI")
        is_parallel = np.allclose(placed[file][:3, :2], affine[:3, :2], atol=1e-3)
        if reader.GetSize() != (*plane, 1) or not is_parallel:
            raise ValueError(f"{first.name} and {file.name} are not slices of one grid")
    check_size((*plane, len(slices)))
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    files = sorted(slices, key=lambda file: placed[file][:3, 3] @ normal)
    origins = np.array([placed[file][:3, 3] for file in files])
    _check_even(files, origins)
    affine[:3, 2], affine[:3, 3] = (origins[-1] - origins[0]) / (len(files) - 1), origins[0]
    values = np.empty((len(files), *plane), np.float32)  # each slice may have a slope of its own
    for index, file in enumerate(files):
        values[index] = _voxels(file, slices[file])[:, :, 0]
    return Stored(np.moveaxis(values, 0, -1), checked_affine(affine))


def _check_even(files: list[Path], origins: np.ndarray) -> None:
    gaps = np.linalg.norm(np.diff(origins, axis=0), axis=1)
    if gaps.min() < 1e-4:
        first, second = files[gaps.argmin() :][:2]
        raise ValueError(
            f"{first.name} and {second.name} lie at one position, as copies, echoes or time "
            "points do; give each volume a folder of its own"
        )
    usual = np.quantile(gaps, 0.5, method="lower")
    drift = origins - np.linspace(origins[0], origins[-1], len(origins))
    if np.linalg.norm(drift, axis=1).max() > _POSITION_TOLERANCE * usual:
        odd = int(np.abs(gaps - usual).argmax())
        raise ValueError(
            f"its slices are unevenly spaced: most lie {usual:.3g} mm apart, but "
            f"{files[odd].name} and {files[odd + 1].name} {gaps[odd]:.3g} mm; is one missing?"
        )


def _voxels(file: Path, reader: "sitk.ImageFileReader") -> np.ndarray:
    try:
        return itk.read_voxels(reader)
    except RuntimeError as error:
        raise EOFError(f"the slice {file.name}") from error


def _tag(reader: "sitk.ImageFileReader", key: str) -> str:
    return reader.GetMetaData(key).strip(" \0") if reader.HasMetaDataKey(key) else ""


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_META_BYTES)
