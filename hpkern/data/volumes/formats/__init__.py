"""The file formats of volumes, by suffix."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hpkern.data.volumes.formats import arrays, dicom, itk, nifti, pickles
from hpkern.data.volumes.formats.stored import Kind, Stored


class Format(NamedTuple):
    read: Callable[[Path, Kind, int | None], Stored]
    """Takes the file, the kind of volume wanted, and its index if the file holds several."""
    write: Callable[[Path, Stored], None] | None = None


_DICOM = Format(dicom.read)
FORMATS = {
    ".nii.gz": Format(nifti.read, nifti.write_nifti),
    ".nii": Format(nifti.read, nifti.write_nifti),
    ".nii.bz2": Format(nifti.read),
    ".hdr": Format(nifti.read),
    ".img": Format(nifti.read),
    ".mgz": Format(nifti.read, nifti.write_mgh),
    ".mgh": Format(nifti.read, nifti.write_mgh),
    ".nrrd": Format(itk.read_nrrd, itk.write),
    ".nhdr": Format(itk.read_nrrd, itk.write),
    ".mha": Format(itk.read_metaimage, itk.write),
    ".mhd": Format(itk.read_metaimage, itk.write),
    ".npz": Format(arrays.read_npz, arrays.write_npz),
    ".npy": Format(arrays.read_npy, arrays.write_npy),
    ".pkl": Format(pickles.read),
    **dict.fromkeys(dicom.SUFFIXES, _DICOM),
}
WRITTEN_SUFFIXES = tuple(suffix for suffix, each in FORMATS.items() if each.write)
_HEADER_SUFFIXES = (".hdr", ".mhd", ".nhdr")
_VOXEL_SUFFIXES = (".img", ".mat", ".raw", ".zraw", ".raw.gz")


def format_of(path: Path) -> Format:
    if path.is_dir():
        return _DICOM
    if suffix := suffix_of(path):
        return FORMATS[suffix]
    if dicom.is_dicom(path):
        return _DICOM
    raise ValueError(f"expected a name that ends in one of {', '.join(FORMATS)}")


def is_volume(path: Path) -> bool:
    """Whether the path has a volume's suffix, or is a DICOM file or a folder of them."""
    return bool(suffix_of(path)) or bool(dicom.files_in(path)) or dicom.is_dicom(path)


def files_of(path: Path) -> list[Path]:
    """The path, and the files that may be read with it: slices, or the voxels of a header."""
    if suffix_of(path) in _HEADER_SUFFIXES:
        return [path, *(path.with_suffix(each) for each in _VOXEL_SUFFIXES)]
    return [path, *dicom.files_in(path.parent if dicom.is_dicom(path) else path)]


def suffix_of(path: Path) -> str:
    """The format's suffix in lower case, with both parts of .nii.gz. Other names have none."""
    return next((suffix for suffix in FORMATS if path.name.lower().endswith(suffix)), "")


def stem_of(path: Path) -> str:
    return path.name[: len(path.name) - len(suffix_of(path))]


def result_suffix(source: Path) -> str:
    """The suffix for a result on this file's grid: its own if that is written, or else NIfTI's."""
    return suffix if (suffix := suffix_of(source)) in WRITTEN_SUFFIXES else ".nii.gz"
