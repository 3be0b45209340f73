"""The two readers of slides.

OpenSlide knows the scanners' formats. tifffile knows OME-TIFF, and for a plain grid of tiles it is
several times as fast, so it also takes those.
"""

from pathlib import Path

import openslide

from hpkern.data.slides.formats import tiff, vendors
from hpkern.data.slides.formats.reader import Reader, errors_naming


def open_reader(path: Path, scene: int) -> Reader:
    path.open("rb").close()  # This names the cause if it is missing or not ours to read.
    with errors_naming(path):
        vendor = openslide.OpenSlide.detect_format(path)
        if vendor in (None, "aperio", "generic-tiff") and tiff.is_plain(path):
            return tiff.TiffReader(path, scene)
        if vendor is None:
            raise ValueError("it is damaged or incomplete, or in no format that OpenSlide knows")
        if scene != 0:
            raise ValueError(f"it has one scene, got scene {scene}")
        return vendors.VendorReader(path)
