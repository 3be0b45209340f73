"""A slide's tissue as a data set."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from hpkern.data.slides.slide import Slide
from hpkern.data.slides.tissue import THUMBNAIL_SIDE, tile_grid, tissue_shares

_MAX_SIZE, _MAX_TILES = 8192, 1 << 26


class SlideTiles(Dataset[Any]):
    """The tiles of a slide that show tissue, row by row, as (3, size, size) uint8 sRGB.

    Args:
        slide: A `Slide`, or its file.
        size: A tile's side in pixels.
        pixel_size: The side of those pixels in micrometres. By default the slide's finest.
        min_tissue: The share of a tile that must be tissue. 0 takes every tile.
        transform: Is applied to each tile.

    Attributes:
        positions: (N, 2) int64: the x and y of each tile's corner, at full resolution.
        extent: A tile's width and height there.
        grid: The rows and columns of tiles that cover the slide.
        cells: (N, 2): each tile's row and column.
        thumbnail: A PIL image of the whole slide.
    """

    def __init__(
        self,
        slide: Slide | str | Path,
        size: int = 224,
        pixel_size: float | None = None,
        min_tissue: float = 0.25,
        transform: Callable[[Tensor], Any] | None = None,
    ) -> None:
        if not (isinstance(size, int) and 1 <= size <= _MAX_SIZE):
            raise ValueError(f"size must be a whole number from 1 to {_MAX_SIZE}, got {size!r}")
        if not 0 <= min_tissue <= 1:
            raise ValueError(f"min_tissue must lie in [0, 1], got {min_tissue}")
        self.slide = slide if isinstance(slide, Slide) else Slide(slide)
        self.size, self.transform = size, transform
        self.extent = _extent(self.slide, size, pixel_size)
        self.grid = tile_grid(self.slide, self.extent)
        if math.prod(self.grid) > _MAX_TILES:
            raise ValueError(
                f"a slide may have {_MAX_TILES:,} tiles at most, got {math.prod(self.grid):,}; "
                "choose larger tiles or pixels"
            )
        shares, self.thumbnail = tissue_shares(self.slide, self.extent)
        self.thumbnail.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        self.cells = np.argwhere(shares >= min_tissue)
        self.positions = torch.from_numpy(self.cells[:, ::-1] * self.extent).round().long()

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, index: int) -> Any:
        x, y = self.cells[int(index), ::-1] * self.extent
        pixels = self.slide.read(x, y, *self.extent, (self.size, self.size))
        tile = torch.from_numpy(pixels).movedim(-1, 0)
        return tile if self.transform is None else self.transform(tile)


def _extent(slide: Slide, size: int, pixel_size: float | None) -> tuple[float, float]:
    if pixel_size is None:
        return size, size
    if not 0 < pixel_size < math.inf:
        raise ValueError(f"pixel_size must be positive, in micrometres, got {pixel_size}")
    if slide.pixel_size is None:
        raise ValueError(
            f"{slide.path} does not say how large its pixels are; choose no pixel size, to take "
            "them as they are"
        )
    width, height = (size * pixel_size / own for own in slide.pixel_size)
    return width, height
