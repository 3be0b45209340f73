"""Square patches of decoded images: where to cut them, and a dataset that does."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from hpkern.data.scratch import Scratch

ANYWHERE = -1  # as a corner: a new random one each time the patch is read
_WIDEST_BAND = 4096  # of a wider image, a patch is read row by row; not tuned


class ImageStore:
    """H×W×3 uint8 images of any sizes, kept on disk so that they need not fit in memory."""

    def __init__(self, images: Iterable[np.ndarray]) -> None:
        self._scratch = Scratch(slots=1, slot_bytes=0)  # the last slot can grow
        self._starts = [0]
        self.shapes: list[tuple[int, int]] = []
        for image in images:
            self._scratch.write(0, image, self._starts[-1])
            self._starts.append(self._starts[-1] + image.nbytes)
            self.shapes.append(image.shape[:2])

    def read(self, index: int, top: int = 0, rows: int | None = None) -> Tensor:
        """An image, or some of its rows, as (3, H, W)."""
        height, width = self.shapes[index]
        band = np.empty((rows or height - top, width, 3), np.uint8)
        self._scratch.read_into(0, band, self._starts[index] + 3 * width * top)
        return torch.from_numpy(band.transpose(2, 0, 1))

    def patch(self, index: int, top: int, left: int, size: int) -> Tensor:
        width = self.shapes[index][1]
        if width <= _WIDEST_BAND:
            return self.read(index, top, size)[..., left : left + size].contiguous()
        rows = np.empty((size, size, 3), np.uint8)
        for y, row in enumerate(rows, top):
            self._scratch.read_into(0, row, self._starts[index] + 3 * (width * y + left))
        return torch.from_numpy(rows.transpose(2, 0, 1)).contiguous()


class Patches(Dataset[tuple[Tensor, int]]):
    """Items are a (3, size, size) uint8 patch and its label.

    `places` are (N, 4) integers: the image's index, the top row, the left column and the label.
    """

    def __init__(self, images: ImageStore, places: np.ndarray, size: int) -> None:
        self.images, self.places, self.size = images, places, size

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, top, left, label = self.places[index].tolist()
        if top == ANYWHERE:
            top, left = (
                int(torch.randint(length - self.size + 1, ()))
                for length in self.images.shapes[image]
            )
        return self.images.patch(image, top, left, self.size), label


def grid_corners(shape: tuple[int, ...], size: int, most: int) -> np.ndarray:
    """(N, 2) top left corners of evenly spread patches: as many as fit side by side, or `most`."""
    counts = [length // size for length in shape[:2]]
    while math.prod(counts) > most:
        counts[counts.index(max(counts))] -= 1
    rows, columns = (
        (2 * np.arange(count) + 1) * length // (2 * count) - size // 2
        for count, length in zip(counts, shape[:2], strict=True)
    )
    return np.stack(np.meshgrid(rows, columns, indexing="ij"), axis=-1).reshape(-1, 2)


def mask_corners(mask: np.ndarray, size: int, most: int, random: np.random.Generator) -> np.ndarray:
    """(N, 3) top rows, left columns and labels of distinct patches within a boolean mask.

    A label is the mask's value at the patch's centre. Each value gets half of `most`, or all the
    places that it has.
    """
    centres = mask[size // 2 :, size // 2 :][: mask.shape[0] - size + 1, : mask.shape[1] - size + 1]
    chosen = []
    for label in (False, True):
        found = np.flatnonzero(centres == label)
        found = random.choice(found, min(most // 2, len(found)), replace=False)
        chosen.append(
            np.stack([*np.divmod(found, centres.shape[1]), np.full_like(found, label)], 1)
        )
    return np.concatenate(chosen)
