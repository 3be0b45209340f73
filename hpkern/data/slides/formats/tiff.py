"""OME-TIFF, and other TIFF files that are a plain grid of tiles or strips, through tifffile."""

import itertools
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from hpkern.data.images import tiff as image_tiff
from hpkern.data.images.raster import Raster, bits_in_use
from hpkern.data.slides.formats.planes import Plane
from hpkern.data.slides.formats.reader import (
    MAX_TAGGED_PIXEL_SIZE,
    Box,
    Level,
    Reader,
    overlap,
    tiles_under,
    view,
)

_LOSSLESS = (
    *(COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE),
    *(COMPRESSION.PACKBITS, COMPRESSION.LZMA, COMPRESSION.ZSTD, COMPRESSION.PNG),
)
_NOT_TISSUE = re.compile(r"(label|macro|overview|thumbnail|preview)( ?image)?\W*$", re.IGNORECASE)
_USUAL_LABEL_SIDE, _MAX_LABEL_SIDE = 1024, 4096
_FLUORESCENCE_KEYS = ("Fluor", "ExcitationWavelength", "EmissionWavelength")
_MICROMETRES = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6, "Å": 1e-4}
_TILES_FOR_DEPTH = 32


def is_plain(path: Path) -> bool:
    """Whether it is a TIFF file that needs no knowledge of a scanner."""
    try:
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            is_vendors = tiff.is_bif or tiff.is_ndpi or tiff.is_philips or tiff.is_scn
            is_ycbcr = page.compression == COMPRESSION.APERIO_JP2000_YCBC or _stays_ycbcr(page)
            return tiff.is_ome or not (is_vendors or is_ycbcr)
    except (tifffile.TiffFileError, IndexError):
        return False


def _stays_ycbcr(page: Any) -> bool:
    """Only a JPEG decoder turns it into RGB."""
    is_jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG) and page.shaped[0] == 1
    return page.photometric == PHOTOMETRIC.YCBCR and not is_jpeg


class TiffReader(Reader):
    def __init__(self, path: Path, scene: int) -> None:
        with tifffile.TiffFile(path) as tiff:
            scenes, self.unread_pictures = _scenes(tiff)
            if not 0 <= scene < len(scenes):
                raise ValueError(f"its scenes are 0 to {len(scenes) - 1}, got {scene}")
            series, pixels = scenes[scene]
            page = series.keyframe
            self._order = _channel_order(tiff, series, pixels)
            self._planes = [_planes(each, level) for level, each in enumerate(series.levels)]
            self.levels = [_level(each, series) for each in series.levels]
            self.scenes, self.tile = len(scenes), self._planes[0][0].tile
            self.pixel_size = _pixel_size(page, pixels)
            self.profile, self.is_lossless = page.iccprofile, page.compression in _LOSSLESS
            alphas = EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA
            self._alpha = next((x for x in page.extrasamples[:1] if x in alphas), None)
            self._bits = image_tiff.stated_bits(page, pixels)
        if self._bits is None and page.dtype.kind in "iu" and page.dtype.itemsize > 1:
            self._bits = self._bits_in_use()

    def read(self, level: int, box: Box) -> np.ndarray:
        values, missing = self._values(level, box)
        if values.dtype == np.uint8 and self._order == [*range(values.shape[2])]:
            colours = values
        else:
            colours = Raster(
                values[..., self._order],
                values[..., 3:4] if self._alpha else None,
                is_premultiplied=self._alpha == EXTRASAMPLE.ASSOCALPHA,
                bits=self._bits,
            ).on_white()
        for part in missing:
            view(colours, box, part)[:] = 255
        return colours

    def _values(self, level: int, box: Box) -> tuple[np.ndarray, list[Box]]:
        values, missing = zip(*(plane.read(box) for plane in self._planes[level]), strict=True)
        return values[0] if len(values) == 1 else np.concatenate(values, 2), missing[0]

    def _bits_in_use(self) -> int:
        """One depth for the whole slide, since a tile that was judged alone could be darker."""
        level, whole = len(self.levels) - 1, Box(0, 0, *self.levels[-1][:2])
        tiles = list(tiles_under(whole, self._planes[level][0].tile))
        order = np.random.default_rng(0).permutation(len(tiles))
        parts = (self._values(level, overlap(tiles[index], whole))[0] for index in order)
        scanned = itertools.islice(filter(np.any, parts), _TILES_FOR_DEPTH)
        colours = [each[::4, ::4, self._order].reshape(-1, 1, 3) for each in scanned]
        return bits_in_use(np.concatenate(colours)) if colours else 16


