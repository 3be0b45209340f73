"""Finding the stained tissue in images: whether there is any, of what kind, and a sample of it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hpkern._runtime import backends
from hpkern.ops.color import functional as color
from hpkern.stain.blocks import LARGE_BLOCK, blocks, subsample
from hpkern.stain.levels import sums, to_levels
from hpkern.stain.staining import DARKER_THAN_GLASS, DIM_GLASS, LIGHT, NUCLEI, Staining

MIN_PIXELS = 16
_MIN_SHARE = 0.01

_SIGNATURE_SHARE = 0.03  # Of an image's stained pixels, enough to say that it has the second stain.
_MIN_CRIMSON_IN_BLOOD, _MAX_NUCLEI_IN_BLOOD = 0.6, 0.008  # Shares of the same.
_FAINTEST_WEIGHT = 0.1  # In a gamut. A pixel with less is changed by a level or two.

_DIM_WHITE = 215  # A scan whose brightest green is darker than this is brightened to it.

_ROW_STEP = 16  # Every so many rows are enough to tell that most tiles are ordinary.
_GRID_PIXELS = 64 * 64
_MIN_ARTEFACT_SHARE = 0.005  # Less dim glass or ink than this is not looked into.

GLASS_FILL = 243  # The level of a typical scanner's glass.
_INK_WINDOW, _MAX_LOCAL_INK = 9, 0.2  # Tissue is measured if less of the square around it is ink.


class Verdict(NamedTuple):
    """(N,) bool arrays.

    Attributes:
        blank: It has hardly any stained tissue.
        foreign: It is not blank, and its tissue is stained in another way or is mostly blood.
        has_signature: It shows the staining's second stain.
        mostly_other: Much of it is blood or another stain.
    """

    blank: np.ndarray
    foreign: np.ndarray
    has_signature: np.ndarray
    mostly_other: np.ndarray

    @property
    def unusable(self) -> np.ndarray:
        return self.blank | self.foreign


class Sample(NamedTuple):
    """The pixels to measure: (N, 3, H, W) images, and an (N, 1, H·W) float mask of the tissue."""

    images: Tensor
    tissue: Tensor


class NoTissueError(ValueError):
    """A template or a slide has nothing that a normaliser could measure."""

    def __init__(self, message: str, is_foreign: bool = False) -> None:
        super().__init__(message)
        self.is_foreign = is_foreign


def judge(images: Tensor, staining: Staining) -> Verdict:
    """Which images cannot be measured on their own."""
    min_stained = _min_pixels(images.shape[2] * images.shape[3], _MIN_SHARE)

    def problems(counts: np.ndarray) -> np.ndarray:
        tissue, other, signature, crimson = counts.T
        stained = tissue + other
        mostly_other = other > staining.max_other * stained
        lacks_signature = signature < staining.min_signature * stained
        is_crimson = crimson > _MIN_CRIMSON_IN_BLOOD * stained
        return np.array([stained < min_stained, mostly_other, lacks_signature, is_crimson])

    counts, (blank, mostly_other, lacks_signature, is_crimson) = _count_until_sure(
        images, staining.evidence, problems
    )
    stained = counts[:, 0] + counts[:, 1]
    for index in np.flatnonzero(is_crimson & ~blank & ~mostly_other):
        nuclei = count(images[index, None], NUCLEI[None]).item()
        mostly_other[index] = nuclei < _MAX_NUCLEI_IN_BLOOD * stained[index]
    for index in np.flatnonzero(lacks_signature & ~blank & ~mostly_other):
        signature = _signature_when_brightened(images[index, None], staining)
        lacks_signature[index] = signature < staining.min_signature * stained[index]
    has_signature = counts[:, 2] >= _SIGNATURE_SHARE * stained
    return Verdict(blank, ~blank & (mostly_other | lacks_signature), has_signature, mostly_other)


def _signature_when_brightened(image: Tensor, staining: Staining) -> int:
    """A dim scan adds grey to every colour, which can hide the signature."""
    white = to_levels(subsample(image, _GRID_PIXELS))[0, 1].quantile(0.99).item()
    gamut = staining.signature.copy()
    gamut[0, :3] *= max(_DIM_WHITE / max(white, 1), 1)
    return count(image, gamut[None]).item()


def is_all_glass(images: Tensor) -> np.ndarray:
    """(N,) bool: which images have hardly anything darker than glass, of whatever colour."""
    return _has_too_few(images, DARKER_THAN_GLASS, _MIN_SHARE)


def is_blank_in_slide(images: Tensor, staining: Staining) -> np.ndarray:
    """(N,) bool: in which tiles a slide's map would change no more than a speck.

    Any other tile that was left out would show as a seam, however pale or oddly stained it is.
    """
    gamut = staining.tissue.copy()
    gamut[:, 3] += 1 - _FAINTEST_WEIGHT
    return _has_too_few(images, gamut, 0)


def _has_too_few(images: Tensor, gamut: np.ndarray, share: float) -> np.ndarray:
    needed = _min_pixels(images.shape[2] * images.shape[3], share)
    _, [too_few] = _count_until_sure(images, gamut[None], lambda counts: needed > counts.T)
    return too_few


def _count_until_sure(
    images: Tensor, gamuts: np.ndarray, find_problems: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """`count` a few rows of each image, and all of them if the few suggest a problem.

    Return the (N, G) counts, and the (K, N) bool problems that follow from them.
    """
    counts = count(images[:, :, ::_ROW_STEP], gamuts)
    problems = find_problems(counts)
    if not problems.any():
        return counts, problems
    for index in np.flatnonzero(problems.any(0)):
        counts[index] = count(images[index : index + 1], gamuts)[0]
    return counts, find_problems(counts)


def _min_pixels(pixels: int, share: float) -> float:
    """How many of an image's pixels make that share of it, and are more than a speck."""
    return max(share * pixels, min(MIN_PIXELS, pixels), 1)


