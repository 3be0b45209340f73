"""One whole-slide image."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hpkern.data.images.profiles import to_srgb
from hpkern.data.slides.formats import open_reader
from hpkern.data.slides.formats.reader import Box, Reader, errors_naming, overlap, tiles_under, view
from hpkern.data.slides.threads import in_threads

MAX_SIDE = 1 << 20  # A whole glass slide has a third of this at the finest resolution in use.
_MAX_READ_PIXELS = 1 << 29
_BLOCK_SIDE = 1024
_MAX_REDUCTION = 512


class Slide:
    """A brightfield slide in any format that OpenSlide reads, or in OME-TIFF.

    It may be read from several threads, pickled, and given to DataLoader workers. It needs no
    closing.

    Args:
        scene: Which scan to read, of an OME-TIFF that has several.

    Attributes:
        width, height: In pixels at full resolution.
        pixel_size: Their width and height in micrometres, or None if the file does not say.
        scenes: How many scans the file has.
    """

    def __init__(self, path: str | Path, scene: int = 0) -> None:
        self.path, self.scene = Path(path), scene
        self._absolute_path = self.path.absolute()
        self._opened: tuple[int, Reader] | None = os.getpid(), open_reader(self.path, scene)
        self.width, self.height, _ = self.reader.levels[0]
        self.pixel_size, self.scenes = self.reader.pixel_size, self.reader.scenes
        if not 0 < min(self.width, self.height) <= max(self.width, self.height) <= MAX_SIDE:
            raise ValueError(f"a slide's sides must be 1 to {MAX_SIDE:,} pixels, got {self}")

    def __repr__(self) -> str:
        scene = f", scene {self.scene}" if self.scenes > 1 else ""
        return f"Slide({self.path}{scene}, {self.width}×{self.height})"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_opened": None}

    @property
    def reader(self) -> Reader:
        """Each process opens its own, since a forked one could share its parent's open files."""
        if self._opened is None or self._opened[0] != os.getpid():
            self._opened = os.getpid(), open_reader(self._absolute_path, self.scene)
        return self._opened[1]

    def read(
        self, x: float, y: float, width: float, height: float, size: tuple[int, int] | None = None
    ) -> np.ndarray:
        """A region as H×W×3 uint8 sRGB. What was not scanned, or lies outside, is white.

        Args:
            x, y, width, height: In pixels at full resolution.
            size: The result's width and height. It is resized from the nearest finer level.
        """
        size = size or (round(width), round(height))
        if not (width > 0 and height > 0 and min(size) > 0):
            raise ValueError(f"a region must not be empty, got {width}×{height} as {size}")
        level = self.level_for(min(width / size[0], height / size[1]))
        region = np.array([x, y, x + width, y + height]) / self.reader.levels[level].downsample
        corners, step = region.round(), max((region[2:] - region[:2]) / size)
        if np.abs(region - corners).max() < 1e-6 and (corners[2:] - corners[:2] == size).all():
            return self.to_srgb(
                self.read_stored(level, Box(int(corners[0]), int(corners[1]), *size))
            )
        # With a margin for the filter, neighbouring regions join up.
        left, top = (math.floor(each - step - 1) for each in region[:2])
        right, bottom = (math.ceil(each + step + 1) for each in region[2:])
        image = Image.fromarray(self.read_stored(level, Box(left, top, right - left, bottom - top)))
        inside = tuple(region - (left, top, left, top))
        return self.to_srgb(np.array(image.resize(size, Image.Resampling.BILINEAR, inside)))

    def overview(self, downsample: float) -> tuple[np.ndarray, float]:
        """The whole slide, reduced by a factor of half to all of `downsample`; and that factor.

        A slide without coarse levels is read through, in bounded memory.
        """
        level = self.level_for(downsample)
        width, height, own = self.reader.levels[level]
        factor = min(2 ** int(math.log2(max(downsample / own, 1))), _MAX_REDUCTION)

        def reduced(box: Box) -> np.ndarray:
            return np.asarray(Image.fromarray(self.read_stored(level, box)).reduce(factor))

        whole = np.empty((math.ceil(height / factor), math.ceil(width / factor), 3), np.uint8)
        boxes = self.blocks(level, math.lcm(factor, self.tile_side))
        parts = in_threads(reduced, boxes, boxes[0].width * boxes[0].height)
        for box, part in zip(boxes, parts, strict=True):
            whole[box.y // factor :, box.x // factor :][: part.shape[0], : part.shape[1]] = part
        return self.to_srgb(whole), own * factor

    def level_for(self, downsample: float) -> int:
        """The coarsest level that has all the detail of this reduction, or all but a trace."""
        fits = (each.downsample <= 1.02 * downsample for each in self.reader.levels[1:])
        return sum(fits)

    @property
    def tile_side(self) -> int:
        """A side near 512 for tiles that cut none of the file's own, if there is one."""
        own = math.lcm(*self.reader.tile, 16)
        return own * (512 // own) if own <= 512 else 512

    def blocks(self, level: int, multiple: int) -> list[Box]:
        """Boxes that cover a level and are quick to read. Their corners lie at the `multiple`s."""
        whole, (stored_width, stored_height) = (
            Box(0, 0, *self.reader.levels[level][:2]),
            self.reader.tile,
        )
        is_in_strips = stored_width >= self.width > _BLOCK_SIDE
        width, height = (whole.width, 1) if is_in_strips else (_BLOCK_SIDE, _BLOCK_SIDE)
        width, height = (
            multiple * max(side // multiple, math.ceil(stored / multiple))
            for side, stored in [(width, stored_width), (height, stored_height)]
        )
        return [overlap(each, whole) for each in tiles_under(whole, (width, height))]

    def read_stored(self, level: int, box: Box) -> np.ndarray:
        """A box of a level's own pixels, before the ICC profile is applied."""
        if box.width * box.height > _MAX_READ_PIXELS:
            raise ValueError(f"one read takes {_MAX_READ_PIXELS:,} pixels at most, got {box}")
        reader = self.reader
        inside = overlap(box, Box(0, 0, *reader.levels[level][:2]))
        with errors_naming(self.path):
            if inside == box:
                return reader.read(level, box)
            pixels = np.full((box.height, box.width, 3), 255, np.uint8)
            if inside.width and inside.height:
                view(pixels, box, inside)[:] = reader.read(level, inside)
            return pixels

    def to_srgb(self, stored: np.ndarray) -> np.ndarray:
        if not (profile := self.reader.profile):
            return stored
        with errors_naming(self.path):
            return np.array(to_srgb(Image.fromarray(stored), profile))
