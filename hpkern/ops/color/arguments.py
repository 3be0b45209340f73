"""Checking the arguments of the colour functions, for the kernels and the reference alike."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from hpkern._runtime import torch_compat

Density = Literal["tellez", "beer-lambert"]
Numbers = Tensor | Sequence[Any] | float

# Ruifrok and Johnston's haematoxylin, eosin and DAB, row by row.
HED_STAINS = (0.65, 0.70, 0.29, 0.07, 0.99, 0.11, 0.27, 0.57, 0.78)

_OFFSET_AND_WHITE = {"tellez": (2.0, 1.0), "beer-lambert": (1 / 255, 256 / 255)}
KERNEL_DTYPES = (torch.uint8, torch.float32, torch.float16, torch.bfloat16)
_DTYPES = (*KERNEL_DTYPES, torch.float64)
UNSCALED = (1.0, 1.0, 1.0, 0.0, 0.0, 0.0)
_MOST_PIXELS = 2**34  # more than a whole slide; a GPU's grid could not count many more
_LEAST_VOLUME = 0.01  # spanned by the stains at unit length; HED's is 0.38


def check_images(images: Tensor) -> None:
    if not isinstance(images, Tensor):
        raise TypeError(
            f"images must be a tensor, got {type(images).__name__}; "
            "hpkern.HEDJitter and HSVJitter also take arrays and PIL images"
        )
    if images.ndim not in (3, 4) or images.shape[-3] != 3:
        channels_last = images.ndim in (3, 4) and images.shape[-1] == 3
        remedy = "pass images.movedim(-1, -3)" if channels_last else "convert them to RGB"
        if images.ndim > 4:
            remedy = "flatten the leading axes into one"
        raise ValueError(
            "images must have three channels and the shape (N, 3, H, W) or (3, H, W), "
            f"got {tuple(images.shape)}; {remedy}"
        )
    if images.dtype not in _DTYPES:
        raise TypeError(
            f"images must be uint8 or floating point, got {images.dtype}; "
            "convert them to floats and divide by the value of white"
        )
    # A comparison would bind dynamic shapes, which an export refuses.
    if not torch_compat.is_exporting() and images.numel() > 3 * _MOST_PIXELS:
        raise ValueError(
            f"one call takes at most {_MOST_PIXELS:,} pixels, got {tuple(images.shape)}; "
            "cut the images into tiles"
        )


def check_amounts(amounts: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """Return the dtype of their colours."""
    check_images(amounts)
    if not amounts.is_floating_point():
        raise TypeError(f"amounts must be floats, as from separate_stains, got {amounts.dtype}")
    return output_format(torch.uint8, None, None, dtype or amounts.dtype)[1]


def require_colours(images: Tensor) -> None:
    """Refuse floats that clamping to [0, 1] would ruin. On a GPU this waits for the stream."""
    if images.is_floating_point() and images.numel():
        images = images.detach()
        low, high = images.amin().item(), images.amax().item()
        if not (low >= -0.5 and high <= 1.5):
            raise ValueError(
                f"float images must lie in [0, 1], got values from {low:.4g} to {high:.4g}; "
                "divide levels of 0-255 by 255 or pass uint8, and standardise after the jitter"
            )


def per_image(values: Numbers, name: str, images: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return (N, *shape), from that or from one `shape` for all images."""
    if not isinstance(values, Tensor):
        values = torch.as_tensor(values, dtype=torch.float64, device="cpu")
    wanted = (images.shape[0] if images.ndim == 4 else 1, *shape)
    if values.shape == wanted:
        return values
    if values.shape != shape:
        raise ValueError(
            f"{name} must have the shape {wanted}, one for each image, or {shape} for all alike, "
            f"got {tuple(values.shape)}"
        )
    return values.expand(wanted)


def require_finite(values: Tensor, name: str) -> None:
    """Values on a GPU are not looked at, since that would stall the stream."""
    if values.is_cpu and not math.isfinite(values.sum().item()):
        worst = values.flatten()[values.abs().argmax()].item()
        raise ValueError(f"{name} must be finite, got {worst}; check how it is drawn or learned")


