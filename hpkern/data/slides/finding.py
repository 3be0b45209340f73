"""Telling slides from images and from the other files that a scanner leaves beside them."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from hpkern.data.folders import files_below
from hpkern.data.images.files import SUFFIXES as IMAGE_SUFFIXES
from hpkern.data.images.files import is_image

_TIFF_SUFFIXES = (".tif", ".tiff")
SUFFIXES = (
    *(".svs", ".ndpi", ".vms", ".vmu", ".scn", ".mrxs", ".svslide", ".bif", ".czi", ".avs"),
    *(".qptiff", ".btf", ".tf2", ".tf8"),
)

_MAX_PATCH_SIDE = 512  # A tiled or OME TIFF that is no larger, and has one level, is an image.
_DICOM_SLIDE_CLASS = b"1.2.840.10008.5.1.4.1.1.77.1.6"  # It stands in a file's first kilobyte.


class Found(NamedTuple):
    """`parts` are the further files of slides that consist of several."""

    images: list[Path]
    slides: list[Path]
    parts: list[Path]


def find_images_and_slides(named: Iterable[Path]) -> Found:
    """Files as they are given, and for each folder those below it, sorted."""
    files = []
    for path in named:
        if not path.is_dir():
            files.append(path)
        elif below := sorted(x for x in files_below(path) if is_image(x) or is_slide(x)):
            files += below
        else:
            suffixes = (*IMAGE_SUFFIXES, *SUFFIXES)
            raise ValueError(f"the folder {path} holds no file that ends in one of {suffixes}")
    slides, parts = dict[Path, None](), set[Path]()
    for path in files:
        if path not in parts and is_slide(path):
            slides[path] = None
            parts.update(_parts_of(path))
    images = [path for path in files if path not in slides and path not in parts]
    return Found(images, list(slides), sorted(parts))


def stem_of(path: Path) -> str:
    """Without the .ome of an OME-TIFF."""
    return path.stem[:-4] if path.stem.lower().endswith(".ome") else path.stem


def is_slide(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in _TIFF_SUFFIXES:
        return _is_tiff_slide(path)
    return suffix in SUFFIXES or _is_dicom_slide(path)


def _is_tiff_slide(path: Path) -> bool:
    import tifffile
    from PIL import Image

    # tifffile raises whatever a damaged file leads it to. Reading it as an image names the fault.
    with contextlib.suppress(Exception), tifffile.TiffFile(path) as tiff:
        if any(series.is_pyramidal for series in tiff.series):
            return True
        pages = (series.keyframe for series in tiff.series)
        page = max(pages, key=lambda each: (each.is_tiled, each.size))
        if page.is_tiled or tiff.is_ome:
            return max(page.imagewidth, page.imagelength) > _MAX_PATCH_SIDE
        limit = Image.MAX_IMAGE_PIXELS
        return bool(limit and page.imagewidth * page.imagelength > 2 * limit)
    return False


def _is_dicom_slide(path: Path) -> bool:
    if path.suffix.lower() != ".dcm" or not path.is_file():
        return False
    with path.open("rb") as file:
        return _DICOM_SLIDE_CLASS in file.read(1024)


def _parts_of(slide: Path) -> list[Path]:
    """Among them are pictures of the label, which must not be taken for images."""
    suffix = slide.suffix.lower()
    if suffix == ".mrxs" and slide.with_suffix("").is_dir():
        return list(files_below(slide.with_suffix("")))
    if suffix in (".vms", ".vmu") and slide.is_file():  # Each line is KEY=VALUE.
        lines = slide.read_text(errors="replace").splitlines()
        values = {line.partition("=")[2].strip() for line in lines}
        return [path for path in slide.parent.iterdir() if path.name in values and path != slide]
    if suffix == ".dcm":  # Each level is a file, and opening any of them opens them all.
        from hpkern.data.slides.formats.vendors import dicom_series

        others = (path for path in slide.parent.iterdir() if path != slide)
        if series := dicom_series(slide):
            return [x for x in others if _is_dicom_slide(x) and dicom_series(x) == series]
    return []
