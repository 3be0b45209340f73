"""Which colours are stained tissue. This is the one definition that every normaliser uses.

A pixel is judged by its colour alone, so a slide's tiles agree wherever they are cut. The sets of
colours are gamuts (see ops/color/functional.py), whose planes are given here in levels of 0-255.
A pixel is measured if its weight is 1, and is recoloured in proportion to its weight. For what
colour alone cannot tell, see artefacts.py.
"""

import math
from collections.abc import Callable, Sequence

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

# Red cells can be as pink as heavily stained stroma. Only a lack of nuclei, which are dark or blue,
# tells a pool of them from that.
CRIMSON = _gamut(_at_least(1, -2, 0, 1), _at_least(1, 0, -1.4, 1))
NUCLEI = _gamut(_at_least(-1, 0, 0, -105), _DARKER_THAN_GLASS, alternative=_at_least(-1, 0, 1, 5))


def glass_like(colour: np.ndarray) -> np.ndarray:
    """Two gamuts that both hold one scan's tinted glass, with room for noise and uneven light."""
    red, green, blue = colour
    tint, warmth = (red + blue) / 2 - green, red - blue
    brightness = _gamut(_at_least(0, 1, 0, green - 8), _at_least(0, -1, 0, -green - 12))
    hue = _gamut(
        _ramp(-0.5, 1, -0.5, -tint - 11, -tint - 6),
        _at_least(1, 0, -1, warmth - 8),
        _at_least(-1, 0, 1, -warmth - 8),
    )
    return np.stack([brightness, hue])


class Staining:
    """The colours that one kind of staining gives to tissue.

    Args:
        name: For messages and saved states.
        stains: The customary RGB densities of haematoxylin and of the other stain.
        tint: The plane between its colours and black.
        also: A plane beyond which a colour counts although it is short of `tint`.
        hues: The two planes between its colours and other strong ones.
        signature: The planes around the colours that show its second stain.
        min_signature: The share of an image's stained pixels that must be among those.
        other_stains: The planes around the colours of tissue that is stained in another way.
        max_other: The share of an image's stained pixels that may be among those.
        tells_translucent_ink: Whether artefacts.py can tell ink from its dense tissue.

    Attributes:
        tissue, signature: Gamuts.
        evidence: The gamuts whose counts tell an image's kind: tissue, other stains, signature
            and `CRIMSON`.
    """

    def __init__(
        self,
        name: str,
        stains: Sequence[Sequence[float]],
        *,
        tint: Plane,
        also: Plane = _NEVER,
        hues: Sequence[Plane],
        signature: Sequence[Plane],
        min_signature: float,
        other_stains: Sequence[Plane],
        max_other: float,
        tells_translucent_ink: bool,
    ) -> None:
        self.name, self.stains = name, np.array(stains)
        self.min_signature, self.max_other = min_signature, max_other
        self.tells_translucent_ink = tells_translucent_ink
        self.tissue = _gamut(tint, *hues, _DARKER_THAN_GLASS, alternative=also)
        self.signature = _gamut(*signature, _DARKER_THAN_GLASS)
        other = _gamut(*other_stains, _DARKER_THAN_GLASS)
        self.evidence = np.stack([self.tissue, other, self.signature, CRIMSON])
        # Each holds the gamut for an image with bright glass, and then the one for dim glass.
        self._without_glass, self._with_glass = (
            [_gamut(tint, *hues, fade, alternative=each) for each in (_fringe(also), also)]
            for fade in (_DARKER_THAN_GLASS, _ALWAYS)
        )

    def __reduce__(self) -> tuple[Callable[[str], "Staining"], tuple[str]]:
        return staining_named, (self.name,)  # Stainings are compared by identity.

    def touches(self, colour: np.ndarray) -> bool:
        """Whether these levels, or noise around them, have any weight as tissue."""
        nearby = np.append(colour + np.array([0, -3, 0]), 255) / 255
        first, alternative, *others = self.tissue @ nearby
        return min(max(first, alternative), *others) > 0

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


def _fringe(also: Plane) -> Plane:
    """A gamut has one alternative. A staining that needs it has pale greys among its colours."""
    return _PALE if also == _NEVER else also


# Green is below the mean of red and blue. That leaves out black, grey and green, and it is blind to
# a warm or a cold lamp.
_PURPLE_OR_PINK = _ramp(0.5, -1, 0.5, 5, 13)
_NO_REDDER_THAN_EOSIN = _ramp(-0.14, -0.76, 1, -7, 0)  # That is blood, pigment, DAB or red ink.
_NO_BLUER_THAN_HAEMATOXYLIN = _ramp(1, -0.6, -0.25, -22, -14)
_RED_OR_BROWN = _at_least(0.14, 0.76, -1, 0.01), _at_least(1, 0, -1, 20)
_NOT_GREEN_OR_YELLOW = _ramp(0.5, -1, 0.5, -28, -18)


def _eosin(strength: float) -> Sequence[Plane]:
    """Mixtures of haematoxylin and DAB form a curved surface, which a strength of 55 touches."""
    return _at_least(0.8, -1, 0.37, strength), _PURPLE_OR_PINK, _NO_REDDER_THAN_EOSIN


# The planes and shares lie just outside the tissue of five public H&E collections.
H_AND_E = Staining(
    "H&E",
    [(0.5626, 0.7201, 0.4062), (0.2159, 0.8012, 0.5581)],
    tint=_PURPLE_OR_PINK,
    hues=(_NO_REDDER_THAN_EOSIN, _NO_BLUER_THAN_HAEMATOXYLIN),
    signature=_eosin(55),
    min_signature=0.03,
    other_stains=_RED_OR_BROWN,
    max_other=0.4,
    tells_translucent_ink=True,
)

# From blue through grey to brown. Thin black or blue ink has just those colours.
H_DAB = Staining(
    "H-DAB",
    [(0.6500, 0.7040, 0.2860), (0.2681, 0.5703, 0.7764)],  # Ruifrok and Johnston 2001
    tint=_ramp(1, 0, 0, 34, 46),  # Black and blue ink have hardly any red.
    also=_ramp(1, 0, -1, 8, 16),  # Nor has thick DAB, but it is brown.
    hues=(_NOT_GREEN_OR_YELLOW, _ramp(-1, 1, 0, -95, -80)),  # The second leaves out blood.
    signature=(*_RED_OR_BROWN, _NOT_GREEN_OR_YELLOW),
    min_signature=0,  # Negative tissue has no DAB.
    other_stains=_eosin(62),
    max_other=0.03,
    tells_translucent_ink=False,
)

# Tissue in any staining, after its glass has been made white. It may be very pale, as fat is.
ANY_TISSUE = _gamut(
    _at_least(0.5, -1, 0.5, 4),
    _NOT_GREEN_OR_YELLOW,
    _at_least(1, -0.6, -0.25, -22),
    _at_least(0, -1, 0, -244),
    alternative=_at_least(1, 0, -1, 8),
)


def staining_named(name: object) -> Staining:
    for each in H_AND_E, H_DAB:
        if name == each.name:
            return each
    raise ValueError(f"expected the staining H&E or H-DAB, got {name!r}")
