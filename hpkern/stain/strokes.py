"""Finding ink that is so thin, or so purple, that some laboratory's tissue has the same shade.

Such ink still differs from the rest of its own image. Its hue jumps at its border, and that border
is smooth, whereas a patch of dense tissue is ragged and has bright gaps. On glass it is flat.
"""

from collections.abc import Iterator

import numpy as np

from hpkern.stain.grid import dilated, eroded, regions
from hpkern.stain.shade import RADIUS, Ink, ceiling_of, has_border, is_dim, shade_of

# From a shade to its hues, in which H&E has little. The rows suit blue, black, red and purple ink.
_HUES = np.array([[1, -0.4, -0.6], [0.4, -0.55, 0.6], [-0.3, -0.5, 1], [0.3, 0.4, -1]], np.float32)
_MIN_HUE = np.array([0.14, 0.09, 0.12, 0.16], np.float32)[:, None, None]  # Over the image's own.

# The jump at a perfectly smooth border. With these, 1,250 real tiles have no ink except for blood.
_MIN_JUMP = np.array([0.17, 0.115, 0.14, 0.21], np.float32)
_MIN_AREA, _MAX_ROUGHNESS = 220, 0.8

_MIN_TEXTURE = 0.06  # By this share, tissue is darker in green than the brightest point nearby.
_MIN_TISSUE_BESIDE = 16
_MIN_PURPLE_ON_GLASS = 0.3


def find_strokes(
    grid: np.ndarray, brightest: np.ndarray, white: np.ndarray, strictness: float
) -> Iterator[Ink]:
    """The clearest first. One stroke may be found by several of its hues."""
    # A ninth of the points is enough to tell that most images have none.
    few = brightest[:, 1::3, 1::3].copy()
    hues, own = _hues(few, white)
    is_likely = (hues - own > _MIN_JUMP[:, None, None]) & is_dim(few, white)
    is_likely[3] |= hues[3] > _MIN_PURPLE_ON_GLASS
    is_solid = is_likely[:, 1:] & is_likely[:, :-1]
    counts = (is_solid[..., 1:] & is_solid[..., :-1]).sum((1, 2))
    if counts.max() < _MIN_AREA // 36:
        return

    hues, dim = _hues(brightest, white)[0], is_dim(brightest, white)
    is_textured = brightest[1] - grid[1] > _MIN_TEXTURE * brightest[1] + 2
    found = []
    for index in np.flatnonzero(counts >= _MIN_AREA // 36):
        hue = hues[index] - own[index]
        for region in _large((hue > _MIN_HUE[index]) & dim):
            core = _opened(region & (hue > np.quantile(hue[region], 0.6) / 2), 1)
            found.append((_jump(core, hue, is_textured) / _MIN_JUMP[index], core))
    is_purple = dim & (hues[3] > _MIN_PURPLE_ON_GLASS)
    found += [(strictness, each) for each in _large(_opened(is_purple & ~is_textured, 1))]

    for clearness, core in sorted(found, key=lambda each: -each[0]):
        if clearness < strictness:
            return
        mask = eroded(dilated(core, 2 * RADIUS + 1), RADIUS + 1)
        if has_border(mask, brightest):
            yield Ink(mask, ceiling_of(brightest, core))


def _hues(brightest: np.ndarray, white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of each point, and the image's own, which are the mean of its lighter half."""
    shade = shade_of(brightest, white)
    hues, total = _HUES @ shade, shade.sum(0)
    lighter = total.argpartition(len(total) // 2)[: len(total) // 2]
    own = hues.take(lighter, 1).sum(1) / len(lighter)
    return hues.reshape(-1, *brightest.shape[1:]), own[:, None, None]


def _large(mask: np.ndarray) -> list[np.ndarray]:
    if np.count_nonzero(eroded(mask, 1)) < _MIN_AREA / 2:  # Scattered nuclei are slow to number.
        return []
    numbers = regions(mask)
    return [numbers == each for each in np.flatnonzero(np.bincount(numbers[mask]) >= _MIN_AREA)]


def _opened(mask: np.ndarray, radius: int) -> np.ndarray:
    return dilated(eroded(mask, radius), radius)


def _jump(core: np.ndarray, hue: np.ndarray, is_textured: np.ndarray) -> float:
    """How much the hue rises from the tissue around a region to its rim. Roughness counts against.

    A jump from glass says nothing, since the edge of a section may be smooth too.
    """
    rim = core & ~eroded(core, 1)
    if np.count_nonzero(core) < _MIN_AREA or not rim.any():
        return 0
    wide = dilated(core, 2 * RADIUS)
    roughness = (eroded(wide, 2 * RADIUS) ^ _opened(core, RADIUS)).sum() / rim.sum()
    around = wide & ~dilated(core, RADIUS)
    tissue = around & is_textured
    if roughness > _MAX_ROUGHNESS or tissue.sum() < max(_MIN_TISSUE_BESIDE, around.sum() / 3):
        return 0
    return float(np.median(hue[rim]) - np.median(hue[tissue])) / (1 + roughness)
