"""Max pooling that saves only its indices, where PyTorch's also saves its input."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern._runtime import torch_compat
from hpkern._runtime.memory import with_huge_pages


class Window(NamedTuple):
    """The arguments of F.max_pool2d and F.max_pool3d, with a number for each axis."""

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool


def max_pool(x: Tensor, window: Window) -> Tensor:
    if x.ndim == 5 and x.is_cpu and torch.is_autocast_enabled("cpu"):
        x = x.to(torch.promote_types(x.dtype, torch.float32))  # as autocast does
    if x.requires_grad and torch.is_grad_enabled():
        return MaxPool.apply(x, window)
    if not (x.is_cpu and x.is_contiguous() and _halves(x, window)):
        return (F.max_pool3d if x.ndim == 5 else F.max_pool2d)(x, *window)
    # PyTorch's kernel for this layout goes value by value, and takes several times as long.
    for axis in range(2, x.ndim):
        first, second = x.unflatten(axis, (-1, 2)).unbind(axis + 1)
        x = torch.maximum(first, second, out=with_huge_pages(x.new_empty(first.shape)))
    return x


def _halves(x: Tensor, window: Window) -> bool:
    dims = x.ndim - 2
    is_usual = window[:4] == ((2,) * dims, (2,) * dims, (0,) * dims, (1,) * dims)
    return is_usual and all(size % 2 == 0 for size in x.shape[2:])


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: Window) -> Tensor:
        pool = F.max_pool3d if x.ndim == 5 else F.max_pool2d
        y, indices = pool(x, *window, return_indices=True)
        ctx.save_for_backward(indices)
        ctx.window, ctx.like_x = window, torch.empty_like(x, device="meta")
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (indices,) = ctx.saved_tensors
        unpool = torch.ops.aten.max_pool2d_with_indices_backward
        if grad.ndim == 5:
            unpool = torch.ops.aten.max_pool3d_with_indices_backward
        # PyTorch asks for the input, but reads only its shape and layout.
        grad_x = with_huge_pages(torch.empty_like(ctx.like_x, device=grad.device))
        if torch.is_grad_enabled() or not torch_compat.is_plain(grad):  # `out` would be refused
            return unpool(grad, grad_x, *ctx.window, indices), None
        return unpool(grad, grad_x, *ctx.window, indices, grad_input=grad_x), None
