"""Turning a strided convolution into pooling, followed by the same convolution at stride 1."""

import functools
from typing import Any

from torch import nn
from torch.nn import functional as F

Convolution = nn.Conv2d | nn.Conv3d


def rounds_up(convolution: Convolution) -> bool:
    """Whether its output has ceil(length / stride) positions, as with a padded odd kernel."""
    return all(span == 1 for _, span in _strided_axes(convolution))


def keeps_output_size(convolution: Convolution) -> bool:
    """Whether pooling by its stride gives its output's size, for any input.

    That is also so for an even kernel that halves the input and rounds down, as in a V-Net.
    """
    halves = all(stride == span == 2 for stride, span in _strided_axes(convolution))
    return rounds_up(convolution) or halves


def pool_before(convolution: Convolution, pool: nn.Module) -> None:
    """A hook, not a wrapper: the layer keeps its class, parameters and `state_dict` keys."""
    padding: list[int] = []
    if not rounds_up(convolution):
        # At stride 1 an even kernel needs one more position than its own padding gives it.
        for stride in reversed(convolution.stride):
            padding += [0, stride - 1]
    convolution.stride = (1,) * len(convolution.stride)
    convolution.bpca_pool = pool
    hook = functools.partial(_pool_input, padding=tuple(padding))
    convolution.register_forward_pre_hook(hook, with_kwargs=True)


def _strided_axes(convolution: Convolution) -> list[tuple[int, int]]:
    """For each strided axis, the stride and the kernel's extent less its padding."""
    padding = convolution.padding
    if isinstance(padding, str):  # "valid"; PyTorch refuses "same" with a stride
        padding = (0,) * len(convolution.stride)
    axes = zip(
        convolution.kernel_size, convolution.stride, padding, convolution.dilation, strict=True
    )
    return [
        (stride, dilation * (size - 1) + 1 - 2 * pad)
        for size, stride, pad, dilation in axes
        if stride > 1
    ]


def _pool_input(
    convolution: Any, args: tuple[Any, ...], kwargs: dict[str, Any], padding: tuple[int, ...]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    pooled = convolution.bpca_pool(args[0] if args else kwargs["input"])
    if padding:
        pooled = F.pad(pooled, padding)
    return ((pooled, *args[1:]), kwargs) if args else (args, {**kwargs, "input": pooled})
