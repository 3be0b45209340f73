"""What the two ways of finding ink, in ink.py and strokes.py, both measure on an image's grid.

Ink multiplies what lies under it, so nothing under it is bright. The shade at a place is the
optical density of the brightest red, green and blue nearby.
"""

from typing import NamedTuple

import numpy as np

from hpkern.stain.grid import dilated, eroded

RADIUS = 2  # Of the square of grid points that count as nearby.

_MIN_SHADE = 0.25  # Of red or blue.
_MIN_STEP = 1.2  # In brightness, at the ink's border. A lamp's fall-off has no border.

SPREAD = 1.1  # Beside its surest part, the same ink may be this much brighter.


class Ink(NamedTuple):
    """A mask of the grid, and the red, green and blue that nothing under the ink exceeds."""

    mask: np.ndarray
    ceiling: np.ndarray


def shade_of(brightest: np.ndarray, white: np.ndarray) -> np.ndarray:
    """(3, P) densities of (3, ...) levels."""
    return np.log((white[:, None] + np.float32(1)) / (brightest.reshape(3, -1) + np.float32(1)))


def is_dim(brightest: np.ndarray, white: np.ndarray) -> np.ndarray:
    red, _, blue = (white * np.exp(-_MIN_SHADE)).astype(np.uint8)
    return (brightest[0] < red) | (brightest[2] < blue)


def ceiling_of(brightest: np.ndarray, surest: np.ndarray) -> np.ndarray:
    return SPREAD * np.quantile(brightest[:, surest], 0.95, axis=1)


def has_border(mask: np.ndarray, brightest: np.ndarray) -> bool:
    """Whether red or blue jumps from just inside the mask to just outside, if that exists."""
    inside = eroded(mask, RADIUS) & ~eroded(mask, RADIUS + 1)
    outside = dilated(mask, RADIUS + 1) & ~dilated(mask, RADIUS)
    if not (inside.any() and outside.any()):
        return bool(mask.any())
    under, beside = (np.median(brightest[::2, each], axis=1) for each in (inside, outside))
    return bool((beside >= _MIN_STEP * under).any())
