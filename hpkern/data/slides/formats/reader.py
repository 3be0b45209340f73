"""What a reader of slides supplies."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from openslide import OpenSlideError

# tifffile and its codecs raise whatever a damaged file leads them to.
READ_ERRORS = (
    *(ValueError, RuntimeError, LookupError, TypeError, ArithmeticError, struct.error),
    *(SyntaxError, OpenSlideError),
)

# A coarser resolution in a TIFF's tags is a screen's or a printer's, which writers put by default.
MAX_TAGGED_PIXEL_SIZE = 20


class Box(NamedTuple):
    """A rectangle of pixels."""

    x: int
    y: int
    width: int
    height: int

    def __str__(self) -> str:
        return f"x={self.x}, y={self.y} ({self.width}×{self.height} pixels)"


class Level(NamedTuple):
    """One resolution. Its pixels are `downsample` of the finest ones wide."""

    width: int
    height: int
    downsample: float


class Reader:
    """Several threads may read at once.

    Attributes:
        levels: From the finest on.
        tile: The width and height of the pieces in which the finest level is stored.
        pixel_size: The width and height of a finest pixel in micrometres, if the file says.
        profile: The ICC profile.
        is_lossless: Whether the pixels are known to have been stored without loss.
        scenes: How many separate scans the file holds.
        unread_pictures: The sizes of further pictures in the file that may or may not be tissue.
    """

    levels: list[Level]
    tile: tuple[int, int]
    pixel_size: tuple[float, float] | None
    profile: bytes | None
    is_lossless = False
    scenes = 1
    unread_pictures: Sequence[tuple[int, int]] = ()

    def read(self, level: int, box: Box) -> np.ndarray:
        """H×W×3 uint8 as stored, in the level's own pixels. What was not scanned is white."""
        raise NotImplementedError


def damaged_tile(level: int, box: Box, cause: Exception | str) -> ValueError:
    where = f" of level {level}" if level else ""
    return ValueError(f"the tile at {box}{where} is damaged: {cause}")


def tiles_under(box: Box, tile: tuple[int, int]) -> Iterator[Box]:
    """The tiles of a grid that meet a box, row by row."""
    width, height = tile
    for y in range(box.y - box.y % height, box.y + box.height, height):
        for x in range(box.x - box.x % width, box.x + box.width, width):
            yield Box(x, y, width, height)


def overlap(first: Box, second: Box) -> Box:
    x, y = max(first.x, second.x), max(first.y, second.y)
    right = min(first.x + first.width, second.x + second.width)
    bottom = min(first.y + first.height, second.y + second.height)
    return Box(x, y, max(right - x, 0), max(bottom - y, 0))


def view(pixels: np.ndarray, place: Box, part: Box) -> np.ndarray:
    """A part of the pixels that fill a place."""
    top, left = part.y - place.y, part.x - place.x
    return pixels[top : top + part.height, left : left + part.width]


@contextlib.contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    try:
        yield
    except READ_ERRORS as error:
        raise ValueError(f"cannot read {path}: {error}") from error
