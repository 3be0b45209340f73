"""Validating arguments, once for each shape, for the kernels and the reference alike."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hpkern._runtime import torch_compat
from hpkern._runtime.caching import cached
from hpkern.ops.bpca.window import Sampling, Size, Window, is_integer, parse_window

Scope = Literal["sample", "batch", "channel"]
SCOPES = ("batch", "sample", "channel")  # by how many of the leading axes (N, C) index a basis

MAX_SAMPLE_BLOCKS = 2**31 - 2**24  # The GPU kernels count a sample's blocks in 32 bits.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class PoolingPlan(NamedTuple):
    """
    Attributes:
        counts: The output's spatial size.
        encoded: `sampling`, as the operators take it.
    """

    batch: int
    channels: int
    counts: tuple[int, ...]
    sampling: Sampling
    encoded: tuple[int, ...]


class UnpoolingPlan(NamedTuple):
    """
    Attributes:
        sizes: The output's spatial size.
        sampling: How one call of the operator can do it all, or None if it cannot.
    """

    scope: str
    rank: int
    sizes: tuple[int, ...]
    window: Window
    sampling: Sampling | None


def check_is_tensor(input: Tensor) -> None:
    if not isinstance(input, Tensor):
        raise TypeError(f"expected a tensor, got {type(input).__name__}")


def check_is_basis(basis: Sequence[Tensor]) -> None:
    if isinstance(basis, (tuple, list)) and len(basis) == 2:
        mean, components = basis
        are_tensors = isinstance(mean, Tensor) and isinstance(components, Tensor)
        if are_tensors and mean.is_floating_point() and components.is_floating_point():
            return
    raise TypeError(
        f"expected the Basis of a pooling with return_basis=True, got {type(basis).__name__}"
    )


def check_options(window: Window, scope: str, n_components: int) -> None:
    if scope not in SCOPES:
        raise ValueError(f"scope must be one of {SCOPES}, got {scope!r}")
    if not isinstance(n_components, int) or not 1 <= n_components <= window.taps:
        raise ValueError(
            f"n_components must be an integer from 1 to the {window.taps} values of a window, "
            f"got {n_components!r}"
        )


def check_running_basis(mean: Tensor, components: Tensor, block: Sequence[int]) -> int:
    """Return the number of components."""
    taps, rank = math.prod(block), components.shape[0] if components.ndim == 2 else 0
    if rank == 0 or mean.shape != (taps,) or components.shape != (rank, taps):
        raise ValueError(
            f"running statistics with mean {tuple(mean.shape)} and components "
            f"{tuple(components.shape)} do not fit kernel_size={block}"
        )
    return rank


def volume_shape(shape: Sequence[int], dtype: torch.dtype, dims: int) -> tuple[int, ...]:
    """An input's shape as (N, C, D, H, W)."""
    if len(shape) - dims not in (1, 2) or 0 in shape[-dims - 1 :]:
        axes = "C, D, H, W" if dims == 3 else "C, H, W"
        raise ValueError(
            f"expected a {dims + 2}D (N, {axes}) or {dims + 1}D ({axes}) input in which only N "
            f"may be 0, got shape {tuple(shape)}"
        )
    if dtype not in _DTYPES:
        raise TypeError(f"expected a float32, float64, float16 or bfloat16 input, got {dtype}")
    batch = shape[0] if len(shape) == dims + 2 else 1
    depth = shape[-3] if dims == 3 else 1
    return batch, shape[-dims - 1], depth, shape[-2], shape[-1]


def count_blocks(
    shape: Sequence[int], dims: int, window: Window, ceil_mode: bool
) -> tuple[int, ...]:
    """How many windows fit along each axis of (N, C, D, H, W)."""
    counts = window.counts(shape[2:], ceil_mode)
    if counts[0] < 1 or counts[1] < 1 or counts[2] < 1:
        raise ValueError(
            f"the window spans {tuple(axis.span for axis in window[-dims:])} and must fit in the "
            f"padded input, got an input of size {tuple(shape[-dims:])}"
        )
    _check_block_count(shape[1], counts)
    return counts


@cached
def plan_pooling(
    input_shape: Sequence[int],
    dtype: torch.dtype,
    dims: int,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    dilation: Size,
    ceil_mode: bool,
    scope: Scope | None,
    n_components: int,
) -> PoolingPlan:
    """`scope` is None for running statistics, where a single block is enough."""
    window = parse_window(dims, kernel_size, stride, padding, dilation)
    check_options(window, "batch" if scope is None else scope, n_components)
    shape = volume_shape(input_shape, dtype, dims)
    counts = count_blocks(shape, dims, window, ceil_mode)
    if scope is not None:
        channels = {"channel": 1, "sample": shape[1], "batch": shape[0] * shape[1]}[scope]
        if channels * counts[0] * counts[1] * counts[2] == 1:
            raise ValueError(
                f"expected more than one block for each basis, but an input of shape "
                f"{tuple(input_shape)} has one with scope={scope!r} and "
                f"kernel_size={window.kernel[-dims:]}"
            )
    tiles = _tiles_from_corner(window) and (not ceil_mode or _fits(window, counts, shape[2:]))
    sampling = Sampling(window) if tiles else Sampling(window, True, ceil_mode)
    return PoolingPlan(shape[0], shape[1], counts, sampling, sampling.encode())


