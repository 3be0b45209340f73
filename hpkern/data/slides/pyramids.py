"""Writing tiled, pyramidal OME-TIFF files. They hold pixels and their size, and nothing else."""

import itertools
import math
import threading
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, Literal

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

Compression = Literal["jpeg", "deflate"]
PixelSize = tuple[float, float] | None

JPEG_QUALITY = 90
_OPTIONS: dict[Compression, dict[str, Any]] = {
    "jpeg": {"compression": "jpeg", "subsampling": (1, 1)},  # Chroma holds the nuclei's edges too.
    "deflate": {"compression": "zlib", "predictor": True},
}
_MAP_TILE = 256


class PyramidWriter:
    """Takes the finest level of an RGB picture in blocks, from any threads and in any order.

    The file starts as a pyramid whose tiles are all missing. Each tile is appended as it comes, and
    a halved copy goes into its parent, which is appended once all its children have come. At the
    end the lists of the tiles' places are filled in. If the blocks come row by row, only about one
    row of unfinished parents is in memory.
    """

    def __init__(
        self,
        path: Path,
        size: tuple[int, int],
        tile: int,
        pixel_size: PixelSize,
        compression: Compression,
    ) -> None:
        self._path, self._tile, self._compression = path, tile, compression
        self._shapes = _level_shapes(size[::-1], tile)
        grids = [tuple(math.ceil(side / tile) for side in shape) for shape in self._shapes]
        self._places = [np.zeros((2, *grid), np.int64) for grid in grids]  # Offsets and lengths.
        self._parents: dict[tuple[int, int, int], tuple[np.ndarray, int]] = {}
        self._lock = threading.Lock()
        with tifffile.TiffWriter(path, bigtiff=True, ome=True) as writer:
            for level, shape in enumerate(self._shapes):
                writer.write(
                    itertools.repeat(b"", math.prod(grids[level])),
                    shape=(*shape, 3),
                    dtype=np.uint8,
                    photometric="rgb",
                    tile=(tile, tile),
                    **_OPTIONS[compression],
                    **_level_options(level, len(grids), pixel_size, {"axes": "YXS"}),
                )
        self._file: IO[bytes] = path.open("ab")

    def __enter__(self) -> "PyramidWriter":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._file.close()
        if failure is None:
            self._fill_in_places()

    def add(self, x: int, y: int, pixels: np.ndarray) -> None:
        """H×W×3 uint8 that starts at a tile's corner, and ends at one or at the picture's edge."""
        tile = self._tile
        for top, left in itertools.product(*(range(0, side, tile) for side in pixels.shape[:2])):
            part = pixels[top : top + tile, left : left + tile]
            self._add_tile(0, (y + top) // tile, (x + left) // tile, np.ascontiguousarray(part))

    def _add_tile(self, level: int, row: int, column: int, pixels: np.ndarray) -> None:
        data = self._encode(pixels)
        with self._lock:
            self._places[level][:, row, column] = self._file.tell(), len(data)
            self._file.write(data)
        if level + 1 == len(self._shapes):
            return
        half, tile = _halved(pixels), self._tile
        key = level + 1, row // 2, column // 2
        with self._lock:
            if key not in self._parents:
                height, width = np.minimum(self._shapes[level + 1] - tile * np.array(key[1:]), tile)
                self._parents[key] = np.empty((height, width, 3), np.uint8), height * width * 3
            parent, missing = self._parents.pop(key)
            corner = parent[row % 2 * tile // 2 :, column % 2 * tile // 2 :]
            corner[: half.shape[0], : half.shape[1]] = half
            if missing > half.size:
                self._parents[key] = parent, missing - half.size
                return
        self._add_tile(*key, parent)

    def _encode(self, pixels: np.ndarray) -> bytes | bytearray:
        if pixels.shape[:2] != (self._tile, self._tile):  # Any other filling would ring in a JPEG.
            pixels = np.pad(
                pixels, [*((0, self._tile - x) for x in pixels.shape[:2]), (0, 0)], "edge"
            )
        if self._compression == "jpeg":
            return imagecodecs.jpeg8_encode(pixels, JPEG_QUALITY, subsampling="444")
        return imagecodecs.deflate_encode(
            imagecodecs.delta_encode(pixels, axis=1).tobytes(), level=1
        )

    def _fill_in_places(self) -> None:
        assert all(each.all() for each in self._places), "the blocks must cover the picture"
        with tifffile.TiffFile(self._path, mode="r+", is_ome=False) as tiff:
            pages = [tiff.pages.first, *(tiff.pages.first.pages or ())]
            for page, places in zip(pages, self._places, strict=True):
                for name, values in zip(("TileOffsets", "TileByteCounts"), places, strict=True):
                    page.aspage().tags[name].overwrite(values.ravel().tolist(), dtype="Q")


def write_channels(
    path: Path, channels: np.ndarray, names: Sequence[str], pixel_size: PixelSize
) -> None:
    """Write (C, H, W) uint8 that fits in memory, without loss."""
    metadata = {"axes": "CYX", "Channel": {"Name": [*map(_printable, names)]}}
    levels = len(
        _level_shapes(channels.shape[1:], min(_MAP_TILE, math.ceil(max(channels.shape[1:]) / 2)))
    )
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as writer:
        for level in range(levels):
            writer.write(
                channels,
                photometric="minisblack",
                tile=(_MAP_TILE, _MAP_TILE),
                **_OPTIONS["deflate"],
                **_level_options(level, levels, pixel_size, metadata),
            )
            channels = np.stack([_halved(each) for each in channels])


def _printable(text: str) -> str:
    """XML has no way to hold control characters."""
    return "".join(each if each.isprintable() else " " for each in text)


def _halved(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).reduce(2))


def _level_shapes(shape: Sequence[int], last_side: int) -> list[tuple[int, ...]]:
    shapes = [tuple(shape)]
    while max(shapes[-1]) > last_side:
        shapes.append(tuple(math.ceil(side / 2) for side in shapes[-1]))
    return shapes


def _level_options(
    level: int, levels: int, pixel_size: PixelSize, metadata: dict[str, Any]
) -> dict[str, Any]:
    """The arguments of `TiffWriter.write` that make a page this level of an OME pyramid."""
    # tifffile's own UUID would hold this machine's network address.
    metadata = metadata | {"UUID": str(uuid.uuid4())}
    options: dict[str, Any] = {}
    if pixel_size:
        metadata |= {"PhysicalSizeX": pixel_size[0], "PhysicalSizeY": pixel_size[1]}
        per_centimetre = [1e4 / (each * 2**level) for each in pixel_size]
        options = {"resolution": per_centimetre, "resolutionunit": "CENTIMETER"}
    if level == 0:
        return options | {"subifds": levels - 1, "metadata": metadata}
    return options | {"subfiletype": tifffile.FILETYPE.REDUCEDIMAGE, "metadata": None}