def _scenes(tiff: tifffile.TiffFile) -> tuple[list[tuple[Any, dict]], list[tuple[int, int]]]:
    """Each scan's series and OME `Pixels`, and the sizes of the series that are in doubt.

    A label can name the patient, and not every file says which series that is. Beside the main
    scan, another must have its pixel size and be larger than most labels, or be stored as it is and
    be larger than any.
    """
    if not tiff.series:
        raise ValueError("it is truncated or damaged")
    described = image_tiff.ome_pixels(tiff)
    if len(described) != len(tiff.series):
        described = [*described, *[{}] * len(tiff.series)][: len(tiff.series)]
    pairs = list(zip(tiff.series, described, strict=True))
    pairs = [pair for pair in pairs if not _NOT_TISSUE.search(pair[0].name)] or pairs
    # The photograph of the whole glass can be larger than the scan of a biopsy.
    main, its_pixels = max(pairs, key=lambda pair: (_storage(pair[0]), math.prod(_size(pair[0]))))
    pixel_size = _pixel_size(main.keyframe, its_pixels)
    scenes, in_doubt = [], []
    for series, pixels in pairs:
        if series is not main and _is_reduced_copy(_size(series), _size(main)):
            continue
        own = _pixel_size(series.keyframe, pixels)
        is_alike = own and pixel_size and math.isclose(own[0], pixel_size[0], rel_tol=0.01)
        side = max(_size(series))
        is_large = side > _MAX_LABEL_SIDE and _storage(series) == _storage(main)
        if series is main or is_large or (is_alike and side > _USUAL_LABEL_SIDE):
            scenes.append((series, pixels))
        else:
            in_doubt.append(_size(series))
    return scenes, in_doubt


def _storage(series: Any) -> tuple[bool, bool]:
    return series.is_pyramidal, series.keyframe.is_tiled


def _size(series: Any) -> tuple[int, int]:
    return series.keyframe.imagewidth, series.keyframe.imagelength


def _is_reduced_copy(size: tuple[int, int], whole: tuple[int, int]) -> bool:
    """Some writers store a pyramid's levels as series of their own."""
    factor = 2 ** round(math.log2(whole[0] / size[0]))
    return factor > 1 and all(abs(a - b / factor) <= 2 for a, b in zip(size, whole, strict=True))


def _level(series: Any, finest: Any) -> Level:
    """Halving rounds the size, so a factor that is whole but for that rounding is whole."""
    size, whole = np.array([_size(series), _size(finest)])
    factor = float(whole.max() / size.max())
    is_whole = (abs(whole / round(factor) - size) <= 2).all()
    return Level(*_size(series), round(factor) if is_whole else factor)


def _planes(series: Any, level: int) -> list[Plane]:
    if any(page is None for page in series.pages):
        raise ValueError("some of its planes are missing, or are in a file that is not beside it")
    count = series.keyframe.shaped[0]
    return [Plane(page, index, level) for page in series.pages for index in range(count)]


def _channel_order(tiff: tifffile.TiffFile, series: Any, pixels: dict) -> list[int]:
    """Which samples are red, green and blue. Raises unless the series is one such picture."""
    page, channels = series.keyframe, image_tiff.as_list(pixels.get("Channel", []))
    is_colour = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
    sizes = dict(zip(series.axes, series.shape, strict=True))
    stacked = math.prod(
        n for axis, n in sizes.items() if axis not in ("YXS" if is_colour else "YXSC")
    )
    if any(map(_is_fluorescent, channels)):
        raise ValueError("it is a fluorescence scan, and only brightfield slides are taken")
    if stacked > 1:
        raise ValueError(
            f"it holds {stacked} focal planes, times or pages; save the one that you mean by itself"
        )
    if _stays_ycbcr(page):
        raise ValueError("its colours are YCbCr, but not in JPEG; save it as RGB")
    if is_colour:
        return [0, 1, 2]
    count = sizes.get("C", 1) * sizes.get("S", 1)
    if count != 3 or page.photometric != PHOTOMETRIC.MINISBLACK:
        raise ValueError(f"it has {count} channel(s), and a slide must have red, green and blue")
    return image_tiff.rgb_order(tiff, pixels, count)


def _is_fluorescent(channel: dict) -> bool:
    methods = f"{channel.get('IlluminationType')} {channel.get('ContrastMethod')}".lower()
    if "transmitted" in methods or "brightfield" in methods:
        return False
    return "fluorescence" in methods or any(channel.get(key) for key in _FLUORESCENCE_KEYS)


def _pixel_size(page: Any, pixels: dict) -> tuple[float, float] | None:
    """From the OME metadata, else Aperio's, else the TIFF's own tags."""
    if "PhysicalSizeX" in pixels:
        x, y = (
            float(pixels.get(f"PhysicalSize{axis}", "nan"))
            * _MICROMETRES.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), math.nan)
            for axis in "XY"
        )
        return (x, y) if 0 < x < math.inf and 0 < y < math.inf else None
    if page.is_svs and (stated := re.search(r"\|MPP = *(\d*[.,]?\d+)", page.description)):
        x = y = float(stated[1].replace(",", "."))
    elif "XResolution" in page.tags and page.resolutionunit != tifffile.RESUNIT.NONE:
        x, y = (1 / each if each else 0 for each in page.get_resolution("MICROMETER"))
    else:
        return None
    return (x, y) if 0 < x <= MAX_TAGGED_PIXEL_SIZE and 0 < y <= MAX_TAGGED_PIXEL_SIZE else None
