"""Validating the colour functions' arguments, for the operators and the reference alike."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hpkern._runtime import torch_compat
from hpkern._runtime.caching import cached
from hpkern._runtime.dtypes import widest_dtype

Density = Literal["tellez", "beer-lambert"]
Numbers = Tensor | Sequence[Any] | float

# Ruifrok and Johnston's haematoxylin, eosin and DAB, row by row.
HED_STAINS = (0.65, 0.70, 0.29, 0.07, 0.99, 0.11, 0.27, 0.57, 0.78)
UNSCALED = (1.0, 1.0, 1.0, 0.0, 0.0, 0.0)
GAMUT_SHAPE = (5, 4)
TABLE_SHAPE = (256, 256, 256)

_OFFSET_AND_WHITE = {"tellez": (2.0, 1.0), "beer-lambert": (1 / 255, 256 / 255)}
_DTYPES = (torch.uint8, torch.float32, torch.float16, torch.bfloat16, torch.float64)
_MAX_PIXELS = 2**34  # More than a whole slide. A GPU's grid could not count many more.
_MIN_STAIN_VOLUME = 0.01  # The volume that the stains span at unit length. HED's is 0.38.
_RANGE_REMEDY = "divide levels of 0-255 by 255 or pass uint8, and standardise after the jitter"


class StainSpace(NamedTuple):
    """A colour x has the stain amounts −ln((x + offset) / white) · unmix, and `mix` leads back."""

    unmix: tuple[float, ...]
    mix: tuple[float, ...]
    offset: float
    white: float

    def encode(self) -> tuple[float, ...]:
        """The fields of StainSpace in csrc/color/math.h."""
        return (*self.unmix, *self.mix, self.offset, math.log2(self.white))


def check_is_tensor(images: object) -> None:
    if not isinstance(images, Tensor):
        raise TypeError(
            f"images must be a tensor, got {type(images).__name__}; "
            "hpkern.HEDJitter and HSVJitter also take arrays and PIL images"
        )


def check_images(images: Tensor, ndims: tuple[int, ...] = (3, 4)) -> None:
    """Raise unless these are RGB images of a type and size that the kernels take."""
    shape = images.shape
    if len(shape) not in ndims or shape[-3] != 3:
        remedy = "convert them to RGB"
        if len(shape) > 4:
            remedy = "flatten the leading axes into one"
        elif len(shape) > 2 and shape[-1] == 3:
            remedy = "pass images.movedim(-1, -3)"
        elif len(shape) > 2 and shape[-3] == 4:
            remedy = "hpkern.HEDJitter and HSVJitter also take RGBA"
        raise ValueError(
            "images must have three channels and the shape (N, 3, H, W) or (3, H, W), "
            f"got {tuple(shape)}; {remedy}"
        )
    if images.dtype not in _DTYPES:
        raise TypeError(
            f"images must be uint8 or floating point, got {images.dtype}; "
            "convert them to floats and divide by the value of white"
        )
    # Comparing would constrain dynamic shapes, which an export refuses.
    if not torch_compat.is_exporting() and images.numel() > 3 * _MAX_PIXELS:
        raise ValueError(
            f"one call takes at most {_MAX_PIXELS:,} pixels, got {tuple(shape)}; "
            "cut the images into tiles"
        )


def check_amounts(amounts: Tensor) -> None:
    if not amounts.is_floating_point():
        raise TypeError(f"amounts must be floats, as from separate_stains, got {amounts.dtype}")


def check_output_dtype(source: torch.dtype, dtype: torch.dtype, scaling: Sequence[float]) -> None:
    if dtype not in _DTYPES or source not in (dtype, torch.uint8):
        raise TypeError(f"dtype converts only uint8 to floats, got {source} images and {dtype}")
    if dtype == torch.uint8 and tuple(scaling) != UNSCALED:
        raise TypeError("mean and std need a floating-point dtype, got torch.uint8")


def check_per_image(values: Tensor, name: str, count: int, shape: tuple[int, ...]) -> None:
    if values.shape != (count, *shape):
        raise ValueError(
            f"{name} must have the shape {(count, *shape)}, one for each image, or {shape} for "
            f"all alike, got {tuple(values.shape)}"
        )


def check_finite(values: Tensor, name: str) -> None:
    """Values on a GPU are not checked, because reading them would synchronise the stream."""
    if not values.is_cpu:
        return
    # Python adds a few numbers sooner than PyTorch starts a reduction.
    total = sum(values.flatten().tolist()) if values.numel() <= 64 else values.sum().item()
    if not math.isfinite(total):
        worst = values.flatten()[values.abs().argmax()].item()
        raise ValueError(f"{name} must be finite, got {worst}; check how it is drawn or learned")


def check_range(images: Tensor, synchronize: bool = False) -> None:
    """Refuse floats that clamping to [0, 1] would ruin.

    On a CUDA device this is a device-side assertion, unless `synchronize` allows waiting for it.
    """
    if not images.is_floating_point() or images.is_meta or torch_compat.is_exporting():
        return
    is_compiling = torch.compiler.is_compiling()
    if images.numel() == 0 or (is_compiling and not images.is_cuda):
        return
    low, high = images.detach().amin(), images.detach().amax()
    if images.is_cuda and (is_compiling or not synchronize):
        check_range_flag((low >= -0.5) & (high <= 1.5), images)
    elif not (low.item() >= -0.5 and high.item() <= 1.5):
        raise ValueError(
            f"float images must lie in [0, 1], got values from {low.item():.4g} to "
            f"{high.item():.4g}; {_RANGE_REMEDY}"
        )


def check_range_flag(in_range: Tensor, images: Tensor) -> None:
    """`check_range`, given a tensor that already says whether the images pass."""
    if in_range.is_cuda:
        torch_compat.assert_async(in_range, f"float images must lie in [0, 1]; {_RANGE_REMEDY}")
    elif not in_range.item():
        check_range(images)


def per_image(values: Numbers, images: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Values as a tensor. One set of them, of this `shape`, is repeated for each image."""
    if not isinstance(values, Tensor):
        values = torch.as_tensor(values, dtype=widest_dtype(images.device), device="cpu")
    if values.shape != shape:
        return values
    return values.expand(images.shape[0] if images.ndim == 4 else 1, *shape)


