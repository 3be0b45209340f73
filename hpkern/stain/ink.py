"""Finding translucent marker ink over H&E.

Dense tissue casts a shade (see shade.py) as ink does, but mainly in green, which both stains
absorb. The shade of ink has an excess of red or blue. So has that of a nucleus or a red cell, but
only ink keeps it up across a large connected region. For ink without that excess, see strokes.py.
"""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hpkern.stain.grid import EDGES, SIDE, dilated, enlarged, eroded, grid_of, regions
from hpkern.stain.shade import RADIUS, SPREAD, Ink, ceiling_of, has_border, is_dim, shade_of
from hpkern.stain.staining import H_AND_E
from hpkern.stain.strokes import find_strokes
from hpkern.stain.tissue import count

# From a shade to its excess over the stains' own. The rows suit blue, black and red ink.
_EXCESSES = np.array([[1, -0.55, 0], [0.4, -0.58, 0.6], [0, -0.65, 1]], np.float32)
_MIN_GLASS_GREEN = 0.8  # As a share of its brightest channel.
_MIN_GLASS_LEVEL, _MAX_GLASS_NOISE = 150, 4

# Ink has one of three excesses all along a stroke, over a blot, or along an edge of the image,
# where there may be only a sliver of it. They lie just beyond 850 tiles of five H&E collections.
_STROKE, _MIN_LENGTH = np.array([0.2, 0.09, 0.18]), 48
_BLOT, _MIN_AREA = np.array([0.4, 0.22, 0.32]), 100
_SLIVER = np.array([0.3, 0.18, 0.25])

# Those tiles have at least this side. In a smaller image, what is nearby fits into one nucleus, and
# the excesses of tissue grow with this power of the ratio.
_TILE_SIDE, _GROWTH = 150, 0.75

_MIN_SHARE = 0.4  # Beside its surest part, the same ink may have this share of the excess.
_TIP_LENGTH, _TIP_WIDTH = 4, RADIUS + 1
_MAX_TAKEN = 0.5  # If more of a region is known ink, it is that ink, found by another colour.

# With these, none of 1,250 tiles of real tissue and blood has any marker.
_MARKER_STRICTNESS, _MAX_MARKER_RED, _MIN_TISSUE_IN_RED = (1.15, 1.7), 1.25, 1 / 3


def find_ink(image: Tensor, grid: np.ndarray, white: np.ndarray | None = None) -> Tensor | None:
    """A (1, H, W) mask of the ink in a (3, H, W) image, or None.

    Args:
        grid: The image's `grid_of`.
        white: The brightest red, green and blue of its slide. By default the image's own.
    """
    strokes, others = _inks(image, grid, white, (1, 1))
    return _mask(image, strokes + others)


def find_marker(image: Tensor, white: np.ndarray | None = None) -> Tensor | None:
    """`find_ink` for a part of a slide, where a mistake would be a seam.

    It takes only ink that is plain to see. Red may be the blood in a vessel, so it must be a smooth
    stroke, with colours that would otherwise pass for tissue.
    """
    if not image.numel():
        return None
    grid = grid_of(image)
    strokes, others = _inks(image, grid, white, _MARKER_STRICTNESS)
    inks = [each for each in strokes if not _is_red(each) or _passes_for_tissue(grid[:, each.mask])]
    return _mask(image, inks + [each for each in others if not _is_red(each)])


def _is_red(ink: Ink) -> bool:
    return bool(ink.ceiling[0] >= _MAX_MARKER_RED * ink.ceiling[1:].max())


def _passes_for_tissue(points: np.ndarray) -> bool:
    inside = count(torch.from_numpy(points)[None, :, None], H_AND_E.tissue[None]).item()
    return bool(inside >= _MIN_TISSUE_IN_RED * points.shape[1])


def _inks(
    image: Tensor, grid: np.ndarray, white: np.ndarray | None, strictness: tuple[float, float]
) -> tuple[list[Ink], list[Ink]]:
    """Smooth strokes, and other ink. `strictness` multiplies their least jump and least excess."""
    if min(image.shape[1:]) < SIDE:
        return [], []
    white = grid.reshape(3, -1).max(1) if white is None else white
    if white[1] < _MIN_GLASS_GREEN * white.max():  # There is no glass, and red is nearest to it.
        white = np.full(3, white.max())
    growth = max(_TILE_SIDE / image[0].numel() ** 0.5, 1) ** _GROWTH
    for_jump, for_excess = (growth * each for each in strictness)

    # Strokes come first, because their outlines take in less of the dense tissue beside them.
    brightest = dilated(grid, RADIUS)
    strokes, taken = [], np.zeros((SIDE, SIDE), bool)
    for ink in find_strokes(grid, brightest, white, for_jump):
        if taken[ink.mask].mean() < _MAX_TAKEN and not _is_dim_glass(grid[:, ink.mask]):
            strokes.append(ink)
            taken |= ink.mask
    others = _excessive(grid, brightest, white, for_excess, taken)
    return strokes, [*others, *_slivers(grid, white, for_excess)]


def _mask(image: Tensor, inks: list[Ink]) -> Tensor | None:
    if not inks:
        return None
    return functools.reduce(torch.logical_or, (_in_image(image, each) for each in inks))[None]


