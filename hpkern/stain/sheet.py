"""Contact sheets, for judging jitter and normalisation by eye."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from hpkern.ops.color.functional import Density
from hpkern.stain.jitter import HEDJitter

_GAP, _CAPTION = 4, 22  # pixels
_PAIRS_PER_ROW = 3
_SLIDE_SIZE = 512

Entry = tuple[str, Sequence[Image.Image]]  # a caption, and the pictures above it


def contact_sheet(
    images: Iterable[tuple[str, np.ndarray]],
    sigmas: dict[str, float],
    density: Density,
    draws: int,
    size: int,
) -> Image.Image:
    """A row for each named H×W×3 image: itself, then `draws` jittered copies at each strength."""
    jitters = [HEDJitter(sigma, density) for sigma in sigmas.values()]
    originals = [(name, thumbnail(array, size)) for name, array in images]
    rows = [
        [(name, [image, *(jitter(image) for jitter in jitters for _ in range(draws))])]
        for name, image in originals
    ]
    titles = [(f"{name}: sigma {sigma:g}", draws) for name, sigma in sigmas.items()]
    return _sheet([("original", 1), *titles], rows, size)


def before_and_after(pairs: Sequence[Entry], size: int) -> Image.Image:
    """Named pairs of thumbnails."""
    rows = [pairs[first : first + _PAIRS_PER_ROW] for first in range(0, len(pairs), _PAIRS_PER_ROW)]
    return _sheet([("before | after", 2)] * len(rows[0]), rows, size)


def slide_before_and_after(pairs: Sequence[Sequence[Image.Image]]) -> Image.Image:
    """A pair of the whole slide, and then pairs of its tiles."""
    whole, *tiles = pairs
    rows = [[("", [thumbnail(np.asarray(each), _SLIDE_SIZE) for each in whole])]]
    if tiles:
        strips = [np.hstack([_padded(pair[side]) for pair in tiles]) for side in range(2)]
        rows.append([("at full resolution", [*map(Image.fromarray, strips)])])
    return _sheet([("before | after", 2)], rows, _SLIDE_SIZE)


def _padded(tile: Image.Image) -> np.ndarray:
    padded = Image.new("RGB", (_SLIDE_SIZE // 2, _SLIDE_SIZE // 2), "white")
    padded.paste(tile.crop((0, 0, min(tile.width, padded.width - _GAP), tile.height)))
    return np.asarray(padded)


def thumbnail(array: np.ndarray, size: int) -> Image.Image:
    image = Image.fromarray(array)
    image.thumbnail((size, size))
    return image


def _sheet(
    titles: Sequence[tuple[str, int]], rows: Sequence[Sequence[Entry]], size: int
) -> Image.Image:
    """Each title heads its number of columns, and each row's entries fill them from the left."""
    heights = [max(each.height for _, pictures in row for each in pictures) for row in rows]
    width = sum(2 * _GAP + columns * (size + _GAP) for _, columns in titles) - _GAP
    sheet = Image.new("RGB", (width, sum(heights) + _CAPTION * (len(rows) + 1)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)

    lefts, left = [], _GAP
    for title, columns in titles:
        pen.text((left, _GAP), title, "black", font)
        lefts += [left + column * (size + _GAP) for column in range(columns)]
        left += 2 * _GAP + columns * (size + _GAP)
    top = _CAPTION
    for row, height in zip(rows, heights, strict=True):
        free = lefts
        for caption, pictures in row:
            for left, picture in zip(free, pictures, strict=False):
                sheet.paste(picture, (left, top))
            caption = " ".join(caption.splitlines())
            while font.getlength(caption) > len(pictures) * size:
                caption = "…" + caption[2:]
            pen.text((free[0], top + height + 1), caption, "dimgray", font)
            free = free[len(pictures) :]
        top += height + _CAPTION
    return sheet
