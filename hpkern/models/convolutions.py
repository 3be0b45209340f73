"""Quicker routes to the results of 3×3×3 convolutions with zero padding 1, from the same weights.

Volumes are (N, C, D, H, W), and are quickest channels-last.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_FEW_CHANNELS = 4
# Up to this N·C·D·H, PyTorch gives a single float32 volume to a CPU kernel five times slower.
_SMALL = 20480


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, then: Callable[[Tensor], Tensor] = lambda y: y
) -> Tensor:
    """`then(conv3d(x))`, where `then` works value by value, and may do so in place.

    Where conv3d is slow this convolves in 2D, with each slice's neighbours as further channels.
    """
    is_small = x.is_cpu and len(x) == 1 and math.prod(x.shape[:4]) <= _SMALL
    if x.shape[1] > _FEW_CHANNELS and not is_small:
        return then(F.conv3d(x, weight, bias, padding=1))
    padded, depth = F.pad(x.movedim(1, -1), [0] * 6 + [1, 1]), x.shape[2]
    slices = torch.cat([padded[:, tap : tap + depth] for tap in range(3)], -1).flatten(0, 1)
    y = F.conv2d(slices.movedim(-1, 1), weight.transpose(1, 2).flatten(1, 2), bias, padding=1)
    # Autograd would copy the whole tensor for an in-place change of the view.
    return then(y).movedim(1, -1).unflatten(0, (len(x), depth)).movedim(-1, 1)


def of_upsampled(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve `x` as if it had been doubled by nearest neighbour, in 8/27 of the arithmetic.

    Neighbouring taps then fall on one voxel of `x`. Adding them up gives the 4×4×4 kernel of a
    transposed convolution of stride 2.
    """
    kernel = F.pad(weight.transpose(0, 1).flip(2, 3, 4), [1] * 6)
    for axis in (2, 3, 4):
        kernel = kernel.narrow(axis, 0, 4) + kernel.narrow(axis, 1, 4)
    return F.conv_transpose3d(x, kernel, stride=2, padding=1)


def to_few_channels(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Convolve in 2D, with what each slice adds to its two neighbours as further output channels.

    Three channels would leave most of each vector empty.
    """
    slices, depth = x.movedim(1, -1).flatten(0, 1).movedim(-1, 1), x.shape[2]
    parts = F.conv2d(slices, weight.movedim(2, 0).flatten(0, 1), padding=1)
    parts = parts.unflatten(1, (3, -1)).unflatten(0, (len(x), depth)).permute(2, 0, 3, 1, 4, 5)
    ahead, here, behind = parts.contiguous()
    neighbours = F.pad(ahead, [0, 0, 0, 0, 1, -1]) + F.pad(behind, [0, 0, 0, 0, -1, 1])
    return here + bias.view(-1, 1, 1, 1) + neighbours