def has_dim_glass(images: Tensor) -> np.ndarray:
    """(N,) bool."""
    grid = subsample(images, _GRID_PIXELS)
    needed = _min_pixels(grid.shape[2] * grid.shape[3], _MIN_ARTEFACT_SHARE)
    return count(grid, DIM_GLASS[None])[:, 0] >= needed


def count(images: Tensor, gamuts: np.ndarray) -> np.ndarray:
    """(N, G): how many of each image's pixels lie inside each gamut."""
    planes = torch.from_numpy(gamuts)
    if images.numel() <= 3 * LARGE_BLOCK:
        return color.gamut_counts(images, planes, measuring_backend()).cpu().numpy()
    counts = np.zeros((len(images), len(gamuts)), np.int64)
    for block in blocks(images, LARGE_BLOCK):
        counts[block[0]] += count(images[block], gamuts)
    return counts


def optical_density(images: Tensor) -> Tensor:
    """(N, 3, P) float32 optical densities, −ln((level + 1) / 256)."""
    return color.optical_density(images, measuring_backend()).flatten(2).float()


def sample(images: Tensor, staining: Staining) -> Sample:
    """All the pixels of images that are small enough to measure."""
    tissue = _inside(images, staining.tissue)
    not_ink = _inside(images, LIGHT).clamp_(min=tissue)
    # Through thin ink, tissue can have colours that pass for stains. A few such pixels would decide
    # a percentile, so whatever lies among ink or beside it is left out too.
    pixels = images.shape[2] * images.shape[3]
    has_ink = pixels - sums(not_ink.flatten(2)) >= _min_pixels(pixels, _MIN_ARTEFACT_SHARE)
    for index in np.flatnonzero(has_ink):
        clear = _local_mean(1 - not_ink[index]).lt_(_MAX_LOCAL_INK).mul_(tissue[index])
        if clear.sum() >= MIN_PIXELS:
            tissue[index] = clear
    return Sample(images, tissue.flatten(2))


def _inside(images: Tensor, gamut: np.ndarray) -> Tensor:
    """An (N, 1, H, W) float32 mask."""
    return (
        color.gamut_weights(images, torch.from_numpy(gamut), measuring_backend()).floor_().float()
    )


def _local_mean(plane: Tensor) -> Tensor:
    """Over a window around each pixel of a (1, H, W) plane."""
    padded = F.pad(plane, [_INK_WINDOW // 2] * 4)
    rows = padded.unfold(1, plane.shape[1], 1).sum(1).mT
    return rows.unfold(2, plane.shape[2], 1).sum(2).div_(_INK_WINDOW**2)


def artefacts_as_glass(images: Tensor, staining: Staining, has_dim_glass: np.ndarray) -> Tensor:
    """(N, 3, H, W) levels in which ink, black and dim glass are bright glass, for a network."""
    gamuts = staining.recoloured(has_dim_glass, with_glass=True)
    kept = color.gamut_weights(images, gamuts, measuring_backend()).ceil_().float()
    levels = to_levels(images).view(images.shape)
    return torch.addcmul((1 - kept).mul_(GLASS_FILL), levels, kept, out=levels)


def measuring_backend() -> str:
    """Naming a GPU back end chooses the kernel that recolours. Measuring has no such kernels."""
    return "reference" if backends.requested() == "reference" else "auto"
