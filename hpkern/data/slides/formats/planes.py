"""Reading any rectangle of one TIFF page, by decoding only the tiles or strips under it."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from tifffile import COMPRESSION, PHOTOMETRIC

from hpkern.data.slides.formats.reader import (
    READ_ERRORS,
    Box,
    damaged_tile,
    overlap,
    tiles_under,
    view,
)

_MAX_SEGMENT_BYTES = 256 << 20
_MAX_CACHED_BYTES, _CACHED_SEGMENTS = 1 << 20, 32
_FREE_TILE = 512  # For rows that are not compressed, of which any part can be read.

# The marker that tells a JPEG decoder that the three components are red, green and blue.
_ADOBE_RGB = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


class Plane:
    """The samples that a page stores together: all of them, or in a planar page one.

    No file stays open, so a process may hold any number of these, and may fork.
    """

    def __init__(self, page: Any, index: int, level: int) -> None:
        layout = page.keyframe
        self._path, self._level = Path(page.parent.filehandle.path), level
        _, depth, height, width, self.samples = layout.shaped
        self.dtype, self._extent = layout.dtype, Box(0, 0, width, height)
        self._stored_dtype = self.dtype.newbyteorder(page.parent.byteorder)
        self._segment = (
            (layout.tilewidth, layout.tilelength)
            if layout.is_tiled
            else (width, min(layout.rowsperstrip, height))
        )
        self._across = math.ceil(width / self._segment[0])
        count = self._across * math.ceil(height / self._segment[1])
        own = slice(index * count, (index + 1) * count)
        self._first = own.start
        self._offsets, self._sizes = np.array([page.dataoffsets[own], page.databytecounts[own]])
        if len(self._offsets) != count or depth != 1:
            raise ValueError("its list of tiles does not fit its size")

        self._has_raw_rows = not layout.is_tiled and layout.is_final
        self._segment_bytes = math.prod(self._segment) * self.samples * self.dtype.itemsize
        if self._segment_bytes > _MAX_SEGMENT_BYTES and not self._has_raw_rows:
            raise ValueError(
                f"it is compressed in pieces of {self._segment_bytes >> 20:,} MiB, and the limit "
                f"is {_MAX_SEGMENT_BYTES >> 20}; save it in tiles"
            )
        self.tile = (_FREE_TILE, _FREE_TILE) if self._has_raw_rows else self._segment
        self._decode = functools.partial(layout.decode, jpegtables=page.jpegtables)
        self._jpeg_start = _jpeg_start(layout, page.jpegtables, self.samples)

    def read(self, box: Box) -> tuple[np.ndarray, list[Box]]:
        """H×W×samples values, and the parts of the box that the file leaves out."""
        values, missing = np.empty((box.height, box.width, self.samples), self.dtype), []
        segment_at = _cached_segment if self._segment_bytes <= _MAX_CACHED_BYTES else Plane.segment
        for place in tiles_under(box, self._segment):
            part = overlap(place, box)
            target = view(values, box, part)
            if not self._sizes[self._index(place)]:
                target[:] = 0
                missing.append(part)
            elif self._has_raw_rows:
                self._read_rows(place, part, target)
            else:
                target[:] = view(segment_at(self, place), place, part)
        return values, missing

    def segment(self, place: Box) -> np.ndarray:
        """The decoded tile or strip that fills a place of the grid."""
        index, needed = self._index(place), overlap(place, self._extent)
        [data] = self._bytes(place, [self._offsets[index]], self._sizes[index])
        try:
            if self._jpeg_start is None:
                values = self._decode(data, self._first + index)[0][0]
            else:
                space = "RGB" if self.samples == 3 else "GRAY"
                values = simplejpeg.decode_jpeg(self._jpeg_start + data[2:], space)
        except READ_ERRORS as error:
            raise damaged_tile(self._level, needed, error) from error
        if values.shape[0] < needed.height or values.shape[1] < needed.width:
            raise damaged_tile(self._level, needed, "it is too small")
        return values

    def _read_rows(self, place: Box, part: Box, target: np.ndarray) -> None:
        pixel = self.samples * self.dtype.itemsize
        rows = np.arange(part.height) + part.y - place.y
        offsets = self._offsets[self._index(place)] + (rows * place.width + part.x) * pixel
        data = b"".join(self._bytes(part, offsets, part.width * pixel))
        target[:] = np.frombuffer(data, self._stored_dtype).reshape(target.shape)

    def _bytes(self, place: Box, offsets: Any, size: int) -> list[bytes]:
        with self._path.open("rb", buffering=0) as file:
            if max(offsets) + size > os.fstat(file.fileno()).st_size:
                raise damaged_tile(self._level, place, "the file ends before it")
            return [os.pread(file.fileno(), size, offset) for offset in offsets]

    def _index(self, place: Box) -> int:
        return place.y // place.height * self._across + place.x // place.width


# Neighbouring regions that are not on the file's own grid share tiles.
_cached_segment = functools.lru_cache(_CACHED_SEGMENTS)(Plane.segment)


def _jpeg_start(layout: Any, tables: bytes | None, samples: int) -> bytes | None:
    """What makes a whole JPEG of a segment without its first marker, if it is an ordinary one.

    tifffile's own decoder fills the rest of a damaged JPEG with grey, and simplejpeg raises.
    """
    is_jpeg = layout.compression == COMPRESSION.JPEG and not layout.jpegheader
    if not (is_jpeg and layout.bitspersample == 8 and samples in (1, 3)):
        return None
    start = tables[:-2] if tables else b"\xff\xd8"
    return start + _ADOBE_RGB if layout.photometric == PHOTOMETRIC.RGB and samples == 3 else start
