"""The primitives of csrc/norm/kernels.h as Triton launches."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from hpkern._runtime.caching import cached
from hpkern._runtime.layouts import flat_strides
from hpkern._runtime.memory import new_empty
from hpkern._runtime.triton_launch import launch
from hpkern.ops.norm.primitives import Parameters
from hpkern.ops.norm.triton import passes

# Not tuned on a GPU. A thread holds 16 values of a tile, and adds at most 16 tiles in float32.
_TILE_SIZE, _WARPS, _MAX_TILES = 2048, 4, 16
_MIN_PROGRAMS = 1024  # a program takes several tiles only if this many programs remain


class _Tiling(NamedTuple):
    """`sizes` is (C, voxels, channels in a group); `tile` is (channels, voxels)."""

    programs: int
    chunks: int
    sizes: tuple[int, int, int]
    tiles_per_chunk: int
    tile: tuple[int, int]


@cached
def _tiling(shape: torch.Size, groups: int, channels_last: bool) -> _Tiling:
    samples, channels, voxels = shape[0], shape[1], math.prod(shape[2:])
    if channels_last:
        tile_channels = min(triton.next_power_of_2(channels), 64)
    else:
        tile_channels = max(_TILE_SIZE // max(triton.next_power_of_2(voxels), 64), 1)
    tile_voxels = _TILE_SIZE // tile_channels
    rows, tiles = samples * triton.cdiv(channels, tile_channels), triton.cdiv(voxels, tile_voxels)
    tiles_per_chunk = max(min(rows * tiles // _MIN_PROGRAMS, tiles, _MAX_TILES), 1)
    chunks, sizes = triton.cdiv(tiles, tiles_per_chunk), (channels, voxels, channels // groups)
    return _Tiling(rows * chunks, chunks, sizes, tiles_per_chunk, (tile_channels, tile_voxels))


def _launch(kernel: triton.JITFunction, tiling: _Tiling, *arguments: Any) -> None:
    launch(
        kernel, (tiling.programs,), *arguments, tiling.sizes, tiling.chunks, tiling.tiles_per_chunk,
        *tiling.tile, num_warps=_WARPS,
    )  # fmt: skip


def _formula(parameters: Parameters) -> tuple[object, ...]:
    """The kernels' `parameters`, `slope`, `slopes_stride` and `RELU`."""
    *tensors, slopes, slope = parameters
    stride = 0 if slopes is None or len(slopes) == 1 else 1
    return (*tensors, slopes), slope, stride, slopes is None and slope == 0


def forward(x: Tensor, y: Tensor, parameters: Parameters, eps: float, channels_last: bool) -> None:
    mean, rstd = parameters[:2]
    tiling, strides = _tiling(x.shape, mean.shape[1], channels_last), flat_strides(x)
    moments = new_empty(mean, *x.shape[:2], tiling.chunks, 2)
    _launch(passes.moments_kernel, tiling, x, strides, moments)
    launch(
        passes.statistics_kernel, (mean.numel(),), x, strides, moments, mean, rstd, eps,
        tiling.sizes, tiling.chunks,
    )  # fmt: skip
    apply(x, y, parameters, channels_last)


def apply(x: Tensor, y: Tensor, parameters: Parameters, channels_last: bool) -> None:
    tiling = _tiling(x.shape, parameters[0].shape[1], channels_last)
    _launch(
        passes.apply_kernel, tiling, x, flat_strides(x), y, flat_strides(y), *_formula(parameters)
    )


def backward(
    x: Tensor,
    grad: Tensor,
    parameters: Parameters,
    grad_x: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    grad_slopes: Tensor | None,
    channels_last: bool,
) -> None:
    mean = parameters[0]
    tiling = _tiling(x.shape, mean.shape[1], channels_last)
    inputs, formula = (x, flat_strides(x), grad, flat_strides(grad)), _formula(parameters)
    sums = new_empty(mean, *x.shape[:2], tiling.chunks, 5)
    _launch(passes.gradient_sums_kernel, tiling, *inputs, sums, *formula)
    if grad_x is not None:
        group_sums = sums.view(*mean.shape, -1, 5)[..., 3:].sum(2).contiguous()
        outputs = group_sums, grad_x, flat_strides(grad_x)
        _launch(passes.input_gradient_kernel, tiling, *inputs, *outputs, *formula)
    totals = sums[..., :3].sum((0, 2)).unbind(1)
    for out, total in zip((grad_weight, grad_bias, grad_slopes), totals, strict=True):
        if out is not None:
            out.copy_(total.sum_to_size(out.shape))
