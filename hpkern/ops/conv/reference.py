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
    if _needs_float32(x, weight):
        bias = None if bias is None else bias.float()
        return convolution(x.float(), weight.float(), bias, options).to(x.dtype)
    return torch.convolution(x, weight, bias, *options)


def convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, options: Options, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of x and the weight that are in `needs`."""
    if _needs_float32(x, weight):
        grads = convolution_backward(grad.float(), x.float(), weight.float(), options, needs)
        grad_x, grad_weight = (None if each is None else each.to(x.dtype) for each in grads)
        return grad_x, grad_weight
    mask = needs[0], needs[1], False
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
        grad, x, weight, None, *options, mask
    )
    return grad_x, grad_weight


def _needs_float32(x: Tensor, weight: Tensor) -> bool:
    """oneDNN's bfloat16 weight gradient can be wrong for a map that is thinner than its kernel.

    hpkern/recipes/runner/precision.py guards PyTorch's own layers, but cannot see these calls.
    """
    if not (x.is_cpu and x.dtype == weight.dtype == torch.bfloat16):
        return False
    return any(size < taps for size, taps in zip(x.shape[2:], weight.shape[2:], strict=False))
