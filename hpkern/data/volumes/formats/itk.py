"""NRRD and MetaImage, through SimpleITK. It is imported on first use, which takes a while."""

import errno
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from nibabel import affines
from zlib_ng import zlib_ng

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

SWAP_LPS_RAS = np.diag([-1.0, -1, 1, 1])
"""ITK's positions are along L, P and S. This takes them to RAS, and back."""

_HEADER_BYTES = 2**20
_NRRD_SUFFIXES = (".nrrd", ".nhdr")
_ANATOMICAL_SPACE = re.compile(r"(ras|las|lps|(left|right).?(an|pos)terior.?superior).*")


def read_nrrd(path: Path, kind: Kind, item: int | None) -> Stored:
    header = _header_fields(path, separator=b": ", end=rb"\r?\n\r?\n")
    units = set(re.findall(r'"(.+?)"', header.get("space units", "").replace('""', "").lower()))
    if other := sorted(units - {"mm", " "}):
        raise ValueError(f"its unit is {other[0]!r}, which ITK takes for mm; convert it to NIfTI")
    space = header.get("space", "").lower()
    is_oriented = "space directions" in header and _ANATOMICAL_SPACE.fullmatch(space)
    stored = _read(path, "NrrdImageIO")
    return stored if is_oriented else without_orientation(stored)


def read_metaimage(path: Path, kind: Kind, item: int | None) -> Stored:
    header = _header_fields(path, separator=b"=", end=rb"(?<=LOCAL)\r?\n")
    stored = _read(path, "MetaImageIO")
    if header.get("compresseddata", "").lower() == "true":
        _verify_checksum(path, header)
    is_oriented = header.keys() & {"transformmatrix", "rotation", "orientation"}
    return stored if is_oriented else without_orientation(stored)


def write(path: Path, stored: Stored) -> None:
    """The voxels go into this one file, also under the suffix of a separate header."""
    import SimpleITK as sitk

    image = sitk.GetImageFromArray(stored.values.T)
    axes, origin = affines.to_matvec(SWAP_LPS_RAS @ stored.affine)
    spacing = np.linalg.norm(axes, axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((axes / spacing).ravel().tolist())
    image.SetOrigin(origin.tolist())
    suffix = ".nrrd" if path.suffix.lower() in _NRRD_SUFFIXES else ".mha"
    whole = path if path.suffix == suffix else path.with_name(path.name + suffix)
    try:
        sitk.WriteImage(image, itk_name(whole), useCompression=True, compressionLevel=1)
        sitk.ReadImage(itk_name(whole))  # ITK does not notice when a full disk cuts an NRRD short
    except RuntimeError as error:
        raise OSError(errno.EIO, f"{cause_of(error)}; is the disk full?") from error
    whole.replace(path)


def read_header(path: Path, image_io: str) -> "sitk.ImageFileReader":
    """A reader that knows the file's grid and tags, and whose `Execute` reads the voxels."""
    import SimpleITK as sitk

    reader = sitk.ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(itk_name(path))
    reader.ReadImageInformation()
    check_size((*reader.GetSize(), reader.GetNumberOfComponents()))
    return reader


def read_voxels(reader: "sitk.ImageFileReader") -> np.ndarray:
    """In ITK's order of axes, which is also nibabel's, with any components on a fourth axis."""
    import SimpleITK as sitk

    values = sitk.GetArrayFromImage(reader.Execute()).T
    if reader.GetNumberOfComponents() == 1:
        return values
    return np.moveaxis(values if reader.GetDimension() > 2 else values[..., None], 0, -1)


def affine_of(reader: "sitk.ImageFileReader") -> np.ndarray:
    rank = reader.GetDimension()
    kept, affine = min(rank, 3), np.eye(4)
    axes = np.reshape(reader.GetDirection(), (rank, rank)) * reader.GetSpacing()
    affine[:kept, :kept], affine[:kept, 3] = axes[:kept, :kept], reader.GetOrigin()[:kept]
    return checked_affine(SWAP_LPS_RAS @ affine)


def itk_name(path: Path) -> str:
    """SimpleITK aborts the process on a name that is not valid text."""
    try:
        return str(path).encode().decode()
    except UnicodeEncodeError:
        raise ValueError("ITK needs a path in UTF-8; rename the file or its folder") from None


def cause_of(error: RuntimeError) -> str:
    """The last line of ITK's message. Those above it name ITK's own source files."""
    return re.sub(r".*\(0x\w+\): |\[nrrd\] \w+: ", "", str(error).strip().splitlines()[-1])


def _read(path: Path, image_io: str) -> Stored:
    try:
        reader = read_header(path, image_io)
        return Stored(channels_first(read_voxels(reader)), affine_of(reader))
    except RuntimeError as error:
        if "Reason:" in str(error):  # what follows is an unrelated errno
            raise EOFError("its header or its voxels are incomplete") from error
        raise EOFError(cause_of(error)) from error


def _header_fields(path: Path, separator: bytes, end: bytes) -> dict[str, str]:
    """ITK fills in what a header leaves out, so only the text shows what the file really says."""
    with path.open("rb") as file:
        text = re.split(end, file.read(_HEADER_BYTES), maxsplit=1)[0]
    lines = (line.partition(separator) for line in text.splitlines())
    return {
        key.decode(errors="replace").strip().lower(): value.decode(errors="replace").strip()
        for key, _, value in lines
    }


def _verify_checksum(path: Path, header: dict[str, str]) -> None:
    """ITK returns the voxels of a MetaImage even if they fail zlib's checksum."""
    name = header.get("elementdatafile", "")
    if name == "LOCAL":
        packed = re.split(rb"= *LOCAL\r?\n", path.read_bytes(), maxsplit=1)[-1]
    elif (path.parent / name).is_file():
        packed = (path.parent / name).read_bytes()
    else:  # a list of files, one for each slice
        return
    zlib_or_gzip = zlib_ng.MAX_WBITS | 32
    zlib_ng.decompress(packed, zlib_or_gzip)