def offset_and_white(density: str) -> tuple[float, float]:
    if density not in _OFFSET_AND_WHITE:
        raise ValueError(f"density must be one of {tuple(_OFFSET_AND_WHITE)}, got {density!r}")
    return _OFFSET_AND_WHITE[density]


def parse_stains(stains: Numbers | None) -> tuple[float, ...]:
    """Nine numbers, row by row."""
    if stains is None:
        return HED_STAINS
    rows = as_constant(stains)
    if not _is_triple(rows) or not all(_is_triple(row) for row in rows):
        raise ValueError(
            f"stains must be 3×3, a row of RGB densities for each stain, got {rows}; "
            "with only two stains, add their cross product"
        )
    return tuple([float(each) for row in rows for each in row])


@cached
def stain_space(stains: tuple[float, ...], offset: float, white: float) -> StainSpace:
    lengths = math.hypot(*stains[:3]) * math.hypot(*stains[3:6]) * math.hypot(*stains[6:])
    if not abs(_determinant(stains)) > _MIN_STAIN_VOLUME * lengths:
        raise ValueError(
            f"stains must have finite, clearly independent rows, got {stains}; "
            "with only two stains, add their cross product"
        )
    return StainSpace(invert(stains), stains, offset, white)


def invert(matrix: Sequence[float]) -> tuple[float, ...]:
    """Nine numbers, row by row. Plain arithmetic lets torch.compile fold them into constants."""
    a, b, c, d, e, f, g, h, i = matrix
    adjugate = (
        *(e * i - f * h, c * h - b * i, b * f - c * e),
        *(f * g - d * i, a * i - c * g, c * d - a * f),
        *(d * h - e * g, b * g - a * h, a * e - b * d),
    )
    determinant = _determinant(matrix)
    return tuple([each / determinant for each in adjugate])


def _determinant(matrix: Sequence[float]) -> float:
    a, b, c, d, e, f, g, h, i = matrix
    return a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)


def parse_output(
    source: torch.dtype, mean: Numbers | None, std: Numbers | None, dtype: torch.dtype | None
) -> tuple[tuple[float, ...], torch.dtype]:
    """The three scales and three shifts that standardise a colour, and the result's dtype."""
    if mean is None and std is None:
        return UNSCALED, dtype or source
    default = torch.float32 if source == torch.uint8 else source
    return _scaling(as_constant(mean), as_constant(std)), dtype or default


@cached
def _scaling(mean: Any, std: Any) -> tuple[float, ...]:
    means, stds = _per_channel(mean, "mean", 0.0), _per_channel(std, "std", 1.0)
    if not all(0 <= each <= 1 for each in means) or not all(0 < each <= 1 for each in stds):
        raise ValueError(
            "mean and std describe colours in [0, 1], also for uint8 images, and std must be "
            f"positive, got {means} and {stds}; divide levels of 0-255 by 255"
        )
    shifts = [-centre / spread for centre, spread in zip(means, stds, strict=True)]
    return (*[1 / spread for spread in stds], *shifts)


def _per_channel(values: Any, name: str, default: float) -> list[float]:
    numbers = default if values is None else values
    if isinstance(numbers, int | float):
        return [numbers] * 3
    if not _is_triple(numbers) or not all(hasattr(each, "__float__") for each in numbers):
        raise ValueError(f"{name} must be one number or three, got {numbers}")
    return [float(each) for each in numbers]


def as_constant(values: Any) -> Any:
    """Tensors, arrays and lists as tuples, which reach a kernel by value and not through a copy."""
    if isinstance(values, Tensor) and values.requires_grad:
        raise ValueError("stains, mean and std are constants, got a tensor that requires grad")
    values = values.tolist() if hasattr(values, "tolist") else values
    return tuple(values) if isinstance(values, list) else values


def _is_triple(values: Any) -> bool:
    return hasattr(values, "__len__") and len(values) == 3
