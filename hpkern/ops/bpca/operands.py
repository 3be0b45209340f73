"""What the operators require of a direct call: the kernels trust every shape and type."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime import backends
from hpkern._runtime.library import require
from hpkern.ops.bpca import arguments
from hpkern.ops.bpca.algebra import real_dtype
from hpkern.ops.bpca.window import is_averaged, kernel_of, parse_window, unpack


def pool(x: Tensor, window: Sequence[int], _: bool, rank: int, __: bool, backend: str) -> None:
    _pooled_shape(x, x.shape, window, backend)
    arguments.check_options(unpack(window)[0], "sample", rank)


def pool_backward(
    grad: Tensor,
    grad_mean: Tensor | None,
    grad_components: Tensor | None,
    components: Tensor,
    x: Tensor,
    mean: Tensor,
    spectrum: Tensor,
    window: Sequence[int],
    backend: str,
) -> None:
    expand_backward(x, grad, components, window, backend)
    groups, rank, taps = components.shape
    arguments.check_options(unpack(window)[0], "sample", rank)
    require(mean, "mean", (groups, taps), components.dtype)
    require(grad_mean, "grad_mean", (groups, taps), components.dtype)
    require(grad_components, "grad_components", components.shape, components.dtype)
    require(spectrum, "spectrum", (groups, 1 + taps, taps), torch.float64)
    backends.resolve(backend, x, components, mean, spectrum, grad_mean, grad_components)


def project(
    x: Tensor, mean: Tensor | None, components: Tensor, window: Sequence[int], _: bool, backend: str
) -> None:
    _pooled_shape(x, x.shape, window, backend)
    _check_basis(x, mean, components, window)


def expand(
    y: Tensor,
    mean: Tensor | None,
    components: Tensor,
    window: Sequence[int],
    sizes: Sequence[int],
    _: bool,
    backend: str,
    *__: Any,
) -> None:
    batch, channels, *counts = _pooled_shape(y, (*y.shape[:2], *sizes), window, backend)
    rank = _check_basis(y, mean, components, window)
    require(y, "y", (batch, max(channels // rank, 1) * rank, *counts), y.dtype)


def expand_backward(
    x: Tensor, y: Tensor, components: Tensor, window: Sequence[int], backend: str
) -> None:
    batch, channels, *counts = _pooled_shape(x, x.shape, window, backend)
    rank = _check_basis(x, None, components, window)
    require(y, "the scores", (batch, channels * rank, *counts), x.dtype)


def _pooled_shape(
    like: Tensor, shape: Sequence[int], packed: Sequence[int], backend: str
) -> tuple[int, ...]:
    if like.dim() != 5 or len(shape) != 5 or min(shape) < 1:
        raise ValueError(
            f"expected a volume (N, C, D, H, W) with no empty axis, got {tuple(shape)}"
        )
    arguments.as_volumes(like, 3)
    if len(packed) != 3 and (len(packed) != 13 or backends.resolve(backend, like) != "cpu"):
        raise ValueError(f"window must be 3 integers, or on the CPU 13, got {packed}")
    axes, ceil_mode = unpack(packed)
    window = parse_window(3, *zip(*axes, strict=True))
    if is_averaged(packed) and any(axis.has_gaps for axis in window):
        raise ValueError(f"windows that are averaged must have no gaps, got {packed}")
    return *shape[:2], *arguments.plan_pooling(tuple(shape), 3, window, ceil_mode).counts


def _check_basis(x: Tensor, mean: Tensor | None, components: Tensor, window: Sequence[int]) -> int:
    """Return the number of components."""
    groups = 1 if components.shape[:1] == (1,) else x.shape[0]
    rank, taps = max(components.shape[1:2].numel(), 1), math.prod(kernel_of(unpack(window)[0]))
    require(components, "components", (groups, rank, taps), real_dtype(x.dtype))
    require(mean, "mean", (groups, taps), components.dtype)
    return rank
