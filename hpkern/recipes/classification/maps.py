"""Pictures of class activation maps: an image, then the same image under each map."""

from collections.abc import Sequence

import matplotlib
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from hpkern.ops.cam.functional import cam_overlay

_GAP, _LINE, _FONT = 6, 22, 14  # pixels


def map_strip(image: np.ndarray, maps: Tensor, longest: int = 224) -> np.ndarray:
    """An H×W×3 uint8 image and its signed maps (k, h, w), side by side at its own proportions."""
    panels = _panels(image, maps, longest)
    gap = np.full((len(panels[0]), _GAP, 3), 255, np.uint8)
    return np.hstack([part for panel in panels for part in (gap, panel)][1:])


def map_sheet(
    image: np.ndarray, maps: Tensor, titles: Sequence[str], footer: str, longest: int = 384
) -> Image.Image:
    """The same, with a title above the image and above each map, and a line below them all."""
    panels = _panels(image, maps, longest)
    step, bottom = longest + _GAP, _LINE + len(panels[0])
    sheet = Image.new("RGB", (_GAP + step * len(panels), bottom + _LINE), "white")
    pen = ImageDraw.Draw(sheet)
    # Pillow's own font lacks accented, Greek and Cyrillic letters.
    font = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", _FONT)

    def write(text: str, left: int, top: int, room: int, colour: str) -> None:
        text = " ".join(text.encode(errors="replace").decode().split())
        while font.getlength(text) > room:
            text = f"{text[:-2]}…"
        pen.text((left, top + 3), text, colour, font)

    for place, (title, panel) in enumerate(zip(titles, panels, strict=True)):
        sheet.paste(Image.fromarray(panel), (_GAP + place * step, _LINE))
        write(title, _GAP + place * step, 0, longest, "black")
    write(footer, _GAP, bottom, sheet.width - 2 * _GAP, "dimgray")
    return sheet


def _panels(image: np.ndarray, maps: Tensor, longest: int) -> list[np.ndarray]:
    height, width = (
        max(1, round(side * longest / max(image.shape[:2]))) for side in image.shape[:2]
    )
    shown = np.array(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
    pixels = torch.from_numpy(shown).movedim(2, 0).expand(len(maps), -1, -1, -1)
    overlays = cam_overlay(pixels, maps[:, None].float().cpu(), torch.ones(1, 1), alpha=0.4)
    return [shown, *overlays[:, 0].movedim(1, -1).numpy()]
