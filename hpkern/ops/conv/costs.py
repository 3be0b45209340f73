"""Whether the kernels or PyTorch run a convolution, from its arguments alone.

Timing both would make a result's bits depend on how busy the machine is. Instead each is given an
estimate, counted in multiply-adds. The constants were fitted to 1,600 random convolutions on two
cores of an AMD Zen 3; `python -m benchmarks.conv_rule` tests the rule on another machine.
"""

import math
from collections.abc import Sequence

import torch

from hpkern._runtime import torch_compat
from hpkern._runtime.caching import cached
from hpkern.ops.conv import checks
from hpkern.ops.conv.reference import Options

_LANES = 8  # Channels are padded to whole vectors.
_MARGIN = 1.15  # The kernels must be expected to win by this much.
_NEVER_REUSED = 2**23  # values; glibc maps fresh pages for every allocation of 32 MiB or more

# A tile's (points, outputs) along one axis, for each (kernel size, stride, transposed).
_TILES = {
    **{(1, 1, transposed): (1, 1) for transposed in (False, True)},
    **{(3, 1, transposed): (6, 4) for transposed in (False, True)},
    **{(5, 1, transposed): (6, 2) for transposed in (False, True)},
    (2, 2, False): (2, 1),
    (2, 2, True): (2, 2),
    (3, 2, False): (5, 2),
    (3, 2, True): (5, 4),
}


@cached
def kernels_are_faster(
    x_shape: Sequence[int],
    weight_shape: Sequence[int],
    dtype: torch.dtype,
    channels_last: bool,
    options: Options,
    backward: bool,
) -> bool:
    """For the forward or the backward pass of a convolution that the kernels can take."""
    y_shape = checks.check_output_shape(x_shape, weight_shape, dtype, options)
    # One tap saves no arithmetic. It only spares PyTorch's fresh memory, or its slow half types.
    # oneDNN needs twice the memory for contiguous tensors, which it copies into its own layout.
    allocated = max(_values(x_shape), _values(y_shape)) * (1 if channels_last else 2)
    if math.prod(weight_shape[2:]) == 1 and allocated < _NEVER_REUSED:
        return _pytorch_speed(dtype) == 0
    source, target = (y_shape, x_shape) if backward else (x_shape, y_shape)
    transposed = options.transposed != backward
    ours = _kernel_cost(source, target, weight_shape, options, transposed, channels_last, backward)
    theirs = _pytorch_cost(x_shape, y_shape, weight_shape, channels_last, backward)
    return _MARGIN * ours * _pytorch_speed(dtype) < theirs


@torch_compat.constant_when_compiled
def _pytorch_speed(dtype: torch.dtype) -> float:
    """How much faster PyTorch is in this type than in float32, which the kernels always use."""
    if dtype == torch.float32:
        return 1
    has, name = torch.cpu.get_capabilities(), "bf16" if dtype == torch.bfloat16 else "fp16"
    if has["architecture"] != "x86_64" or has[f"amx_{name}"]:
        return math.inf
    if has[f"avx512_{name}"]:
        return 2
    # oneDNN converts bfloat16 with AVX-512. Otherwise PyTorch falls back on far slower loops.
    return 1 if (has["avx512_f"] and dtype == torch.bfloat16) or has["avx_ne_convert"] else 0


def _kernel_cost(
    source: Sequence[int],
    target: Sequence[int],
    weight: Sequence[int],
    options: Options,
    transposed: bool,
    channels_last: bool,
    backward: bool,
) -> float:
    tiles, points = target[0], 1
    for size, taps, stride in zip(target[2:], weight[2:], options.stride, strict=True):
        axis_points, outputs = _TILES[int(taps), stride, transposed]
        tiles, points = tiles * _round_up(size, outputs) // outputs, points * axis_points
    # Transforming the weights costs as much as ten more tiles.
    products = (tiles + 10) * points * _round_up(source[1], 4) * _round_up(target[1], _LANES)
    transforms = tiles * points * (_round_up(source[1], _LANES) + _round_up(target[1], _LANES))
    transposing = 0 if channels_last else _values(source) + _values(target)
    passes = 2 if backward else 1
    per_pass = 1.3 * products + 15 * transforms + 80 * math.prod(weight)
    return passes * per_pass + 14 * transposing + 1e7


def _pytorch_cost(
    x: Sequence[int], y: Sequence[int], weight: Sequence[int], channels_last: bool, backward: bool
) -> float:
    positions = x[0] * min(math.prod(x[2:]), math.prod(y[2:]))
    # oneDNN reorders contiguous tensors into blocks of channels, and back.
    moving = (_values(x) + _values(y)) * (9 if channels_last else 37)
    inputs = _round_up(x[1], _LANES) if backward else x[1]
    products = positions * math.prod(weight[2:]) * inputs * _round_up(y[1], _LANES)
    # PyTorch gives one small volume not to oneDNN, but to a much slower kernel of its own.
    is_slow = len(x) == 5 and x[0] == 1 and math.prod(x[:4]) <= 20480 and weight[-1] == 3
    per_pass = (3 if is_slow else 1.1) * products + moving + 60 * math.prod(weight) + 2e6
    # A large result is fresh memory, which PyTorch touches in pages of 4 KiB and we in huge ones.
    # So are the reordered copies, though the C library can more often reuse those.
    fresh = [(100, x if backward else y)]
    if not channels_last:
        fresh += [(50, x), (50, y)]
    page_faults = sum(cost * math.prod(each) for cost, each in fresh if math.prod(each) >= 2**19)
    return (2.4 * per_pass if backward else per_pass) + page_faults


def _values(shape: Sequence[int]) -> int:
    return shape[0] * _round_up(shape[1], _LANES) * math.prod(shape[2:])


def _round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple
