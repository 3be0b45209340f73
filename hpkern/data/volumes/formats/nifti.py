"""NIfTI, and the other formats that nibabel reads: FreeSurfer's MGH and SPM's Analyze."""

import gzip
import math
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError, SerializableImage
from nibabel.freesurfer.mghformat import MGHError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError
from zlib_ng import gzip_ng, zlib_ng

from hpkern.data.volumes.formats.stored import (
    Kind,
    Stored,
    channels_first,
    check_size,
    checked_affine,
    without_orientation,
)

DAMAGE_ERRORS: tuple[Any, ...] = (WrapStructError, zlib_ng.error, gzip.BadGzipFile)
HEADER_ERRORS = (HeaderDataError, MGHError)

_MILLIMETRES = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and micrometres
_PLACEMENT_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)


def read(path: Path, kind: Kind, item: int | None) -> Stored:
    ending = path.suffixes[-2] if path.suffix.lower() in (".gz", ".bz2") else path.suffix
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
    check_size(tuple(map(int, proxy.shape)))
    unit = 1 if header is None else millimetres_in(header)
    affine = checked_affine(np.diag([unit, unit, unit, 1]) @ image.affine)
    stored = Stored(channels_first(_read_voxels(proxy)), affine, header)
    if isinstance(image, nib.MGHImage) and not _has_ras(path):
        return without_orientation(stored)
    return stored


def write_nifti(path: Path, stored: Stored) -> None:
    save(path, nifti_image(*stored))


def write_mgh(path: Path, stored: Stored) -> None:
    save(path, nib.MGHImage(stored.values, stored.affine))


def save(path: Path, image: SerializableImage, level: int = 2) -> None:
    """Write a nibabel image. zlib-ng's level 2 is as small as nibabel's, in half the time."""
    with path.open("wb") as file:
        if not _is_gzipped(path):
            return image.to_stream(file)
        # A name in the gzip header, which may be a patient's, would outlast renaming the file.
        with gzip_ng.GzipFile("", "wb", level, file, mtime=0) as packed:
            image.to_stream(packed)


def nifti_image(
    values: np.ndarray, affine: np.ndarray, source: nib.Nifti1Header | None = None
) -> nib.Nifti1Image:
    """A NIfTI image placed like the `source` header, or without one by `affine`."""
    image = (nib.Nifti1Image if max(values.shape) < 2**15 else nib.Nifti2Image)(values, None)
    header = image.header
    if source is None:
        header.set_qform(affine, "scanner")
        header.set_sform(affine, "scanner")
        header.set_xyzt_units("mm")
    else:
        for key in _PLACEMENT_FIELDS:
            header[key] = source[key]
        header["pixdim"][:4] = source["pixdim"][:4]
    return image


def millimetres_in(header: nib.Nifti1Header) -> float:
    """The length of a NIfTI header's unit."""
    return _MILLIMETRES.get(int(header["xyzt_units"]) % 8, 1.0)


def _read_voxels(proxy: Any) -> np.ndarray:
    """As nibabel reads them, but on to the end of the file, where gzip tests its checksum."""
    path = Path(proxy.file_like)
    # nibabel would first allocate all that a damaged header claims.
    wanted = math.prod(map(int, proxy.shape)) * proxy.dtype.itemsize
    is_packed = _is_gzipped(path) or path.suffix.lower() == ".bz2"
    if not is_packed and (size := max(0, path.stat().st_size - proxy.offset)) < wanted:
        raise EOFError(f"Expected {wanted} bytes, got {size} bytes")
    opener: Any = gzip_ng.open if _is_gzipped(path) else ImageOpener
    layout = (proxy.shape, proxy.dtype, proxy.offset, proxy.slope, proxy.inter)
    with opener(proxy.file_like) as file:
        try:
            values = np.asarray(ArrayProxy(file, layout, mmap=False))
            file.read(2**20)
        except OSError as error:  # nibabel's message goes on to print the file object
            raise EOFError(str(error).partition(" from ")[0]) from error
    return values


def _has_ras(mgh: Path) -> bool:
    """MGH's goodRASFlag, which nibabel sets once it has made up an orientation."""
    with ImageOpener(str(mgh)) as file:
        return any(file.read(30)[28:])


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".mgz")
