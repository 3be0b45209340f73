"""Where a slide has tissue, in whatever staining."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hpkern.data.slides.slide import Slide
from hpkern.ops.color.functional import gamut_weights
from hpkern.stain.artefacts import could_be_glass
from hpkern.stain.staining import ANY_TISSUE
from hpkern.stain.tissue import GLASS_FILL, measuring_backend

_POINTS_PER_TILE = 8  # Along a side, in the overview.
THUMBNAIL_SIDE = 600  # The overview has at least this, for pictures.
_MIN_GLASS_SHARE = 0.02

_SEARCH_PIXELS, _MAX_SEARCHED_LEVEL = 1 << 21, 1 << 26  # Of a sample's overview, and of its level.
_MIN_SAMPLED_SHARE = 0.1
_MIN_CONTRAST = 5  # The deviation of green in tissue, in levels. Glass and ink are flat.
_GLASS_TILES = 4  # They show the colour of the glass, and what is bright on this slide.
# Where tissue is scarce, the search ends after this many tiles, given this share of its count.
_ENOUGH_PROBES, _ENOUGH_SHARE = 2048, 0.25

# A slide is not brightfield if its median level is this dark, and hardly anything is this bright.
_DARK, _BRIGHT, _MIN_BRIGHT_SHARE = 50, 130, 0.005


def tile_grid(slide: Slide, extent: tuple[float, float]) -> tuple[int, int]:
    """The rows and columns of tiles of this width and height that cover a slide."""
    return math.ceil(slide.height / extent[1]), math.ceil(slide.width / extent[0])


def tissue_shares(
    slide: Slide, extent: tuple[float, float], max_pixels: int = 1 << 24
) -> tuple[np.ndarray, Image.Image]:
    """The share of tissue in each tile of a grid, as (rows, columns); and the slide's overview.

    Args:
        extent: A tile's width and height, in pixels at full resolution.
        max_pixels: Of the overview.
    """
    overview, downsample = slide.overview(_overview_downsample(slide, min(extent), max_pixels))
    _check_brightfield(slide, overview)
    rows, columns = tile_grid(slide, extent)
    covered = 0, 0, columns * extent[0] / downsample, rows * extent[1] / downsample
    mask = Image.fromarray(_is_tissue(overview, _glass(overview)) * np.uint8(255))
    mask = mask.crop((0, 0, math.ceil(covered[2]), math.ceil(covered[3])))
    shares = np.asarray(mask.resize((columns, rows), Image.Resampling.BOX, covered)) / 255
    return shares, Image.fromarray(overview)


def sample_tissue(slide: Slide | str | Path, count: int = 64) -> list[Tensor]:
    """Tiles from all over a slide's tissue, for `fit`, `fit_source` or `estimate_stains`.

    They are (3, H, W) uint8, about 256 pixels a side at full resolution, and the same at every
    call. A few tiles of glass come with them.
    """
    slide = slide if isinstance(slide, Slide) else Slide(slide)
    tissue: list[np.ndarray] = []
    others: list[tuple[float, np.ndarray]] = []
    for probes, tile in enumerate(_shuffled_tiles(slide), 1):
        coarse = tile[::4, ::4]
        share = _is_tissue(coarse, np.full(3, GLASS_FILL)).mean()
        if share >= _MIN_SAMPLED_SHARE and coarse[..., 1].std() >= _MIN_CONTRAST:
            tissue.append(tile)
        else:  # The richest will do if there is nothing better.
            others = sorted([*others, (share, tile)], key=lambda pair: -pair[0])[:_GLASS_TILES]
        if len(tissue) >= count * (1 if probes < _ENOUGH_PROBES else _ENOUGH_SHARE):
            break
    tiles = [*tissue, *(tile for _, tile in others)]
    if tiles:
        _check_brightfield(slide, np.concatenate([x[::8, ::8].reshape(-1, 1, 3) for x in tiles]))
    return [torch.from_numpy(tile).movedim(-1, 0) for tile in tiles]


def _shuffled_tiles(slide: Slide) -> Iterator[np.ndarray]:
    """Where a coarse level shows the tissue at little cost, only the tiles that have some."""
    side = slide.tile_side // 2
    rows, columns = tile_grid(slide, (side, side))
    level = slide.reader.levels[slide.level_for(_overview_downsample(slide, side, _SEARCH_PIXELS))]
    places = np.arange(rows * columns)
    if level.downsample > 1 and level.width * level.height <= _MAX_SEARCHED_LEVEL:
        places = np.flatnonzero(tissue_shares(slide, (side, side), _SEARCH_PIXELS)[0])
    for place in np.random.default_rng(0).permutation(places).tolist():
        x, y = place % columns * side, place // columns * side
        yield slide.read(x, y, min(side, slide.width - x), min(side, slide.height - y))


def _overview_downsample(slide: Slide, side: float, max_pixels: int) -> float:
    """The overview may be up to twice as fine as is asked for."""
    least = 2 * math.sqrt(slide.width * slide.height / max_pixels)
    return max(min(side / _POINTS_PER_TILE, max(slide.width, slide.height) / THUMBNAIL_SIDE), least)


def _glass(overview: np.ndarray) -> np.ndarray:
    """The colour of the glass, which is what is pale and flat. Pure white may be unscanned."""
    step = math.ceil(math.sqrt(overview.size / 3e5))
    here, beside = (overview[::step, x : overview.shape[1] - 1 + x : step] for x in (0, 1))
    is_glass = (np.abs(here.astype(np.int16) - beside) <= 1).all(2) & could_be_glass(here)
    is_white = (here == 255).all(2)
    for pixels in is_glass & ~is_white, is_white:
        if pixels.sum() > _MIN_GLASS_SHARE * pixels.size:
            return np.median(here[pixels], 0)
    return np.full(3, GLASS_FILL)


def _is_tissue(pixels: np.ndarray, glass: np.ndarray) -> np.ndarray:
    gamut = ANY_TISSUE * np.append(255 / glass, 1).astype(np.float32)
    images = torch.from_numpy(pixels).movedim(-1, 0)[None]
    return gamut_weights(images, torch.from_numpy(gamut), measuring_backend())[0, 0].numpy() >= 1


def _check_brightfield(slide: Slide, pixels: np.ndarray) -> None:
    few = pixels.reshape(-1, 3)[:: pixels.size // 30_000 + 1]
    is_dark = np.median(few) < _DARK and (few.min(1) > _BRIGHT).mean() < _MIN_BRIGHT_SHARE
    if is_dark:
        raise ValueError(
            f"{slide.path} has a dark background, as a fluorescence scan does, and only "
            "brightfield slides are taken"
        )
