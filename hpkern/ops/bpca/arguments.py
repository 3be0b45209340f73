"""Checking the arguments of the public functions, for the kernels and the reference alike."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hpkern._runtime.library import remembered
from hpkern.ops.bpca.tiling import with_layout
from hpkern.ops.bpca.window import Window, count_windows, is_integer, kernel_of, pack

Scope = Literal["sample", "batch", "channel"]
SCOPES = ("batch", "sample", "channel")  # by how many of the leading axes (N, C) index a basis

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_SAMPLE_BLOCKS = 2**31 - 2**24  # the GPU kernels count a sample's blocks in 32 bits


class Pooling(NamedTuple):
    """The output's size, and the operators' window, which is `kernel` if the blocks tile."""

    counts: tuple[int, ...]
    kernel: tuple[int, int, int]
    packed: tuple[int, ...]


class Unpooling(NamedTuple):
    """`packed` is the operators' window, if one call of theirs can do it all."""

    scope: str
    rank: int
    sizes: tuple[int, ...]
    kernel: tuple[int, int, int]
    packed: tuple[int, ...] | None


def as_volumes(input: Tensor, dims: int) -> Tensor:
    """Check the input and view it as (N, C, D, H, W)."""
    if not isinstance(input, Tensor):
        raise TypeError(f"expected a tensor, got {type(input).__name__}")
    shape = input.shape
    if len(shape) - dims not in (1, 2) or 0 in shape[-dims - 1 :]:
        axes = "C, D, H, W" if dims == 3 else "C, H, W"
        raise ValueError(
            f"expected a {dims + 2}D (N, {axes}) or {dims + 1}D ({axes}) input in which only N "
            f"may be 0, got shape {tuple(shape)}"
        )
    if input.dtype not in _DTYPES:
        raise TypeError(
            f"expected a float32, float64, float16 or bfloat16 input, got {input.dtype}"
        )
    x = input.unsqueeze(0) if len(shape) == dims + 1 else input
    return x.unsqueeze(2) if dims == 2 else x


def like_input(y: Tensor, input: Tensor, dims: int, channels_last: bool) -> Tensor:
    """Undo `as_volumes`, and restore the dtype and layout."""
    y = with_layout(y if y.dtype == input.dtype else y.to(input.dtype), channels_last)
    y = y.squeeze(2) if dims == 2 else y
    return y.squeeze(0) if input.dim() == dims + 1 else y


def check_options(window: Window, scope: str, n_components: int) -> None:
    if scope not in SCOPES:
        raise ValueError(f"scope must be one of {SCOPES}, got {scope!r}")
    taps = window[0].kernel * window[1].kernel * window[2].kernel
    if not isinstance(n_components, int) or not 1 <= n_components <= taps:
        raise ValueError(
            f"n_components must be an integer from 1 to the {taps} values of a window, "
            f"got {n_components!r}"
        )


@remembered
def plan_pooling(shape: Sequence[int], dims: int, window: Window, ceil_mode: bool) -> Pooling:
    """`shape` is that of `as_volumes`."""
    counts, kernel = count_windows(shape[2:], window, ceil_mode), kernel_of(window)
    if counts[0] < 1 or counts[1] < 1 or counts[2] < 1:
        raise ValueError(
            f"the window spans {tuple(axis.span for axis in window[-dims:])} and must fit in the "
            f"padded input, got an input of size {tuple(shape[-dims:])}"
        )
    _check_block_count(shape[1], counts)
    tiles = _abut(window) and (not ceil_mode or _fit(window, counts, shape[2:]))
    return Pooling(counts, kernel, kernel if tiles else pack(window, ceil_mode))


def check_basis(basis: Sequence[Tensor]) -> None:
    if isinstance(basis, (tuple, list)) and len(basis) == 2:
        mean, components = basis
        are_tensors = isinstance(mean, Tensor) and isinstance(components, Tensor)
        if are_tensors and mean.is_floating_point() and components.is_floating_point():
            return
    raise TypeError(
        f"expected the Basis of a pooling with return_basis=True, got {type(basis).__name__}"
    )


@remembered
def plan_unpooling(
    shape: Sequence[int],
    mean: Sequence[int],
    components: Sequence[int],
    dims: int,
    window: Window,
    output_size: Sequence[int] | None,
    dtype: torch.dtype,
) -> Unpooling:
    """From the shapes of `as_volumes` and of the basis."""
    mean, components, kernel = tuple(mean), tuple(components), kernel_of(window)
    groups, block, counts = mean[:-dims], kernel[-dims:], shape[2:]
    rank = components[-dims - 1] if len(components) > dims else 0
    if not (
        rank > 0
        and len(groups) < len(SCOPES)
        and mean == (*groups, *block)
        and components == (*groups, rank, *block)
        and shape[1] % rank == 0
        and groups == (shape[0], shape[1] // rank)[: len(groups)]
    ):
        raise ValueError(
            f"a basis with mean {mean} and components {components} does "
            f"not fit kernel_size={block} and an input of {shape[0]} samples and {shape[1]} "
            f"channels; expected (*groups, *kernel_size) and (*groups, r, *kernel_size), where r "
            f"divides the channels and groups is (), (samples,) or (samples, channels / r)"
        )
    sizes = _unpooled_size(counts, dims, window, output_size)
    _check_block_count(shape[1] // rank, counts)
    tiles = _abut(window) and (output_size is None or _fit(window, counts, sizes))
    in_one_vector = kernel[2] <= (2 if dtype == torch.float64 else 4)  # of the narrowest kind
    packed = kernel if tiles else _averaged(window, counts, sizes) if in_one_vector else None
    return Unpooling(SCOPES[len(groups)], rank, tuple(sizes), kernel, packed)


def _averaged(
    window: Window, counts: Sequence[int], sizes: Sequence[int]
) -> tuple[int, ...] | None:
    """The window packed as averaged, unless it leaves some voxel uncovered."""
    for axis, count, size in zip(window, counts, sizes, strict=True):
        if axis.has_gaps or axis.reach(count) - axis.padding < size:
            return None
    for ceil_mode in (False, True):
        if count_windows(sizes, window, ceil_mode) == tuple(counts):
            return pack(window, ceil_mode, averaged=True)
    return None


def _abut(window: Window) -> bool:
    return all(axis.tiles and axis.padding == 0 for axis in window)


def _fit(window: Window, counts: Sequence[int], sizes: Sequence[int]) -> bool:
    return all(window[i].reach(counts[i]) <= sizes[i] for i in range(3))


def _check_block_count(channels: int, counts: Sequence[int]) -> None:
    # A comparison would bind dynamic shapes, which an export refuses.
    blocks = channels * counts[0] * counts[1] * counts[2]
    if not torch.compiler.is_exporting() and blocks > MAX_SAMPLE_BLOCKS:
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
                f"{tuple(counts[-dims:])} with kernel_size={kernel_of(window)[-dims:]} and "
                f"stride={tuple(each.stride for each in window[-dims:])}"
            )
    return sizes
