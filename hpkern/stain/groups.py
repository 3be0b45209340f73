"""The augmentation groups of Tellez et al. 2019. They draw the parameters of ops/augment."""

import torch
from torch import Tensor

from hpkern._runtime.memory import with_huge_pages
from hpkern.ops.augment import functional as augment
from hpkern.ops.color.functional import check_images, check_range
from hpkern.stain.blocks import SMALL_BLOCK, batch_slices
from hpkern.stain.jitter import HEDJitter, HSVJitter
from hpkern.stain.transform import ImageTransform

_CUTOFF = (0.15, 0.85)
_COLOUR_STEPS = {
    "hsv-light": lambda: HSVJitter(0.1, 0.1),
    "hsv-strong": lambda: HSVJitter(1, 1),
    "hed-light": lambda: HEDJitter(0.05, cutoff=_CUTOFF),
    "hed-strong": lambda: HEDJitter(0.2, cutoff=_CUTOFF),
}
GROUPS = ("basic", "morphology", "bc", *_COLOUR_STEPS)
"""The names that `augmentation` takes."""


def augmentation(name: str) -> ImageTransform:
    """One of the paper's cumulative groups, as a transform that draws anew for each image.

        basic                    quarter turns and flips
        morphology               + zoom, elastic warp, noise and blur
        bc                       + brightness and contrast
        hsv-light, hsv-strong    bc + HSV jitter
        hed-light, hed-strong    bc + HED jitter

    It takes and returns what `HEDJitter` does, and moves masks with their images. Shapes are kept,
    so an image that is not square gets half turns in place of quarter turns.
    """
    if name not in GROUPS:
        raise ValueError(f"the augmentation group must be one of {GROUPS}, got {name!r}")
    return Basic() if name == "basic" else Warping(name)


class Basic(ImageTransform):
    """Quarter turns and flips, which change no value."""

    moves_pixels = True

    def transform(self, images: Tensor, masks: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        check_images(images)
        is_single = images.ndim == 3
        batches = [each.unsqueeze(0) if is_single else each for each in (images, *masks)]
        # Random flips and a random transposition give each of the square's eight symmetries with
        # the same probability, just as a random quarter turn and random flips do.
        shape = (batches[0].shape[0], 3)
        orientations = torch.randint(2, shape, dtype=torch.bool, device=images.device)
        results = self.apply_to(batches, orientations) if images.numel() else batches
        images, *masks = [each.squeeze(0) for each in results] if is_single else results
        return images, masks

    def apply_to(self, batches: list[Tensor], orientations: Tensor) -> list[Tensor]:
        """The lists hold the images, and then each of their masks."""
        return [augment.reorient(each, _beside(each, orientations)) for each in batches]


class Warping(Basic):
    """Every group from morphology on."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.jitter = _COLOUR_STEPS[name]() if name in _COLOUR_STEPS else None

    def extra_repr(self) -> str:
        return repr(self.name)

    def apply_to(self, batches: list[Tensor], orientations: Tensor) -> list[Tensor]:
        images = batches[0]
        self.check_first_gpu_batch(images)
        check_range(images)
        count, _, height, width = images.shape
        # A CPU takes a few images at a time, so that they stay in the cache between the steps.
        parts = batch_slices(count, height * width, SMALL_BLOCK) if images.is_cpu else [slice(None)]
        if len(parts) == 1 and (images.is_contiguous() or _is_interleaved(images)):
            return self._apply_at_once(batches, orientations)
        results = [with_huge_pages(torch.empty_like(each)) for each in batches]
        for part in parts:
            changed = self._apply_at_once([each[part] for each in batches], orientations[part])
            for result, values in zip(results, changed, strict=True):
                result[part] = values
        return results

    def _apply_at_once(self, batches: list[Tensor], orientations: Tensor) -> list[Tensor]:
        images, *masks = batches
        count, _, height, width = images.shape

        def uniform(low: float, high: float) -> Tensor:
            return torch.empty(count, dtype=torch.float32, device=images.device).uniform_(low, high)

        strength, sigma = uniform(80, 120), uniform(9, 11)
        knots = sigma.new_empty(count, 2, augment.knot_count(height), augment.knot_count(width))
        knots, zoom = knots.normal_(), uniform(0.8, 1.2)
        has_masks = len(masks) > 0
        x, nearest = augment.warp(images, orientations, zoom, knots, strength, sigma, has_masks)
        if self.jitter is not None:
            x, _ = self.jitter.transform(x, [])

        brightness = contrast = None
        if self.name != "morphology":
            brightness, contrast = uniform(0.65, 1.35), uniform(0.5, 1.5)
        noise, blur = uniform(0, 0.1), uniform(0.1, 1)
        seeds = _draw_seeds(count, images.device)
        output = images.dtype, _is_interleaved(images)
        x = augment.degrade(x, brightness, contrast, noise, blur, seeds, *output)
        return [x, *(augment.take_pixels(mask, _beside(mask, nearest)) for mask in masks)]


def _beside(mask: Tensor, parameters: Tensor) -> Tensor:
    """A mask may have stayed on the CPU when its image went to a GPU."""
    return parameters if parameters.device == mask.device else parameters.to(mask.device)


def _draw_seeds(count: int, device: torch.device) -> Tensor:
    if torch.compiler.is_compiling():  # Dynamo cannot trace `random_`.
        return torch.randint(2**63 - 1, (count,), device=device)
    return torch.empty(count, dtype=torch.int64, device=device).random_()


def _is_interleaved(images: Tensor) -> bool:
    _, channel_stride, row_stride, column_stride = images.stride()
    return 0 < channel_stride < column_stride <= row_stride
