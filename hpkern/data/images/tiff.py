"""Grey and RGB TIFF files, through tifffile.

Pillow reads only the first of a picture's pages, drops the low byte of 16-bit colour, and misreads
16-bit planes.
"""

import math
from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from hpkern.data.images.raster import Raster

_RGB_NAMES = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


def read_tiff(file: IO[bytes]) -> Raster | None:
    """The file's one picture, or None for what is left to Pillow: palettes, CMYK and YCbCr."""
    with tifffile.TiffFile(file) as tiff:
        series = _only_picture(tiff)
        page = series.keyframe
        if page.photometric > PHOTOMETRIC.RGB:
            return None
        if page.dtype is None:
            raise ValueError(f"its samples of {page.bitspersample} bits are of no known type")
        _check_whole(tiff, series)
        values, pixels = series.asarray(), next(iter(ome_pixels(tiff)), {})
        plane = [series.axes.index(axis) for axis in "YX"]
        values = np.moveaxis(values, plane, [0, 1]).reshape(*np.take(series.shape, plane), -1)
        has_alpha = any(each in _ALPHAS for each in page.extrasamples[:1])
        if page.photometric == PHOTOMETRIC.RGB or has_alpha:
            count = 3 if page.photometric == PHOTOMETRIC.RGB else 1
            colours, alpha = values[..., :count], values[..., count : count + 1]
        else:
            colours, alpha = values[..., rgb_order(tiff, pixels, values.shape[2])], None
        return Raster(
            colours,
            alpha if has_alpha else None,
            is_premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
            is_inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
            bits=stated_bits(page, pixels),
            orientation=int(page.tags.valueof("Orientation", 1)),
            profile=page.iccprofile,
        )


def _only_picture(tiff: tifffile.TiffFile) -> Any:
    """The largest series. Smaller ones are thumbnails, labels or the levels of a pyramid."""
    if not tiff.series:
        raise ValueError("it is truncated or damaged")
    areas = [each.keyframe.imagelength * each.keyframe.imagewidth for each in tiff.series]
    series = tiff.series[areas.index(max(areas))]
    stacked = math.prod(
        size for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YXSC"
    )
    if {"S", "C"} <= {*series.axes}:
        stacked *= series.shape[series.axes.index("C")]
    if (count := stacked * areas.count(max(areas))) > 1:
        raise ValueError(
            f"it holds {count} pages, which it does not name as red, green and blue channels; "
            "save the picture that you mean by itself"
        )
    if Image.MAX_IMAGE_PIXELS and max(areas) > (limit := 2 * Image.MAX_IMAGE_PIXELS):
        raise ValueError(f"its {max(areas):,} pixels are past the limit of {limit:,}")
    return series


def _check_whole(tiff: tifffile.TiffFile, series: Any) -> None:
    """tifffile passes over pages that are cut off, and fills missing pixels with zeros."""
    link_after_last_page = tiff.pages.next_page_offset
    tiff.filehandle.seek(link_after_last_page or 0)
    if any(tiff.filehandle.read(tiff.tiff.offsetsize)):
        raise ValueError("it is truncated or damaged")
    for page in series.pages:
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)) if page else ()
        if max(ends, default=math.inf) > tiff.filehandle.size:
            raise ValueError("it is truncated or damaged")


def rgb_order(tiff: tifffile.TiffFile, pixels: dict[str, Any], channels: int) -> list[int]:
    """Which channel is red, green and blue. Viewers show unnamed channels in that order."""
    if channels == 1:
        return [0]
    shown = _channel_colours(tiff, pixels) or list(range(channels))
    if sorted(shown) != [0, 1, 2] or channels != 3:
        raise ValueError(
            f"its {channels} channels are not red, green and blue; save it as a grey or RGB picture"
        )
    return [shown.index(each) for each in range(3)]


def _channel_colours(tiff: tifffile.TiffFile, pixels: dict[str, Any]) -> list[int]:
    """For each channel 0 if the file calls it red, 1 if green, 2 if blue, and otherwise -1."""
    channels = as_list(pixels.get("Channel", []))
    named = [_RGB_NAMES.get(str(each.get("Name")).lower(), -1) for each in channels]
    if named and -1 not in named:
        return named
    # OME packs a colour as the bytes R, G, B and A. ImageJ keeps a (3, 256) table for each channel.
    colours = [
        list((int(each["Color"]) % 2**32).to_bytes(4)[:3]) for each in channels if "Color" in each
    ] or [table[:, -1] for table in as_list((tiff.imagej_metadata or {}).get("LUTs", []))]
    if all(min(each) == max(each) for each in colours):  # white is the default, and says nothing
        return []
    return [int(np.argmax(each)) if np.count_nonzero(each) == 1 else -1 for each in colours]


def stated_bits(page: Any, pixels: dict[str, Any]) -> int | None:
    """Writers fill in the type's own width by default, so only a smaller depth tells anything."""
    width = 8 * page.dtype.itemsize
    if page.bitspersample < width:
        return int(page.bitspersample)
    top = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    stated = [
        int(pixels.get("SignificantBits", 0)),
        top.bit_length() if top & (top + 1) == 0 else 0,  # some writers give the brightest pixel
    ]
    return next((bits for bits in stated if 8 <= bits < width), None)


def ome_pixels(tiff: tifffile.TiffFile) -> list[dict[str, Any]]:
    """The `Pixels` element of each image in the OME metadata."""
    if not tiff.ome_metadata:
        return []
    images = tifffile.xml2dict(tiff.ome_metadata)["OME"].get("Image", [])
    return [each["Pixels"] for each in as_list(images)]


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
