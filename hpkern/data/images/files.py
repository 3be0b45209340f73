"""Reading 2D image files as people save them."""

import contextlib
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from hpkern.data.folders import files_below
from hpkern.data.images.profiles import to_srgb
from hpkern.data.images.raster import Raster

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# tifffile and its codecs raise whatever a damaged file leads them to.
_READ_ERRORS = (
    *(OSError, ValueError, SyntaxError, Image.DecompressionBombError),
    *(RuntimeError, LookupError, TypeError, ArithmeticError, struct.error),
)


def read_image(path: str | Path, bits: int | None = None) -> np.ndarray:
    """Return a file's picture as a viewer shows it: H×W×3 uint8 sRGB, upright.

    EXIF orientation and any ICC profile are applied, 16 bits are scaled to 8, floats in [0, 1] to
    0-255, and what is transparent becomes white, like glass. Pillow's limit of about 179 million
    pixels applies.

    Cameras store 8 to 14 bits in 16. Unless the file says how many, they are `bits`, or else the
    fewest that hold this picture. Give `bits` for images whose brightness must be comparable.
    """
    return read_image_and_bits(path, bits)[0]


def read_image_and_bits(path: str | Path, bits: int | None = None) -> tuple[np.ndarray, int | None]:
    """`read_image`, and the fewest bits that hold the picture if its depth was open to doubt."""
    with _opened(path) as opened:
        if not isinstance(opened, Raster):
            return _on_white(ImageOps.exif_transpose(opened)), None
        needed = opened.bits_needed()
        if needed and bits and needed > bits:
            raise ValueError(
                f"its values need {needed} bits, and the other images were scaled from {bits}; "
                "scale it alike, and save it with 8 bits"
            )
        return _on_white(opened.picture(needed and (bits or needed))), needed


def _on_white(image: Image.Image) -> np.ndarray:
    profile = image.info.get("icc_profile")
    if not image.has_transparency_data:
        return np.array(to_srgb(image, profile))
    image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
    white = Image.new("RGB", image.size, "white")
    return np.array(Image.composite(to_srgb(image, profile), white, image.getchannel("A")))


def read_mask(path: str | Path) -> np.ndarray:
    """Return an H×W bool array, upright: true where the file is neither zero nor transparent.

    With a palette the index counts, not its colour. JPEG blurs zeros near every edge, so there the
    brighter half of the range counts.
    """
    with _opened(path) as opened:
        if isinstance(opened, Raster):
            return opened.nonzero()
        background = 127 if opened.format in ("JPEG", "MPO") else 0
        image = ImageOps.exif_transpose(opened)
        if image.mode in ("1", "L"):
            return np.asarray(image) > background
        rgba = np.asarray(image.convert("RGBA"))
        values = np.asarray(image) if image.mode == "P" else rgba[..., :3].max(axis=2)
        return (values > background) & (rgba[..., 3] > 0)


def resize_image(image: np.ndarray, size: int) -> np.ndarray:
    """The whole H×W×3 image as size×size×3, bilinear and antialiased; a bool mask, by nearest."""
    method = Image.Resampling.NEAREST if image.dtype == bool else Image.Resampling.BILINEAR
    return np.array(Image.fromarray(image).resize((size, size), method))


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Files as they are given, and for each folder the visible images below it, sorted."""
    found = []
    for path in paths:
        if not path.is_dir():
            found.append(path)
        elif below := sorted(filter(is_image, files_below(path))):
            found += below
        else:
            raise ValueError(f"the folder {path} holds no file that ends in one of {SUFFIXES}")
    return found


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


@contextlib.contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image | Raster]:
    """Pillow decodes lazily, so its errors come from inside the block."""
    with Path(path).open("rb") as file:
        try:
            yield _open(file)
        except Image.UnidentifiedImageError:
            raise ValueError(f"cannot read {path}: it is in no format that Pillow knows") from None
        except _READ_ERRORS as error:
            raise ValueError(f"cannot read {path}: {error}") from error


def _open(file: IO[bytes]) -> Image.Image | Raster:
    """Pillow's image where that holds all that the file does, which is at 8 bits."""
    is_tiff = file.read(4) in _TIFF_STARTS
    file.seek(0)
    if is_tiff:
        from hpkern.data.images.tiff import read_tiff  # only TIFF files pay for its import

        if raster := read_tiff(file):
            return raster
    image = Image.open(file)
    if image.mode[0] in "IF":
        values = np.asarray(image)[..., None]
    elif image.format == "PNG" and ";16B" in str(image.tile):  # the decoder's raw mode
        from imagecodecs import png_decode

        file.seek(0)
        values = png_decode(file.read())
    else:
        return image
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return Raster.of_samples(values)._replace(
        orientation=orientation, profile=image.info.get("icc_profile")
    )
