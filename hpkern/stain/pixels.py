"""Telling tissue from glass, and working through images of any size in bounded memory.

"Levels" are float colours of 0-255 in the shape (N, 3, pixels).
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpkern._runtime.memory import with_huge_pages

# Haematoxylin and eosin both absorb green most. Tissue has Macenko's density of 0.15 or more there.
TISSUE_LEVEL = 240 * math.exp(-0.15) - 1
GLASS_LEVEL = 230
FADE = TISSUE_LEVEL / 255, GLASS_LEVEL / 255  # `spare_glass`, for the kernels
FEWEST_PIXELS = 16
LEAST_SHARE = 0.01

# Grey glass in a dim scan: the range of its green, and the most by which red or blue exceed that.
_DIM_GLASS = (160, GLASS_LEVEL - 1, 10.5)  # between two levels, so that floats decide as bytes do
_GLASS_NOISE = 16.5  # the range of its green, without a hundredth at each end
_GLANCE_STEP = 16  # every so many rows settle most tiles
_CPU_BLOCK_PIXELS = 1 << 17  # so that temporaries stay in the cache; tuned on Zen 5
_GPU_BLOCK_PIXELS = 1 << 22  # not tuned


def find_blank(images: Tensor) -> np.ndarray:
    """Which images have hardly any tissue, or hardly anything but the glass of a dim scan."""
    least = _least_pixels(images, LEAST_SHARE)
    blank = _count(images[:, :, ::_GLANCE_STEP], _is_dark, _is_not_grey) < least
    for index in np.flatnonzero(blank):
        image = images[index, None]
        blank[index] = _count(image, _is_dark)[0] < least or (
            _count(image, _is_not_grey)[0] < least and _is_even(image)
        )
    return blank


def find_bare(images: Tensor, share: float = 0) -> np.ndarray:
    """Which images have less than that share of tissue, or only a few pixels of it."""
    least = _least_pixels(images, share)
    bare = _count(images[:, :, ::_GLANCE_STEP], _is_dark) < least
    for index in np.flatnonzero(bare):
        bare[index] = _count(images[index, None], _is_dark)[0] < least
    return bare


def no_tissue(role: str) -> ValueError:
    return ValueError(
        f"the {role} has no tissue: it is empty, or nearly all of its pixels are glass "
        f"(green above {int(TISSUE_LEVEL)} of 255, or an even grey); choose a well-stained region"
    )


def _least_pixels(images: Tensor, share: float) -> float:
    pixels = images.shape[2] * images.shape[3]
    return max(share * pixels, min(FEWEST_PIXELS, pixels), 1)


def _count(images: Tensor, *tests: Callable[[Tensor], Tensor]) -> np.ndarray:
    """Each image's pixels that pass all the tests."""
    counts = np.zeros(len(images), np.int64)
    for block in blocks(images):
        part = images[block]
        passed = functools.reduce(torch.logical_and, [test(part) for test in tests])
        counts[block[0]] += passed.sum((1, 2), dtype=torch.int32).cpu().numpy()
    return counts


def _as_stored(level: float, images: Tensor) -> float:
    return int(level) if images.dtype == torch.uint8 else level / 255


def _is_dark(images: Tensor) -> Tensor:
    return images[:, 1] <= _as_stored(TISSUE_LEVEL, images)


def _is_not_grey(images: Tensor) -> Tensor:
    red, green, blue = images.unbind(1)
    darkest, palest, tint = (_as_stored(each, images) for each in _DIM_GLASS)
    within = green.clamp(darkest, palest)
    return (within != green) | (torch.maximum(red, blue) > within + tint)


def _is_even(image: Tensor) -> bool:
    """In a greenish scan faint tissue is grey too, but it stands out from the glass."""
    green = to_levels(thin_out(image, 128 * 128))[0, 1].cpu().numpy()
    darkest, palest = np.quantile(green, [0.01, 0.99], method="lower")
    return bool(palest - darkest < _GLASS_NOISE)


def is_all_glass(images: Tensor) -> bool:
    return bool(images[:, 1].amin().item() >= _as_stored(GLASS_LEVEL, images))


def is_tissue(levels: Tensor) -> Tensor:
    """(N, 1, pixels) floats, 0 or 1."""
    return levels[:, 1:2].clone().le_(TISSUE_LEVEL)


def spare_glass(levels: Tensor, changed: Tensor) -> Tensor:
    """Fade a change out between the palest tissue and glass, in place."""
    weight = (GLASS_LEVEL - levels[:, 1:2]).div_(GLASS_LEVEL - TISSUE_LEVEL).clamp_(0, 1)
    return torch.addcmul(levels, changed.clamp_(0, 255).sub_(levels), weight, out=changed)


