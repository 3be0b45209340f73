"""The scanners' own formats, through OpenSlide."""

import functools
import math
import os
from pathlib import Path

import numpy as np
import openslide
from PIL import Image

from hpkern.data.slides.formats.reader import (
    MAX_TAGGED_PIXEL_SIZE,
    Box,
    Level,
    Reader,
    damaged_tile,
    overlap,
    tiles_under,
)

_CACHE_BYTES = 64 << 20
_DEFAULT_TILE = 256


class VendorReader(Reader):
    def __init__(self, path: Path) -> None:
        self._path, self._slide = path, _open(path)
        slide, properties = self._slide, self._slide.properties
        sizes = zip(slide.level_dimensions, slide.level_downsamples, strict=True)
        self.levels = [Level(*size, downsample) for size, downsample in sizes]
        self.tile = self._tile_of(0)
        self.profile = slide.read_region((0, 0), 0, (0, 0)).info.get("icc_profile")
        x, y = (float(properties.get(f"openslide.mpp-{axis}", "nan")) for axis in "xy")
        is_stated = 0 < x <= MAX_TAGGED_PIXEL_SIZE and 0 < y <= MAX_TAGGED_PIXEL_SIZE
        self.pixel_size = (x, y) if is_stated else None

    def read(self, level: int, box: Box) -> np.ndarray:
        try:
            image = self._region(self._slide, level, box)
        except openslide.OpenSlideError:
            # An error spoils the handle for all threads, so it may have been another one's. A new
            # handle tries the tiles one by one.
            slide = _open(self._path)
            for tile in tiles_under(box, self._tile_of(level, slide)):
                try:
                    self._region(slide, level, overlap(tile, box))
                except openslide.OpenSlideError as error:
                    raise damaged_tile(level, tile, error) from error
            image, self._slide = self._region(slide, level, box), slide
        if image.getchannel("A").getextrema()[0] != 255:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        colours = np.frombuffer(bytearray(image.tobytes("raw", "RGB")), np.uint8)
        return colours.reshape(box.height, box.width, 3)

    def _region(self, slide: openslide.OpenSlide, level: int, box: Box) -> Image.Image:
        x, y = (math.ceil(each * self.levels[level].downsample) for each in box[:2])
        return slide.read_region((x, y), level, (box.width, box.height))

    def _tile_of(self, level: int, slide: openslide.OpenSlide | None = None) -> tuple[int, int]:
        properties, name = (slide or self._slide).properties, f"openslide.level[{level}].tile-"
        width, height = (int(properties.get(name + x, _DEFAULT_TILE)) for x in ("width", "height"))
        return width, height


def dicom_series(path: Path) -> str | None:
    """None if the file cannot be opened."""
    try:
        with openslide.OpenSlide(path) as slide:
            return slide.properties.get("dicom.SeriesInstanceUID")
    except openslide.OpenSlideError:
        return None


def _open(path: Path) -> openslide.OpenSlide:
    slide = openslide.OpenSlide(path)
    slide.set_cache(_shared_cache(os.getpid()))
    return slide


@functools.cache
def _shared_cache(process: int) -> openslide.OpenSlideCache:
    """With a cache for each slide, a data set of many slides would fill the memory."""
    return openslide.OpenSlideCache(_CACHE_BYTES)
