"""Which colours are stained tissue. This is the one definition that every normaliser uses.

A pixel is judged by its colour alone, so a slide's tiles agree wherever they are cut. The sets of
colours are gamuts (see ops/color/functional.py), whose planes are given here in levels of 0-255.
A pixel is measured if its weight is 1, and is recoloured in proportion to its weight.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Plane = tuple[float, float, float, float]

# Haematoxylin and eosin both absorb green most. Tissue has Macenko's density of 0.15 or more there.
TISSUE_LEVEL = 240 * math.exp(-0.15) - 1
GLASS_LEVEL = 230


def _ramp(red: float, green: float, blue: float, start: float, end: float) -> Plane:
    """A weight that rises from 0 to 1 as this sum of a colour's levels goes from start to end."""
    # A colour that lies exactly at the end must be inside, however float32 rounds it.
    span = 0.9999 * (end - start)
    return 255 * red / span, 255 * green / span, 255 * blue / span, -start / span


def _at_least(red: float, green: float, blue: float, total: float) -> Plane:
    return _ramp(red, green, blue, total - 10, total)


_ALWAYS: Plane = (0, 0, 0, 1)
_NEVER: Plane = (0, 0, 0, 0)
_DARKER_THAN_GLASS = _ramp(0, 1, 0, GLASS_LEVEL, TISSUE_LEVEL)
_PALE = _ramp(0, 1, 0, 192, 200)


def _gamut(first: Plane, *others: Plane, alternative: Plane = _NEVER) -> np.ndarray:
    """The colours within `first` or its alternative, and within up to three other planes.

    Counting is fastest if the last plane is the one that rules out whole areas.
    """
    return np.array([first, alternative, *[_ALWAYS] * (3 - len(others)), *others], np.float32)


GLASS = _gamut(_ALWAYS, _at_least(0, 1, 0, GLASS_LEVEL - 0.5))
DARKER_THAN_GLASS = _gamut(_ALWAYS, _DARKER_THAN_GLASS)

# Ink has a channel that is darker than this, and glass has not.
LIGHT = _gamut(_at_least(1, 0, 0, 130), _at_least(0, 1, 0, 130), _at_least(0, 0, 1, 130))

# Grey, or tinted by the lamp, and too dark to be taken for glass by its brightness alone.
DIM_GLASS = _gamut(_at_least(-0.5, 1, -0.5, -6), _at_least(0, 1, 0, 186), _at_least(0, -1, 0, -226))


class Staining:
    """The colours that one kind of staining gives to tissue.

    Args:
        name: For messages.
        tint: The plane between its colours and grey.
        hues: The two planes between its colours and other strong ones.
        signature: A plane beyond which a colour shows a stain that similar stainings lack.
        other_stains: The planes around the colours of tissue that is stained in another way.

    Attributes:
        tissue, signature: Gamuts.
        evidence: The gamuts whose counts tell an image's kind: tissue, other stains and signature.
    """

    def __init__(
        self,
        name: str,
        tint: Plane,
        hues: Sequence[Plane],
        signature: Plane,
        other_stains: Sequence[Plane],
    ) -> None:
        self.name = name
        self.tissue = _gamut(tint, *hues, _DARKER_THAN_GLASS)
        self.signature = _gamut(signature, tint, hues[0], _DARKER_THAN_GLASS)
        other = _gamut(*other_stains, _DARKER_THAN_GLASS)
        self.evidence = np.stack([self.tissue, other, self.signature])
        # Each holds the gamut for an image with bright glass, and then the one for dim glass.
        self._without_glass, self._with_glass = (
            (_gamut(tint, *hues, fade, alternative=_PALE), _gamut(tint, *hues, fade))
            for fade in (_DARKER_THAN_GLASS, _ALWAYS)
        )

    def recoloured(self, has_dim_glass: np.ndarray, with_glass: bool = False) -> Tensor:
        """(N, 5, 4): for each image, the colours that a normaliser may change.

        Where the glass is bright, pale greys are the tissue's own fringe, and change along with
        it. Where some of it is dim, they are glass.

        Args:
            has_dim_glass: (N,) bool.
            with_glass: Do not fade out towards bright glass, because the caller sees to that.
        """
        bright, dim = self._with_glass if with_glass else self._without_glass
        return torch.from_numpy(np.where(has_dim_glass[:, None, None], dim, bright))


# The planes lie just outside the tissue of five public H&E collections.
H_AND_E = Staining(
    "H&E",
    # Green is below the mean of red and blue. That leaves out black, grey and green, and it is
    # blind to a warm or a cold lamp.
    tint=_ramp(0.5, -1, 0.5, 5, 13),
    hues=(
        _ramp(-0.14, -0.76, 1, -7, 0),  # redder than eosin: blood, pigment, DAB, red ink
        _ramp(1, -0.6, -0.25, -22, -14),  # bluer than haematoxylin: blue ink
    ),
    # Eosin. Mixtures of haematoxylin and DAB form a curved surface, which this plane touches.
    signature=_at_least(0.8, -1, 0.37, 55),
    # Red or brown.
    other_stains=(_at_least(0.14, 0.76, -1, 0.01), _at_least(1, 0, -1, 20)),
)
