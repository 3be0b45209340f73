"""Validating arguments, once for each shape, for the kernels and the reference alike."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpkern._runtime.caching import cached
from hpkern._runtime.dtypes import FLOATS, real_dtype

Shape = tuple[int, ...]
Size = int | Sequence[int] | None


class Plan(NamedTuple):
    """
    Attributes:
        raw_shape: (N, K, *the features' size).
        maps_shape: (N, K, *the wanted size).
        dtype: The type of both.
    """

    raw_shape: Shape
    maps_shape: Shape
    dtype: torch.dtype


def check_are_tensors(**named: object) -> None:
    for name, value in named.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def size_per_axis(size: Any, features: Tensor) -> Shape | None:
    """One length stands for every axis. `plan_maps` checks the lengths."""
    if size is None:
        return None
    return tuple(size) if isinstance(size, (tuple, list)) else (size,) * (features.dim() - 2)


def plan_maps(features: Tensor, weights: Tensor, size: Size = None) -> Plan:
    size = size_per_axis(size, features)
    return plan_shapes(features.shape, features.dtype, weights.shape, weights.dtype, size)


def plan_overlays(images: Tensor, features: Tensor, weights: Tensor, alpha: float) -> Plan:
    if images.dtype is not torch.uint8:
        raise TypeError(f"images must be uint8, from 0 to 255, got {images.dtype}")
    shape, other = tuple(images.shape), tuple(features.shape)
    if len(shape) != len(other) or shape[:1] != other[:1] or shape[1:2] not in ((1,), (3,)):
        raise ValueError(
            f"images must be (N, 3 or 1, *size), with the N and the number of axes of "
            f"features {other}, got {shape}"
        )
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be between 0 and 1, got {alpha}")
    return plan_maps(features, weights, shape[2:])


def check_color_table(table: Tensor) -> None:
    if table.shape != (256, 3) or table.dtype is not torch.uint8:
        raise ValueError(
            f"a colour table must be (256, 3) uint8, got {tuple(table.shape)} {table.dtype}"
        )


@cached
def plan_shapes(
    features: Shape,
    dtype: torch.dtype,
    weights: Shape,
    weight_dtype: torch.dtype,
    size: Shape | None,
) -> Plan:
    features, weights = tuple(features), tuple(weights)
    if dtype not in FLOATS or weight_dtype not in FLOATS:
        raise TypeError(
            f"features and weights must be floating-point, got {dtype} and {weight_dtype}"
        )
    if len(features) not in (4, 5) or 0 in features[1:]:
        raise ValueError(
            f"features must be (N, C, H, W) or (N, C, D, H, W), with only N allowed to be 0, "
            f"got {features}"
        )
    if len(weights) not in (2, 3, len(features) + 1):
        raise ValueError(
            f"weights must be (K, C), (N, K, C) or (N, K, C, *positions) for features {features}, "
            f"got {weights}"
        )
    images, classes, channels = (features[0], *weights) if len(weights) == 2 else weights[:3]
    if channels != features[1]:
        raise ValueError(
            f"features {features} have {features[1]} channels, "
            f"but weights {weights} have {channels}"
        )
    if images != features[0]:
        raise ValueError(
            f"features {features} hold {features[0]} images, but weights {weights} are for {images}"
        )
    source = features[2:]
    if len(weights) > 3 and weights[3:] != source:
        raise ValueError(
            f"per-element weights must end in the features' size {source}, got {weights}"
        )
    target = source if size is None else _checked_size(size, features)
    return Plan((images, classes, *source), (images, classes, *target), real_dtype(dtype))


def _checked_size(size: Sequence[Any], features: Shape) -> list[Any]:
    axes = len(features) - 2
    if not all(isinstance(each, (int, torch.SymInt, numbers.Integral)) for each in size):
        raise TypeError(f"size must be an integer or a tuple of integers, got {size!r}")
    if len(size) != axes or min(size) < 1:
        raise ValueError(
            f"size must be {axes} positive integers for features {features}, got {size!r}"
        )
    return [each if isinstance(each, (int, torch.SymInt)) else int(each) for each in size]
