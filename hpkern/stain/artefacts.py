"""Translucent ink and tinted glass, which have the stains' colours and are told by their extent.

What is found is painted over with a colour that staining.py knows to be no tissue: ink becomes
black, and tinted glass becomes bright. A normaliser sees only that, and the pixels are put back
afterwards.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpkern.ops.color.functional import gamut_weights
from hpkern.stain.grid import EDGES, SMALL_SQUARES, SQUARES, grid_of
from hpkern.stain.ink import find_ink
from hpkern.stain.staining import GLASS_LEVEL, TISSUE_LEVEL, Staining, glass_like
from hpkern.stain.tissue import GLASS_FILL, judge, measuring_backend

# In levels. Glass is pale, and over a large area it has no more contrast than a camera's noise.
_MAX_GLASS_RANGE, _MIN_GLASS_GREEN = 14, 165
_MAX_GLASS_TINT, _MAX_GLASS_WARMTH = 28, 45
_GLASS_AREAS = np.concatenate([SQUARES, EDGES, SMALL_SQUARES]).T.copy()


class Hidden(NamedTuple):
    """Images without their artefacts, and (1, H, W) weights of the pixels that were changed."""

    images: Tensor
    weights: dict[int, Tensor]

    def restore(self, result: Tensor, original: Tensor) -> Tensor:
        for index, weights in self.weights.items():
            result[index] = blend(result[index], original[index], weights)
        return result


def hide(images: Tensor, staining: Staining) -> Hidden:
    """Each image is judged on its own."""
    hidden = Hidden(images, {})
    for index in range(len(images) if images.numel() else 0):
        image = images[index]
        grid = grid_of(image)
        if (glass := tinted_glass(flat_colours(grid), staining)) is not None:
            hidden = _paint(hidden, index, glass_weights(image[None], glass)[0], GLASS_FILL)
        ink = find_ink(image, grid) if staining.tells_translucent_ink else None
        # A pool of blood passes for red ink. If it were hidden, its rim would pass for tissue.
        if ink is not None and not judge(hidden.images[index, None], staining).mostly_other[0]:
            hidden = _paint(hidden, index, ink, 0)
    return hidden


def hide_found(images: Tensor, find: Callable[[Tensor], Tensor | None]) -> Hidden:
    """Only the ink that a function finds in each image."""
    hidden = Hidden(images, {})
    for index, image in enumerate(images):
        if (ink := find(image)) is not None:
            hidden = _paint(hidden, index, ink, 0)
    return hidden


def _paint(hidden: Hidden, index: int, weights: Tensor, level: int) -> Hidden:
    images = hidden.images if hidden.weights else hidden.images.clone()
    images[index] = filled(images[index], weights, level)
    if index in hidden.weights:
        weights = torch.maximum(weights, hidden.weights[index])
    return Hidden(images, hidden.weights | {index: weights})


def filled(images: Tensor, weights: Tensor, level: int) -> Tensor:
    """A copy, which is grey of this level where the weight is 1."""
    return images.masked_fill(weights >= 1, level / 255 if images.is_floating_point() else level)


def blend(start: Tensor, end: Tensor, weights: Tensor) -> Tensor:
    if weights.dtype == torch.bool:
        return torch.where(weights, end, start)
    if start.is_floating_point():
        return start.lerp(end, weights.to(start.dtype))
    return start.float().lerp_(end.float(), weights).round_().to(start.dtype)


def flat_colours(grid: np.ndarray) -> np.ndarray:
    """The (K, 3) colours of a grid's squares and edges that are pale and flat, as glass is."""
    green = grid[1].take(_GLASS_AREAS)
    darkest = green.min(0)
    is_flat = (green.max(0) - darkest <= _MAX_GLASS_RANGE) & (darkest >= _MIN_GLASS_GREEN)
    # A small area is more often a gap in tissue, so it counts only if it would enter a fit.
    is_flat[-len(SMALL_SQUARES) :] &= darkest[-len(SMALL_SQUARES) :] < TISSUE_LEVEL
    return grid.reshape(3, -1).take(_GLASS_AREAS[:, is_flat], 1).sum(1).T / len(_GLASS_AREAS)


def tinted_glass(flat: np.ndarray, staining: Staining) -> np.ndarray | None:
    """The usual one of the `flat_colours`, if it is glass that would pass for stained tissue."""
    if len(flat) == 0 or flat[:, 1].min() >= GLASS_LEVEL:
        return None
    colour = np.median(flat, 0)
    return colour if could_be_glass(colour) and staining.touches(colour) else None


def could_be_glass(colours: np.ndarray) -> np.ndarray:
    """Which of (..., 3) levels are pale and faint enough."""
    red, green, blue = np.moveaxis(colours.astype(np.float32), -1, 0)
    is_faint = ((red + blue) / 2 - green <= _MAX_GLASS_TINT) & (
        abs(red - blue) <= _MAX_GLASS_WARMTH
    )
    return is_faint & (green >= _MIN_GLASS_GREEN)


def glass_weights(images: Tensor, glass: np.ndarray) -> Tensor:
    """(N, 1, H, W): 1 for the colours that are like this glass, fading to 0 towards tissue."""
    gamuts = torch.from_numpy(glass_like(glass))
    return torch.minimum(*(gamut_weights(images, each, measuring_backend()) for each in gamuts))