def offset_and_white(density: str) -> tuple[float, float]:
    if density not in _OFFSET_AND_WHITE:
        raise ValueError(f"density must be one of {tuple(_OFFSET_AND_WHITE)}, got {density!r}")
    return _OFFSET_AND_WHITE[density]


def stain_matrix(stains: Numbers | None) -> tuple[float, ...]:
    """Nine numbers, row by row."""
    if stains is None:
        return HED_STAINS
    rows = constant(stains)
    if not _is_triple(rows) or not all(_is_triple(row) for row in rows):
        raise ValueError(
            f"stains must be 3×3, a row of RGB densities for each stain, got {rows}; "
            "with only two stains, add their cross product"
        )
    a, b, c, d, e, f, g, h, i = numbers = tuple(float(each) for row in rows for each in row)
    volume = abs(a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g))
    lengths = math.hypot(a, b, c) * math.hypot(d, e, f) * math.hypot(g, h, i)
    if not volume > _LEAST_VOLUME * lengths:
        raise ValueError(
            f"stains must have finite, clearly independent rows, got {rows}; "
            "with only two stains, add their cross product"
        )
    return numbers


def inverse(matrix: Sequence[float]) -> tuple[float, ...]:
    """Of nine numbers, row by row. NumPy would take longer than a small image's pixels."""
    a, b, c, d, e, f, g, h, i = matrix
    adjugate = (
        *(e * i - f * h, c * h - b * i, b * f - c * e),
        *(f * g - d * i, a * i - c * g, c * d - a * f),
        *(d * h - e * g, b * g - a * h, a * e - b * d),
    )
    determinant = a * adjugate[0] + b * adjugate[3] + c * adjugate[6]
    return tuple([each / determinant for each in adjugate])


def output_format(
    source: torch.dtype, mean: Numbers | None, std: Numbers | None, dtype: torch.dtype | None
) -> tuple[tuple[float, ...], torch.dtype]:
    """The three scales and three shifts that standardise a colour, and the result's dtype."""
    standardise = mean is not None or std is not None
    if dtype is None:
        dtype = torch.float32 if standardise and source == torch.uint8 else source
    elif dtype not in _DTYPES or source not in (dtype, torch.uint8):
        raise TypeError(f"dtype converts only uint8 to floats, got {source} images and {dtype}")
    if not standardise:
        return UNSCALED, dtype
    if dtype == torch.uint8:
        raise TypeError("mean and std need a floating-point dtype, got torch.uint8")
    means, stds = _per_channel(mean, "mean", 0.0), _per_channel(std, "std", 1.0)
    if not all(0 <= each <= 1 for each in means) or not all(0 < each <= 1 for each in stds):
        raise ValueError(
            "mean and std describe colours in [0, 1], also for uint8 images, and std must be "
            f"positive, got {means} and {stds}; divide levels of 0-255 by 255"
        )
    shifts = [-centre / spread for centre, spread in zip(means, stds, strict=True)]
    return (*[1 / spread for spread in stds], *shifts), dtype


def _per_channel(values: Numbers | None, name: str, default: float) -> list[float]:
    numbers = default if values is None else constant(values)
    if isinstance(numbers, int | float):
        return [numbers] * 3
    if not _is_triple(numbers) or not all(hasattr(each, "__float__") for each in numbers):
        raise ValueError(f"{name} must be one number or three, got {numbers}")
    return [float(each) for each in numbers]


def constant(values: Any) -> Any:
    """Tensors and arrays as lists, which reach a kernel by value and are never copied to a GPU."""
    if isinstance(values, Tensor) and values.requires_grad:
        raise ValueError("stains, mean and std are constants, got a tensor that requires grad")
    return values.tolist() if hasattr(values, "tolist") else values


def _is_triple(values: Any) -> bool:
    return hasattr(values, "__len__") and len(values) == 3
