"""PyTorch's own convolution, which also runs wherever the kernels would not be faster."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Options(NamedTuple):
    """The arguments of `torch.convolution` that follow its tensors, with a number for each axis."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    return torch.convolution(x, weight, bias, *options)


def convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, options: Options, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of x and the weight that are in `needs`."""
    mask = needs[0], needs[1], False
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
        grad, x, weight, None, *options, mask
    )
    return grad_x, grad_weight
