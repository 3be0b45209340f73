"""The primitives in Triton: choosing each kernel's tiles, and launching it.

Rendering follows csrc/cam/cuda_render.cu, with a tile of row runs × columns for each program. Both
kernels compute in the type of the raw maps.
"""

from torch import Tensor

from hpkern._runtime import devices, triton_launch
from hpkern.ops.cam.triton.reduce import weighted_sum_kernel
from hpkern.ops.cam.triton.resize import extrema_kernel, render_kernel

# The best overall of four settings on an H100, over eleven 2D and 3D jobs.
_SUM_TILE = 4096  # channels × positions, halved for several classes
_SUM_WARPS = 8
_RENDER_TILE = 512  # runs × columns
_RENDER_WARPS = 4
_RENDER_PROGRAMS_PER_MULTIPROCESSOR = 4


def weighted_sum(features: Tensor, weights: Tensor, raw: Tensor) -> None:
    images, channels, positions = features.shape
    classes, strides = raw.shape[1], features.stride()
    weight_strides = weights.stride()
    if len(weight_strides) == 2:
        weight_strides = (0, *weight_strides)
    group = min(_power_of_two(classes), 4)
    groups = _ceil_div(classes, group)
    tile = _SUM_TILE if group == 1 else _SUM_TILE // 2

    # A tile is `width` positions by some channels, and longer along the contiguous axis.
    if strides[1] == 1 and strides[2] != 1:
        width, min_width = tile // min(_power_of_two(channels), 128), 1
    else:
        width = min(_power_of_two(positions), max(tile // _power_of_two(channels), 64))
        min_width = 8
    # Narrower tiles give more programs, until every multiprocessor has work.
    wanted_programs = 3 * devices.workers(features.device) // 2
    while (
        width > min_width
        and tile // width < channels
        and images * groups * _ceil_div(positions, width) < wanted_programs
    ):
        width //= 2

    per_element, tile_channels = (
        len(weight_strides) == 4,
        min(tile // width, _power_of_two(channels)),
    )
    triton_launch.launch(
        weighted_sum_kernel,
        (images * groups * _ceil_div(positions, width),),
        *(features, weights, raw, classes, channels, positions, strides, weight_strides),
        *(per_element, group, tile_channels, width),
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
    overlay_arguments = (images, images.stride(), table, raw.shape[1], alpha)
    _render(raw, partials, result, None, overlay_arguments, True, True, interleaved)


def _render(
    raw: Tensor,
    partials: Tensor | None,
    result: Tensor,
    blank: Tensor | None,
    overlay_arguments: tuple,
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
    bands, column_tiles = _RENDER_TILE // columns, _ceil_div(row, columns)
    cells, cell_rows = target[0] * (source[1] + 1), _ceil_div(target[1], source[1])
    # A run is all rows of a cell, unless that would leave multiprocessors idle.
    wanted_programs = _RENDER_PROGRAMS_PER_MULTIPROCESSOR * devices.workers(raw.device)
    runs = _ceil_div(wanted_programs * bands, count * cells * column_tiles)
    runs = min(runs, _ceil_div(cell_rows, 4))
    programs = _ceil_div(cells * runs, bands) * column_tiles
    triton_launch.launch(
        render_kernel,
        (count * programs,),
        raw,
        *(partials, result, blank, *overlay_arguments, chunks, sizes, runs, programs),
        *(relu, normalize, interleaved, bands, columns),
        num_warps=_RENDER_WARPS,
        maxnreg=128,  # left to itself, ptxas spills a few bytes to stay under a lower count
    )


# On the host, triton.next_power_of_2 and triton.cdiv take microseconds each.


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
