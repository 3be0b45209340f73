"""The file formats of volumes, by suffix."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hpkern.data.volumes.formats import arrays, nifti, pickles
from hpkern.data.volumes.formats.stored import Kind, Stored


class Format(NamedTuple):
    read: Callable[[Path, Kind, int | None], Stored]
    """Takes the file, the kind of volume wanted, and its index if the file holds several."""
    write: Callable[[Path, Stored], None] | None = None


FORMATS = {
    ".nii.gz": Format(nifti.read, nifti.write_nifti),
    ".nii": Format(nifti.read, nifti.write_nifti),
    ".mgz": Format(nifti.read, nifti.write_mgh),
    ".nii.bz2": Format(nifti.read),
    ".mgh": Format(nifti.read),
    ".hdr": Format(nifti.read),
    ".img": Format(nifti.read),
    ".npz": Format(arrays.read_npz),
    ".npy": Format(arrays.read_npy),
    ".pkl": Format(pickles.read),
}
UNREAD_FORMATS = {".dcm": "DICOM", ".nrrd": "NRRD", ".mha": "MetaImage", ".mhd": "MetaImage"}
"""These are recognised, so that they are refused by name."""

WRITTEN_SUFFIXES = tuple(suffix for suffix, each in FORMATS.items() if each.write)


def format_of(path: Path) -> Format:
    suffix = suffix_of(path)
    if suffix in UNREAD_FORMATS:
        raise ValueError(f"{UNREAD_FORMATS[suffix]} is not read; convert the volume to NIfTI")
    if suffix not in FORMATS:
        raise ValueError(f"expected a name that ends in one of {', '.join(FORMATS)}")
    return FORMATS[suffix]


def suffix_of(path: Path) -> str:
    """The suffix in lower case, with both parts of .nii.gz."""
    name = path.name.lower()
    return next((suffix for suffix in FORMATS if name.endswith(suffix)), path.suffix.lower())


def stem_of(path: Path) -> str:
    return path.name[: len(path.name) - len(suffix_of(path))]