def blocks(images: Tensor) -> Iterator[tuple[slice, slice, slice, slice]]:
    """Indices that cover a batch: several images each, or else parts of one."""
    height, width = images.shape[2:]
    budget = _CPU_BLOCK_PIXELS if images.is_cpu else _GPU_BLOCK_PIXELS
    columns = max(min(width, budget), 1)
    rows = max(min(height, budget // columns), 1)
    for group in groups(images, rows * columns):
        for top in range(0, height, rows):
            for left in range(0, width, columns):
                yield group, slice(None), slice(top, top + rows), slice(left, left + columns)


def groups(images: Tensor, pixels_each: int) -> Iterator[slice]:
    step = max((_CPU_BLOCK_PIXELS if images.is_cpu else _GPU_BLOCK_PIXELS) // pixels_each, 1)
    return (slice(first, first + step) for first in range(0, len(images), step))


def to_levels(images: Tensor) -> Tensor:
    levels = images.to(torch.float32, memory_format=torch.contiguous_format, copy=True).flatten(2)
    return levels if images.dtype == torch.uint8 else levels.clamp_(0, 1).mul_(255)


def map_colours(images: Tensor, function: Callable[[Tensor, slice], Tensor]) -> Tensor:
    """Apply `function(levels, which images they are of)`, which returns levels within 0-255."""
    out = with_huge_pages(torch.empty_like(images))
    for block in blocks(images):
        part = images[block]
        store_levels(out[block], function(to_levels(part), block[0]).unflatten(2, part.shape[2:]))
    return out


def store_levels(target: Tensor, levels: Tensor) -> None:
    """The levels are overwritten."""
    if target.dtype == torch.uint8:  # by way of int32, for which the conversions are vectorised
        store(target, levels.round_().int().byte())
    else:
        store(target, levels.div_(255))


def store(target: Tensor, colours: Tensor) -> None:
    """A copy. Into interleaved pixels, torch's own loop would run over three values at a time."""
    if target.stride(1) == 1 and target.is_cpu:
        for channel, plane in enumerate(target.unbind(1)):
            plane.copy_(colours[:, min(channel, colours.shape[1] - 1)])
    else:
        target.copy_(colours)


def thin_out(images: Tensor, most: int) -> Tensor:
    """A view of an even grid of about `most` pixels per image at most."""
    height, width = images.shape[2:]
    down = min(math.ceil(math.sqrt(height * width / most)), height)
    across = math.ceil(width / max(most // math.ceil(height / down), 1))
    if across >= width:
        down = math.ceil(height / most)
    return images[:, :, ::down, ::across]


def pool(batches: Iterable[Tensor], most: int) -> Tensor | None:
    """(1, 3, pixels) levels on the CPU, drawn evenly from the images that are not blank."""
    kept: list[Tensor] = []
    total, step = 0, 1
    for images in batches:
        for index in np.flatnonzero(~find_blank(images)):
            levels = to_levels(thin_out(images[index : index + 1], most))
            kept.append(levels[..., ::step].contiguous().cpu())
            total += kept[-1].shape[2]
            if total > 4 * most:
                # By three: a step of two would meet the same few columns of 256-pixel tiles.
                kept, step = [torch.cat(kept, 2)[..., ::3].contiguous()], 3 * step
                total = kept[0].shape[2]
    return torch.cat(kept, 2) if kept else None


def mix(values: Tensor, matrix: np.ndarray, bias: np.ndarray | None = None) -> Tensor:
    """Each pixel as a row, times a ([N,] 3, K) matrix, plus a ([N,] K) bias.

    Not a matmul, whose rounding depends on the size of the batch, on autocast and on TF32.
    """
    first, second, third = values.split(1, 1)
    rows = constant(matrix, values).unbind(-3)
    result = (first * rows[0]).addcmul_(second, rows[1]).addcmul_(third, rows[2])
    return result if bias is None else result.add_(constant(bias, values))


def constant(numbers: np.ndarray, like: Tensor) -> Tensor:
    """With a last axis that broadcasts over pixels."""
    return torch.from_numpy(numbers[..., None].astype(np.float32)).to(like.device)


def math_for(values: Tensor) -> tuple[Any, Any]:
    """NumPy and an array over the same memory if there is one, else torch and the tensor.

    On Zen 5, NumPy's log and exp take a quarter of the CPU time of torch's, which are MKL's.
    """
    return (np, values.numpy()) if values.is_cpu else (torch, values)


def to_density(levels: Tensor, white: float) -> Tensor:
    """−ln((level + 1) / white)."""
    density = (levels + 1).mul_(1 / white)
    library, view = math_for(density)
    library.negative(library.log(view, out=view), out=view)
    return density


def exp_(values: Tensor) -> Tensor:
    library, view = math_for(values)
    library.exp(view, out=view)
    return values


def sums(values: Tensor) -> np.ndarray:
    return values.sum(2).cpu().numpy().astype(np.float64)


def moments(values: Tensor, weights: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The (N,) total weights, (N, 3) means and (N, 3, 3) covariances; zeros without weight."""
    terms = values.new_empty((len(values), 10, values.shape[2]))
    terms[:, :1] = weights
    weighted = torch.mul(values, weights, out=terms[:, 1:4])
    torch.mul(weighted, values, out=terms[:, 4:7])
    torch.mul(weighted[:, :1], values[:, 1:], out=terms[:, 7:9])
    torch.mul(weighted[:, 1:2], values[:, 2:], out=terms[:, 9:])
    totals = sums(terms)  # at once: threads would split a lone sum, which changes its rounding
    averages = totals / np.maximum(totals[:, :1], 1e-6)
    mean, products = averages[:, 1:4], averages[:, [[4, 7, 8], [7, 5, 9], [8, 9, 6]]]
    return totals[:, 0], mean, products - mean[:, :, None] * mean[:, None]