@cached
def plan_unpooling(
    input_shape: Sequence[int],
    dtype: torch.dtype,
    mean_shape: Sequence[int],
    components_shape: Sequence[int],
    dims: int,
    kernel_size: Size,
    stride: Size | None,
    padding: Size,
    dilation: Size,
    output_size: Sequence[int] | None,
) -> UnpoolingPlan:
    window = parse_window(dims, kernel_size, stride, padding, dilation)
    batch, channels, *counts = volume_shape(input_shape, dtype, dims)
    mean, components, block = tuple(mean_shape), tuple(components_shape), window.kernel[-dims:]
    groups = mean[:-dims]
    rank = components[-dims - 1] if len(components) > dims else 0
    if not (
        0 < rank <= window.taps
        and len(groups) < len(SCOPES)
        and mean == (*groups, *block)
        and components == (*groups, rank, *block)
        and channels % rank == 0
        and groups == (batch, channels // rank)[: len(groups)]
    ):
        raise ValueError(
            f"a basis with mean {mean} and components {components} does "
            f"not fit kernel_size={block} and an input of {batch} samples and {channels} "
            f"channels; expected (*groups, *kernel_size) and (*groups, r, *kernel_size), where r "
            f"divides the channels and groups is (), (samples,) or (samples, channels / r)"
        )
    sizes = _unpooled_size(counts, dims, window, output_size)
    _check_block_count(channels // rank, counts)
    sampling = None
    if _tiles_from_corner(window) and (output_size is None or _fits(window, counts, sizes)):
        sampling = Sampling(window)
    elif window.width.kernel <= (2 if dtype == torch.float64 else 4):
        # The kernels can average only windows whose rows fit in the narrowest SIMD vector.
        sampling = _averaged(window, counts, sizes)
    return UnpoolingPlan(SCOPES[len(groups)], rank, tuple(sizes), window, sampling)


def _averaged(window: Window, counts: Sequence[int], sizes: Sequence[int]) -> Sampling | None:
    """Averaged windows, unless they leave some voxel uncovered."""
    for axis, count, size in zip(window, counts, sizes, strict=True):
        if axis.has_gaps or axis.reach(count) - axis.padding < size:
            return None
    for ceil_mode in (False, True):
        if window.counts(sizes, ceil_mode) == tuple(counts):
            return Sampling(window, True, ceil_mode, averaged=True)
    return None


def _tiles_from_corner(window: Window) -> bool:
    return window.tiles and all(axis.padding == 0 for axis in window)


def _fits(window: Window, counts: Sequence[int], sizes: Sequence[int]) -> bool:
    return all(window[i].reach(counts[i]) <= sizes[i] for i in range(3))


def _check_block_count(channels: int, counts: Sequence[int]) -> None:
    # Comparing would put a bound on dynamic shapes, which torch.export refuses.
    blocks = channels * counts[0] * counts[1] * counts[2]
    if not torch_compat.is_exporting() and blocks > MAX_SAMPLE_BLOCKS:
        raise ValueError(f"a sample may have at most {MAX_SAMPLE_BLOCKS} blocks, got {blocks}")


def _unpooled_size(
    counts: Sequence[int], dims: int, window: Window, output_size: Sequence[int] | None
) -> list[int]:
    if output_size is None:
        sizes = [axis.reach(n) - 2 * axis.padding for axis, n in zip(window, counts, strict=True)]
    elif (
        isinstance(output_size, Sequence)
        and dims <= len(output_size) <= dims + 2
        and all(is_integer(size) for size in output_size)
    ):
        sizes = [1] * (3 - dims) + list(output_size[-dims:])
    else:
        raise ValueError(
            f"output_size must be a list or tuple of {dims} to {dims + 2} integers, "
            f"got {output_size!r}"
        )
    for axis, count, size in zip(window, counts, sizes, strict=True):
        if size < 1 or count not in (axis.windows(size, False), axis.windows(size, True)):
            raise ValueError(
                f"output_size {tuple(sizes[-dims:])} does not pool to the input's size "
                f"{tuple(counts[-dims:])} with kernel_size={window.kernel[-dims:]} and "
                f"stride={tuple(each.stride for each in window[-dims:])}"
            )
    return sizes
