"""The augmentation groups of Tellez et al. 2019."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hpkern.ops.color import arguments
from hpkern.stain import geometry
from hpkern.stain.geometry import Symmetries, uniform
from hpkern.stain.jitter import HEDJitter, HSVJitter
from hpkern.stain.samples import ImageTransform

_CUTOFF = (0.15, 0.85)
_COLOUR_STEPS = {
    "hsv-light": lambda: HSVJitter(0.1, 0.1),
    "hsv-strong": lambda: HSVJitter(1, 1),
    "hed-light": lambda: HEDJitter(0.05, cutoff=_CUTOFF),
    "hed-strong": lambda: HEDJitter(0.2, cutoff=_CUTOFF),
}
GROUPS = ("basic", "morphology", "bc", *_COLOUR_STEPS)
"""The names that `augmentation` takes."""

_CPU_PIXELS_AT_ONCE = 1 << 19  # so that the steps find each other's results in the cache
_LONGEST_WARPED_SIDE = 1 << 14  # the elastic field's weights grow with its square
_BLUR_RADIUS = 3  # 3σ at the strongest


def augmentation(name: str) -> ImageTransform:
    """One of the paper's cumulative groups, as a transform that draws anew for each image.

        basic                    quarter turns and flips
        morphology               + zoom, elastic warp, noise and blur
        bc                       + brightness and contrast
        hsv-light, hsv-strong    bc + HSV jitter
        hed-light, hed-strong    bc + HED jitter

    It takes and returns what `HEDJitter` does, and moves masks with their images. A single image
    that is not square may come back with its height and width swapped; a batch keeps its shape.
    """
    if name not in GROUPS:
        raise ValueError(f"the augmentation group must be one of {GROUPS}, got {name!r}")
    return Basic() if name == "basic" else Warping(name)


class Basic(ImageTransform):
    """Quarter turns and flips, which change no value."""

    moves_pixels = True

    def transform(self, images: Tensor, masks: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        single = images.ndim == 3
        sources = [each[None] if single else each for each in (images, *masks)]
        symmetries = Symmetries.draw(sources[0], may_change_shape=single)
        results = [_empty(each, symmetries.size) for each in sources]
        if images.numel():
            self.fill(results, sources, symmetries)
        images, *masks = (each[0] if single else each for each in results)
        return images, masks

    def fill(self, results: list[Tensor], sources: list[Tensor], symmetries: Symmetries) -> None:
        """Both lists hold the batch of images, then its masks."""
        for result, source in zip(results, sources, strict=True):
            symmetries.move(source, result)


class Warping(Basic):
    """Every group from morphology on."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.jitter = _COLOUR_STEPS[name]() if name in _COLOUR_STEPS else None

    def extra_repr(self) -> str:
        return repr(self.name)

    def transform(self, images: Tensor, masks: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        if max(images.shape[-2:]) > _LONGEST_WARPED_SIDE:
            raise ValueError(
                f"a warped image may be at most {_LONGEST_WARPED_SIDE} pixels high and wide, got "
                f"{tuple(images.shape[-2:])}; cut it into tiles"
            )
        return super().transform(images, masks)

    def fill(self, results: list[Tensor], sources: list[Tensor], symmetries: Symmetries) -> None:
        images, device = sources[0], sources[0].device
        self.check_first_gpu_batch(images)
        step = (
            max(1, _CPU_PIXELS_AT_ONCE // images.shape[2:].numel())
            if images.is_cpu
            else len(images)
        )
        for start in range(0, len(images), step):
            part = slice(start, start + step)
            count = len(images[part])
            field = geometry.elastic_field(
                uniform(count, 80, 120, device), uniform(count, 9, 11, device), symmetries.size
            )
            zoom = uniform(count, 0.8, 1.2, device)
            grid = geometry.sampling_grid(symmetries.choices[part], zoom, field, images.shape[2:])
            x = self._change_values(geometry.resample(_colours(images[part]), grid))
            x = x.mul_(255).round_() if images.dtype == torch.uint8 else x
            for channel in range(3):  # twice as fast as at once, if the result is interleaved
                results[0][part, channel] = x[:, channel]
            if len(sources) > 1:
                pixels = geometry.nearest_pixels(grid, images.shape[2:])
                for result, mask in zip(results[1:], sources[1:], strict=True):
                    geometry.take_pixels(mask[part], pixels, result[part])

    def _change_values(self, x: Tensor) -> Tensor:
        count, device = len(x), x.device
        if self.jitter is not None:
            x, _ = self.jitter.transform(x, [])
        if self.name != "morphology":
            x = x.mul_(uniform(count, 0.65, 1.35, device)).clamp_(0, 1)
            x = change_contrast(x, uniform(count, 0.5, 1.5, device))
        x = x.addcmul_(torch.randn_like(x), uniform(count, 0, 0.1, device)).clamp_(0, 1)
        return blur(x, uniform(count, 0.1, 1, device)).clamp_(0, 1)


def change_contrast(x: Tensor, factor: Tensor) -> Tensor:
    """About each image's mean Rec. 601 luma, in place."""
    red, green, blue = x.mean((2, 3), keepdim=True).split(1, dim=1)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    return x.mul_(factor).add_(luma * (1 - factor)).clamp_(0, 1)


def blur(x: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian of its own for each image, which torchvision's blur cannot do."""
    offsets = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=x.device)
    weights = (offsets.square() * (-0.5 / sigma**2)).clamp_(min=-25).softmax(-1).split(1, dim=-1)
    size = x.shape
    x = F.pad(x, [_BLUR_RADIUS] * 4, mode="replicate")
    for axis in (2, 3):
        total = x.narrow(axis, 0, size[axis]) * weights[0]
        for shift in range(1, len(weights)):
            total.addcmul_(x.narrow(axis, shift, size[axis]), weights[shift])
        x = total
    return x


def _colours(images: Tensor) -> Tensor:
    if images.dtype == torch.uint8:
        return images.float().mul_(1 / 255)
    if images.is_cpu:
        arguments.require_colours(images)
    return images.clamp(0, 1)


def _empty(like: Tensor, size: tuple[int, int]) -> Tensor:
    """With the same order of axes in memory."""
    strides = like.stride()
    order = [0, *sorted((1, 2, 3), key=lambda axis: -strides[axis])]
    shape = (*like.shape[:2], *size)
    return like.new_empty([shape[axis] for axis in order]).permute(
        [order.index(axis) for axis in range(4)]
    )
