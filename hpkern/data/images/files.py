"""Reading 2D image files as people save them."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from hpkern.data.folders import files_below

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")


def read_image(path: str | Path) -> np.ndarray:
    """Return a file's (first) picture as H×W×3 uint8 RGB, upright.

    EXIF orientation is applied, 16 bits are scaled to 8, floats in [0, 1] to 0-255, and what is
    transparent becomes white, like glass. Pillow's limit of about 179 million pixels applies.

    Cameras store 8, 10 or 12 bits in 16, which would look black. Grey is scaled from the fewest of
    these that hold it. Colour raises, since Pillow has dropped the low byte.
    """
    with _opened(path) as opened:
        image = _eight_bit(opened)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return np.array(image.convert("RGB"))


def read_mask(path: str | Path) -> np.ndarray:
    """Return an H×W bool array, upright: true where the file is neither zero nor transparent.

    JPEG blurs zeros near every edge, so there the brighter half of the range counts.
    """
    with _opened(path) as opened:
        background = 127 if opened.format == "JPEG" else 0
        image = ImageOps.exif_transpose(opened)
        if image.mode in ("1", "L") or image.mode[0] in "IF":
            return np.asarray(image) > background
        red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), 2, 0)
        return (np.maximum(np.maximum(red, green), blue) > background) & (alpha > 0)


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
def _opened(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    """Pillow decodes lazily, so its errors come from inside the block."""
    with Path(path).open("rb") as file:
        try:
            yield Image.open(file)
        except Image.UnidentifiedImageError:
            raise ValueError(f"cannot read {path}: it is in no format that Pillow knows") from None
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"cannot read {path}: {error}") from error


def _eight_bit(opened: ImageFile.ImageFile) -> Image.Image:
    """Upright. Pillow reduces deep colour itself, but would clip deep grey at 255."""
    deep = re.search(r"RGB[AaX]?;16", str(opened.tile))  # the decoder's raw mode
    image = ImageOps.exif_transpose(opened)
    if image.mode[0] not in "IF":
        if deep and 0 < (top := int(np.asarray(image)[..., :3].max())) < 16:
            raise ValueError(
                f"its 16-bit colours stay below {256 * (top + 1)} and would look black; "
                "save it with 8 bits, or scale white to 65535"
            )
        return image
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"values must lie in [0, {white}], got {values.min()} to {values.max()}")
    if image.mode == "F":
        return Image.fromarray(np.rint(255 * values).astype(np.uint8))
    bits = next(each for each in (8, 10, 12, 16) if int(values.max()) < 2**each)
    return Image.fromarray((values >> (bits - 8)).astype(np.uint8))