def _excesses(brightest: np.ndarray, white: np.ndarray) -> np.ndarray:
    """Of (3, ...) levels. They are 0 where there is hardly any shade."""
    excesses = _EXCESSES @ shade_of(brightest, white)
    return excesses.reshape(brightest.shape) * is_dim(brightest, white)


def _excessive(
    grid: np.ndarray, brightest: np.ndarray, white: np.ndarray, strictness: float, taken: np.ndarray
) -> Iterator[Ink]:
    """The strokes and blots that have an excess, apart from those that are `taken`."""
    # A quarter of the points is enough to tell that most images have none.
    is_weak = _excesses(brightest[:, ::2, ::2].copy(), white) > strictness * _STROKE[:, None, None]
    if np.count_nonzero(is_weak) < _MIN_LENGTH // 4:
        return
    candidates = []
    for excess, low, high in zip(_excesses(brightest, white), _STROKE, _BLOT, strict=True):
        for region in _large_regions(excess > strictness * low, excess > strictness * high):
            if _is_dim_glass(grid[:, region]):
                continue
            typical = np.quantile(excess[region], 0.75)
            surest, likely = region & (excess >= typical), excess > _MIN_SHARE * typical
            candidates.append((typical / low, surest, likely))

    # An ink may have several of the excesses. The clearest of them finds its outline best.
    for _, surest, likely in sorted(candidates, key=lambda each: -each[0]):
        if taken[surest].mean() < _MAX_TAKEN:
            ink = _outline(brightest, surest, likely)
            if has_border(ink.mask, brightest):
                taken = taken | ink.mask
                yield ink


def _is_dim_glass(points: np.ndarray) -> bool:
    """As ink, it would be so thin that its outline took in any dense tissue beside it."""
    low, high = np.quantile(points, [0.5, 0.8], axis=1)
    return bool(low.min() >= _MIN_GLASS_LEVEL and (high - low).max() <= _MAX_GLASS_NOISE)


def _large_regions(weak: np.ndarray, strong: np.ndarray) -> Iterator[np.ndarray]:
    """The connected regions of `weak` points that are long, or hold many `strong` ones."""

    def is_large(points: np.ndarray) -> bool:
        length = max(np.count_nonzero(points.any(0)), np.count_nonzero(points.any(1)))
        return bool(length >= _MIN_LENGTH or np.count_nonzero(points & strong) >= _MIN_AREA)

    if np.count_nonzero(weak) >= _MIN_LENGTH and is_large(weak):
        numbers = regions(weak)
        sizes = np.bincount(numbers[weak])
        yield from filter(is_large, (numbers == x for x in np.flatnonzero(sizes >= _MIN_LENGTH)))


def _outline(brightest: np.ndarray, surest: np.ndarray, likely: np.ndarray) -> Ink:
    """All that is connected to the surest points and no brighter than they, without small holes."""
    ceiling = ceiling_of(brightest, surest)
    centres = likely & (brightest <= ceiling[:, None, None]).all(0)
    numbers = regions(dilated(centres, RADIUS))
    mask = np.isin(numbers, np.unique(numbers[surest & centres]))
    return Ink(eroded(dilated(mask, RADIUS + 1), RADIUS + 1), ceiling)


def _slivers(grid: np.ndarray, white: np.ndarray, strictness: float) -> Iterator[Ink]:
    """Ink along an edge that is too narrow to hold a square of nearby points."""
    # Both halves of the edge must show it, or it could be the end of a stroke beside dark tissue.
    halves = grid.reshape(3, -1).take(EDGES, 1).reshape(3, len(EDGES), 2, -1).max(3)
    if not is_dim(halves, white).all(1).any():
        return
    is_ink = _excesses(halves, white).min(2) > strictness * _SLIVER[:, None]
    for edge in np.flatnonzero(is_ink.any(0)).tolist():
        ceiling, mask = SPREAD * halves[:, edge].max(1), np.zeros((SIDE, SIDE), bool)
        # Turned so, the edge is the first row.
        rows, marks = (np.rot90(each, edge, (-2, -1)) for each in (grid, mask))
        is_dark = (rows[:, : 2 * RADIUS + 1] <= ceiling[:, None, None]).all((0, 2))
        if not is_dark.all():
            marks[: is_dark.argmin()] = True
            yield Ink(mask, ceiling)


def _in_image(image: Tensor, ink: Ink) -> Tensor:
    """The ink's border lies between two grid points, and there each pixel's own colour decides."""
    # Where a stroke meets an edge aslant, its tip is too narrow to cast a shade.
    tips = dilated(ink.mask, _TIP_LENGTH)
    tips[_TIP_WIDTH:-_TIP_WIDTH, _TIP_WIDTH:-_TIP_WIDTH] = False
    near = enlarged(dilated(ink.mask, 1) | tips, image)
    for channel, level in zip(image, ink.ceiling.clip(max=255).astype(int).tolist(), strict=True):
        near &= channel <= ((level + 0.5) / 255 if image.is_floating_point() else level)
    return near | enlarged(eroded(ink.mask, 1), image)
