"""Pixels as a file stores them, and how those of more than 8 bits are brought to 8."""

from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

_CAMERA_BITS = (8, 10, 12, 14, 16)
_HOT_SHARE = 0.001


class Raster(NamedTuple):
    """What Pillow would misread or refuse: any depth, and any arrangement in the file."""

    colours: np.ndarray
    """H×W×1 or H×W×3."""
    alpha: np.ndarray | None = None
    is_premultiplied: bool = False
    is_inverted: bool = False
    """Whether 0 is white."""
    bits: int | None = None
    """How many of the type's bits are in use, if the file says."""
    orientation: int = 1
    """EXIF's code."""
    profile: bytes | None = None

    @classmethod
    def of_samples(cls, values: np.ndarray) -> "Raster":
        """From H×W×C grey, grey and alpha, RGB or RGBA."""
        if values.shape[2] in (1, 3):
            return cls(values)
        return cls(values[..., :-1], values[..., -1:])

    def bits_needed(self) -> int | None:
        """The fewest bits that hold its values, where neither the file nor they tell the depth."""
        if self.bits or self.colours.dtype.kind not in "iu" or self.colours.dtype == np.uint8:
            return None
        return _camera_bits(self.colours, self._depths)

    @property
    def _depths(self) -> tuple[int, ...]:
        # A viewer shows 0 as white and the type's top as black, so high values are the dim ones.
        return (8, 10, 12, 16) if self.is_inverted else _CAMERA_BITS

    def picture(self, bits: int | None = None) -> Image.Image:
        """As a viewer shows it, in 8 bits and upright. `bits` is for a file that tells no depth."""
        depths = self._depths
        levels = _to_eight_bits(self.colours, self.bits or bits, depths)
        if self.is_inverted:
            levels = 255 - levels
        if self.alpha is not None:
            alpha = _to_eight_bits(self.alpha, self.bits, depths)
            if self.is_premultiplied:  # what is left of the white behind it
                levels = levels + np.minimum(255 - alpha, 255 - levels)
            else:
                levels = np.concatenate([levels, alpha], axis=2)
        image = self._upright(levels[..., 0] if levels.shape[2] == 1 else levels)
        image.info["icc_profile"] = self.profile
        return image

    def on_white(self) -> np.ndarray:
        """H×W×3 uint8: the RGB `picture`, with white behind what is transparent."""
        image = self.picture()
        if image.mode == "RGBA":
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        return np.array(image.convert("RGB"))

    def nonzero(self) -> np.ndarray:
        """H×W bool, upright: where a value is above zero and not transparent."""
        if self.is_inverted:
            raise ValueError(
                "it is a MinIsWhite TIFF, so its zeros look white, and either they or the rest "
                "may be the inside of the mask; save it as a PNG with zeros outside"
            )
        inside = self.colours.max(axis=2) > 0
        if self.alpha is not None:
            inside &= self.alpha[..., 0] > 0
        return np.array(self._upright(inside))

    def _upright(self, pixels: np.ndarray) -> Image.Image:
        image = Image.fromarray(pixels)
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        return ImageOps.exif_transpose(image)


def _to_eight_bits(values: np.ndarray, bits: int | None, depths: tuple[int, ...]) -> np.ndarray:
    if values.dtype.kind == "b":
        return values * np.uint8(255)
    if values.dtype == np.uint8 and bits is None:
        return values
    white = 1 if values.dtype.kind == "f" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"values must lie in [0, {white}], got {values.min()} to {values.max()}")
    if values.dtype.kind == "f":
        return np.rint(255 * values).astype(np.uint8)
    values = values.astype(np.uint16)
    bits = bits or bits_in_use(values, depths)
    levels = values >> (bits - 8) if bits >= 8 else values * 255 // (2**bits - 1)
    return levels.clip(max=255).astype(np.uint8)


def bits_in_use(values: np.ndarray, depths: tuple[int, ...] = _CAMERA_BITS) -> int:
    """Cameras store 8 to 14 bits in 16, which would look black, and seldom say so.

    These are the fewest that hold all but a few pixels, since hot pixels may be at any level.
    """
    return _camera_bits(values, depths) or 16


def _camera_bits(values: np.ndarray, depths: tuple[int, ...]) -> int | None:
    """None if software widened 8 bits by 256 or 257, which shows however dark the picture is."""
    brightest = values.max(axis=2).astype(np.int32)
    lit, hot = brightest[brightest > 0], max(1, int(_HOT_SHARE * brightest.size))
    if len(lit) > 2 * hot and any(np.count_nonzero(lit % step) <= hot for step in (256, 257)):
        return None
    return next((each for each in depths if np.count_nonzero(lit >= 2**each) <= hot), 16)
