"""Triton launchers, with the names and arguments of csrc/cam/bindings.cpp.

The sum gives a program a tile of positions and a group of classes, and loops over channels. The
rendering follows csrc/cam/cuda_render.cu, with a tile of row runs × columns for each program; its
index arithmetic is explained in csrc/cam/math.h. Both compute in the type of the raw maps.
"""

import triton
import triton.language as tl
from torch import Tensor

from hpkern._runtime import devices, triton_launch
from hpkern.ops.cam.triton.resize import extrema_kernel, render_kernel

# The best overall of four settings on an H100, over eleven 2D and 3D jobs.
_SUM_TILE = 4096  # channels × positions, halved for several classes
_SUM_WARPS = 8
_RENDER_TILE = 512  # runs × columns
_RENDER_WARPS = 4
_RENDER_PROGRAMS_PER_MULTIPROCESSOR = 4


@triton.jit
def weighted_sum_kernel(
    features,  # (N, C, P)
    weights,  # (N, K, C, P), with stride 0 where they are shared
    raw,  # (N, K, P)
    classes,
    channels,
    positions,
    feature_strides,
    weight_strides,
    PER_ELEMENT: tl.constexpr,
    CLASSES: tl.constexpr,
    CHANNELS: tl.constexpr,
    POSITIONS: tl.constexpr,
):
    groups, tiles = tl.cdiv(classes, CLASSES), tl.cdiv(positions, POSITIONS)
    program = tl.program_id(0)
    image = (program // groups // tiles).to(tl.int64)
    first_class = (program % groups).to(tl.int64) * CLASSES
    p = (program // groups % tiles).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)[None, :]
    c = tl.arange(0, CHANNELS)[:, None]
    features += (
        image * feature_strides[0] + c.to(tl.int64) * feature_strides[1] + p * feature_strides[2]
    )
    weights += image * weight_strides[0] + c.to(tl.int64) * weight_strides[2]
    if PER_ELEMENT:
        weights += p * weight_strides[3]

    real: tl.constexpr = raw.dtype.element_ty
    totals = ()
    for _ in tl.static_range(CLASSES):
        totals = totals + (tl.zeros((CHANNELS, POSITIONS), real),)
    for first in range(0, channels, CHANNELS):
        inside = (c < channels - first) & (p < positions)
        a = tl.load(features + tl.cast(first, tl.int64) * feature_strides[1], inside, 0).to(real)
        updated = ()
        for k in tl.static_range(CLASSES):
            offset = tl.minimum(first_class + k, classes - 1) * weight_strides[1]
            offset += tl.cast(first, tl.int64) * weight_strides[2]
            w = tl.load(weights + offset, inside if PER_ELEMENT else c < channels - first, 0)
            updated = updated + (totals[k] + w.to(real) * a,)
        totals = updated
    for k in tl.static_range(CLASSES):
        target = raw + (image * classes + first_class + k) * positions + p
        total = tl.sum(totals[k], 0, keep_dims=True)
        tl.store(target, total, (first_class + k < classes) & (p < positions))


def weighted_sum(features: Tensor, weights: Tensor, raw: Tensor) -> None:
    images, channels, positions = features.shape
    classes, strides = raw.shape[1], features.stride()
    weight_strides = weights.stride()
    if len(weight_strides) == 2:
        weight_strides = (0, *weight_strides)
    group = min(_power_of_two(classes), 4)
    groups, tile = -(-classes // group), _SUM_TILE // min(group, 2)
    if strides[1] == 1 and strides[2] != 1:
        width, narrowest = tile // min(_power_of_two(channels), 128), 1
    else:
        width, narrowest = (
            min(_power_of_two(positions), max(tile // _power_of_two(channels), 64)),
            8,
        )
    enough = 3 * devices.workers(features.device) // 2
    while (
        width > narrowest
        and tile // width < channels
        and images * groups * -(-positions // width) < enough
    ):
        width //= 2
    triton_launch.launch(
        weighted_sum_kernel,
        (images * groups * -(-positions // width),),
        *(features, weights, raw, classes, channels, positions, strides, weight_strides),
        *(len(weight_strides) == 4, group, min(tile // width, _power_of_two(channels)), width),
        num_warps=_SUM_WARPS,
    )


def maps(
    features: Tensor,
    weights: Tensor,
    raw: Tensor,
    partials: Tensor | None,
    result: Tensor,
    blank: Tensor | None,
    relu: bool,
    normalize: bool,
) -> None:
    weighted_sum(features, weights, raw)
    _render(raw, partials, result, blank, (None,) * 5, relu, normalize, False)


def overlays(
    features: Tensor,
    weights: Tensor,
    raw: Tensor,
    partials: Tensor | None,
    images: Tensor,
    table: Tensor,
    result: Tensor,
    alpha: float,
) -> None:
    weighted_sum(features, weights, raw)
    interleaved = images.stride(1) == 1 and result.stride(2) == 1
    pictures = (images, images.stride(), table, raw.shape[1], alpha)
    _render(raw, partials, result, None, pictures, True, True, interleaved)


def _render(
    raw: Tensor,
    partials: Tensor | None,
    result: Tensor,
    blank: Tensor | None,
    pictures: tuple,
    relu: bool,
    normalize: bool,
    interleaved: bool,
) -> None:
    images, classes, *source = raw.shape
    target = list(result.shape[-len(source) :])
    if len(source) == 2:
        source, target = [1, *source], [1, *target]
    sizes, count = (*source, *target), images * classes
    chunks = 0 if partials is None else partials.shape[1]
    if chunks:
        triton_launch.launch(extrema_kernel, (count * chunks,), raw, partials, chunks, sizes, relu)

    row = target[2] * (3 if interleaved else 1)
    columns = min(_power_of_two(row), 256)
    bands, across = _RENDER_TILE // columns, -(-row // columns)
    cells, cell_rows = target[0] * (source[1] + 1), -(-target[1] // source[1])
    # Runs are as long as a cell, unless that would leave multiprocessors idle.
    enough = _RENDER_PROGRAMS_PER_MULTIPROCESSOR * devices.workers(raw.device)
    runs = min(-(-enough * bands // (count * cells * across)), -(-cell_rows // 4))
    programs = -(-cells * runs // bands) * across
    triton_launch.launch(
        render_kernel,
        (count * programs,),
        raw,
        *(partials, result, blank, *pictures, chunks, sizes, runs, programs),
        *(relu, normalize, interleaved, bands, columns),
        num_warps=_RENDER_WARPS,
        maxnreg=128,  # left to itself, ptxas spills a few bytes to stay under a lower count
    )


def _power_of_two(count: int) -> int:
    """triton.next_power_of_2 takes microseconds, as does triton.cdiv."""
    return 1 << (count - 1).bit_length()
