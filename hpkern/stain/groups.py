"""The augmentation groups of Tellez et al. 2019."""

from torch import Tensor

from hpkern._runtime.caching import cached
from hpkern.ops.color import arguments
from hpkern.stain import geometry
from hpkern.stain.degradation import degrade
from hpkern.stain.geometry import Symmetries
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

_CPU_PIXELS_AT_ONCE = 1 << 17  # so that the steps meet in the cache; tuned on Zen 5
_LONGEST_WARPED_SIDE = 1 << 14  # the elastic field's weights grow with its square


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
        sources = [each.unsqueeze(0) if single else each for each in (images, *masks)]
        symmetries = Symmetries.draw(sources[0], may_change_shape=single)
        results = [_empty(each, symmetries.size) for each in sources]
        if images.numel():
            self.fill(results, sources, symmetries)
        images, *masks = [each.squeeze(0) for each in results] if single else results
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
        images = sources[0]
        self.check_first_gpu_batch(images)
        if images.is_cpu:
            arguments.require_colours(images)
        count, _, height, width = images.shape
        step = max(1, _CPU_PIXELS_AT_ONCE // (height * width)) if images.is_cpu else count
        if count <= step:
            self._fill_at_once(results, sources, symmetries)
            return
        for start in range(0, count, step):
            part = slice(start, start + step)
            self._fill_at_once(
                [each[part] for each in results],
                [each[part] for each in sources],
                Symmetries(symmetries.choices[part], symmetries.size),
            )

    def _fill_at_once(
        self, results: list[Tensor], sources: list[Tensor], symmetries: Symmetries
    ) -> None:
        images, *masks = sources
        x, nearest = geometry.warp(images, symmetries, with_nearest=bool(masks))
        if self.jitter is not None:
            x, _ = self.jitter.transform(x, [])
        degrade(x, results[0], relight=self.name != "morphology")
        for result, mask in zip(results[1:], masks, strict=True):
            geometry.take_pixels(mask, nearest, result)


def _empty(like: Tensor, size: tuple[int, int]) -> Tensor:
    """With the same order of axes in memory."""
    shape = (*like.shape[:2], *size)
    return like.new_empty_strided(shape, _dense_strides(shape, like.stride()))


@cached
def _dense_strides(shape: tuple[int, ...], like: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [0] * 4, 1
    for axis in (*sorted((3, 2, 1), key=lambda axis: like[axis]), 0):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)
