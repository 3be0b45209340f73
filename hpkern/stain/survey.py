"""Going once through the images of a template or a slide: their staining, glass and tissue."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from hpkern.stain import artefacts, tissue
from hpkern.stain.blocks import LARGE_BLOCK, subsample
from hpkern.stain.grid import grid_of
from hpkern.stain.ink import find_ink, find_marker
from hpkern.stain.levels import to_levels
from hpkern.stain.staining import H_AND_E, H_DAB, Staining
from hpkern.stain.tissue import NoTissueError, Sample

_MAX_FOREIGN_PER_USABLE = 4  # Among many tiles of another staining, a few may pass by chance.
_MAX_FLAT_COLOURS = 1 << 16
_MAX_WAITING, _MIN_WAITING_PIXELS = 256, 512 * 512  # Images, and what is kept of a large one.


class Survey:
    """Sorts images by their staining, and then says which one most of them have.

    Args:
        stainings: Those to choose among.
        role: What the images are to the user, such as "template".
    """

    def __init__(self, stainings: Sequence[Staining], role: str) -> None:
        self.stainings, self.role = stainings, role
        self._usable, self._foreign = Counter[Staining](), Counter[Staining]()
        self._with_dab = 0
        self._flat, self._flat_step = np.empty((0, 3)), 1

    def usable_images(self, batches: Iterable[Tensor]) -> Iterator[tuple[Staining, Tensor]]:
        """Each (1, 3, H, W) image, with bright glass, once for each staining that it may have."""
        for images in batches:
            for image in images[:, None] if images.numel() else ():
                colours = artefacts.flat_colours(grid_of(image[0]))
                self._keep_flat(colours)
                for staining in self.stainings:
                    if (usable := self._if_usable(image, colours, staining)) is not None:
                        yield staining, usable

    def _keep_flat(self, colours: np.ndarray) -> None:
        if len(colours):
            self._flat = np.concatenate([self._flat, colours[:: self._flat_step]])
        if len(self._flat) > _MAX_FLAT_COLOURS:
            self._flat, self._flat_step = self._flat[::2], 2 * self._flat_step

    def _if_usable(self, image: Tensor, flat: np.ndarray, staining: Staining) -> Tensor | None:
        if (glass := artefacts.tinted_glass(flat, staining)) is not None:
            weights = artefacts.glass_weights(image, glass)
            image = artefacts.filled(image, weights, tissue.GLASS_FILL)
        verdict = tissue.judge(image, staining)
        self._foreign[staining] += int(verdict.foreign[0])
        if verdict.unusable[0]:
            return None
        self._usable[staining] += 1
        self._with_dab += int(staining is H_DAB and verdict.has_signature[0])
        return image

    def staining(self) -> Staining:
        """That of the images so far. Raises if too few were usable."""
        likely = [
            each
            for each in self.stainings
            if 0 < _MAX_FOREIGN_PER_USABLE * self._usable[each] >= self._foreign[each]
        ]
        if H_DAB in likely and 2 * self._with_dab > self._usable[H_AND_E]:
            return H_DAB
        if likely:
            return likely[0]
        if self._foreign.total():
            names = " or ".join(each.name for each in self.stainings)
            raise NoTissueError(
                f"the {self.role} does not look like {names}: its tissue has other stains, or is "
                f"mostly blood; choose {names} tissue",
                is_foreign=True,
            )
        raise _no_tissue(self.role)

    def tinted_glass(self, staining: Staining) -> np.ndarray | None:
        return artefacts.tinted_glass(self._flat, staining)


def _no_tissue(role: str) -> NoTissueError:
    return NoTissueError(
        f"the {role} has no tissue: it is empty, or nearly all of its pixels are glass, ink, black "
        "or transparent; choose a well-stained region"
    )


class Pool:
    """One sample on the CPU, drawn evenly from any number of images in bounded memory.

    An image that lies wholly under ink looks like a dim scan, and only brighter ones show that it
    is not. So images wait until a number of them have come.

    Attributes:
        white: The brightest red, green and blue so far.
        has_marker: Whether `find_marker` finds any in the images.
    """

    def __init__(self, staining: Staining, max_pixels: int, role: str) -> None:
        self.staining, self.max_pixels, self.role = staining, max_pixels, role
        self._waiting: list[Tensor] = []
        self._kept: list[Tensor] = []
        self.white, self.has_marker = np.zeros(3, np.uint8), False
        self._waiting_pixels = self._kept_pixels = 0
        self._step = 1

    def add(self, image: Tensor) -> None:
        image = subsample(image, max(self.max_pixels, _MIN_WAITING_PIXELS)).clone()
        self._waiting.append(image)
        self._waiting_pixels += image[0, 0].numel()
        if self._waiting_pixels > LARGE_BLOCK or len(self._waiting) >= _MAX_WAITING:
            self._take_waiting()

    def sample(self) -> Sample:
        self._take_waiting()
        if not self._kept:
            raise _no_tissue(self.role)
        levels, is_tissue = torch.cat(self._kept, 2).split([3, 1], 1)
        return Sample(levels[:, :, None] / 255, is_tissue)

    def _take_waiting(self) -> None:
        if self.staining.tells_translucent_ink:
            self._blacken_ink()
        for image in self._waiting:
            self._keep(tissue.sample(subsample(image, self.max_pixels), self.staining))
        self._waiting, self._waiting_pixels = [], 0

    def _blacken_ink(self) -> None:
        grids = [grid_of(image[0]) for image in self._waiting]
        self.white = np.max([self.white, *(each.max((1, 2)) for each in grids)], 0)
        images, self._waiting = self._waiting, []
        for image, grid in zip(images, grids, strict=True):
            if (ink := find_ink(image[0], grid, self.white)) is not None:
                self.has_marker = self.has_marker or find_marker(image[0], self.white) is not None
                if tissue.judge(image.masked_fill_(ink, 0), self.staining).blank[0]:
                    continue  # Its pixels would count in a percentile, as no blank image's do.
            self._waiting.append(image)

    def _keep(self, sample: Sample) -> None:
        parts = to_levels(sample.images), sample.tissue
        self._kept.append(torch.cat([each[..., :: self._step] for each in parts], 1).cpu())
        self._kept_pixels += self._kept[-1].shape[2]
        if self._kept_pixels > 4 * self.max_pixels:
            # Keep every third. Steps of two would meet the same few columns of 256-pixel tiles.
            self._kept = [torch.cat(self._kept, 2)[..., ::3].contiguous()]
            self._kept_pixels, self._step = self._kept[0].shape[2], 3 * self._step
