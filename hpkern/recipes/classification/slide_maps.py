"""A slide's tissue tiles, classified one by one, and their maps joined on one scale."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from hpkern.data.images import resize_image
from hpkern.data.slides import SlideTiles
from hpkern.data.slides.pyramids import write_channels
from hpkern.data.slides.threads import in_threads
from hpkern.data.tables import write_csv
from hpkern.recipes.classification.predictor import Predictor

_BATCH_PIXELS = {"cpu": 8 * 224 * 224, "cuda": 128 * 224 * 224}
_PANEL_INCHES, _PANEL_DPI, _MAX_COLUMNS = 4, 150, 4
_OPACITY = 0.75  # Of the most evidence. Where there is none, the slide shows as it is.


@dataclass(frozen=True)
class SlideMaps:
    """
    Attributes:
        probabilities: (tiles, classes).
        evidence: (classes, H, W) uint8, over the whole slide. It is 0 outside the tiles.
        top: The value of a class activation map that 255 stands for, in logits.
        cell: The width and height of a pixel of `evidence`, in the slide's pixels.
    """

    predictor: Predictor
    tiles: SlideTiles
    probabilities: Tensor
    evidence: np.ndarray
    top: float
    cell: tuple[float, float]

    def shares(self) -> list[float]:
        """For each class, the share of the tiles in which it is the likeliest."""
        counts = self.probabilities.argmax(1).bincount(minlength=len(self.predictor.classes))
        return (counts / len(self.tiles)).tolist()

    def save_table(self, path: Path) -> None:
        classes, size = self.predictor.classes, [round(side) for side in self.tiles.extent]
        header = ["x", "y", "width", "height", "predicted", *(f"p_{name}" for name in classes)]
        pairs = zip(self.tiles.positions.tolist(), self.probabilities.double().numpy(), strict=True)
        rows = ([*at, *size, classes[p.argmax()], *p.round(6).tolist()] for at, p in pairs)
        write_csv(path, header, rows)

    def save_pyramid(self, path: Path) -> None:
        own = self.tiles.slide.pixel_size
        pixel_size = (own[0] * self.cell[0], own[1] * self.cell[1]) if own else None
        write_channels(path, self.evidence, self.predictor.classes, pixel_size)

    def save_picture(self, path: Path) -> None:
        with matplotlib.rc_context({"text.parse_math": False}):
            self._figure().savefig(path, dpi=_PANEL_DPI, pil_kwargs={"compress_level": 1})

    def _figure(self) -> Figure:
        slide, names = self.tiles.slide, self.predictor.classes
        columns = min(len(names) + 1, _MAX_COLUMNS)
        rows = math.ceil((len(names) + 1) / columns)
        height = _PANEL_INCHES * min(max(slide.height / slide.width, 0.2), 1.5) + 0.3
        figure = Figure((columns * _PANEL_INCHES, rows * height + 1), layout="constrained")
        panels = figure.subplots(rows, columns, squeeze=False).ravel()
        shares = zip(names, self.shares(), strict=True)
        titles = [slide.path.name, *(f"{name}: {share:.0%} of tiles" for name, share in shares)]
        thumbnail = self.tiles.thumbnail
        for panel in panels:
            panel.set_axis_off()
        for panel, title in zip(panels, titles, strict=False):
            panel.imshow(thumbnail)
            panel.set_title(title.encode(errors="replace").decode(), fontsize=10)
        covered = 0, 0, slide.width / self.cell[0], slide.height / self.cell[1]
        for panel, levels in zip(panels[1:], self.evidence, strict=False):
            reduced = Image.fromarray(levels).resize(thumbnail.size, Image.Resampling.BOX, covered)
            share = np.asarray(reduced) / 255
            top, alpha = self.top or 1, _OPACITY * np.minimum(4 * share, 1)
            shown = panel.imshow(share * top, "turbo", vmin=0, vmax=top, alpha=alpha)
        label = f"Evidence for the class, in logits. Model: {self.predictor}"
        figure.colorbar(shown, ax=panels, location="bottom", shrink=0.5, aspect=50, label=label)
        return figure


def explain_slide(
    predictor: Predictor, tiles: SlideTiles, device: str, on_progress: Callable[[float], object]
) -> SlideMaps:
    """`on_progress` is called with the share of the tiles that is done."""
    if not len(tiles):
        raise ValueError(f"{tiles.slide.path} has no tissue")
    logits, maps, done = [], [], 0
    for batch in _batches(tiles, predictor.size, device):
        batch_logits, batch_maps = predictor(batch.to(device))
        logits.append(batch_logits.float())
        maps.append(batch_maps.float().clamp_(min=0))
        if not (logits[-1].isfinite().all() and maps[-1].isfinite().all()):
            raise ValueError(f"the model's results for {tiles.slide.path} are not finite")
        on_progress((done := done + len(batch)) / len(tiles))

    top = max(each.max().item() for each in maps)
    levels = torch.cat([each.mul_(255 / (top or 1)).round_().byte() for each in maps]).numpy()
    _, classes, height, width = levels.shape
    rows, columns = tiles.grid
    evidence = np.zeros((classes, rows, height, columns, width), np.uint8)
    evidence[:, tiles.cells[:, 0], :, tiles.cells[:, 1]] = levels
    cell = tiles.extent[0] / width, tiles.extent[1] / height
    inside = evidence.reshape(classes, rows * height, columns * width)[
        :, : math.ceil(tiles.slide.height / cell[1]), : math.ceil(tiles.slide.width / cell[0])
    ]
    return SlideMaps(predictor, tiles, torch.cat(logits).softmax(1), inside, top, cell)


def _batches(tiles: SlideTiles, size: int, device: str) -> Iterator[Tensor]:
    """Resized as the training images were. Threads read ahead while the network works."""
    count = max(_BATCH_PIXELS[torch.device(device).type] // size**2, 1)

    def read(first: int) -> Tensor:
        arrays = (tiles[i].movedim(0, -1).numpy() for i in range(len(tiles))[first : first + count])
        return torch.from_numpy(np.stack([resize_image(x, size) for x in arrays])).movedim(-1, 1)

    pixels = count * size**2 + math.ceil(math.prod(tiles.extent))
    return in_threads(read, range(0, len(tiles), count), pixels)
