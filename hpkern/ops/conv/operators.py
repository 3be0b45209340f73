"""The torch operators: allocation, the primitive's arguments, and the derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime.memory import new_empty, with_huge_pages
from hpkern._runtime.operators import operator
from hpkern._runtime.validation import check_tensor
from hpkern.ops.conv import checks, costs, reference
from hpkern.ops.conv.primitives import KERNELS
from hpkern.ops.conv.reference import Options

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]
"""Of x, the weight and the bias."""


@operator("conv_forward")
def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    backend: str,
) -> Tensor:
    """`torch.convolution`, by the kernels unless the back end is "auto" and PyTorch is faster."""
    options = _options(stride, padding, transposed, output_padding)
    shape = checks.check_output_shape(x.shape, weight.shape, x.dtype, options)
    check_tensor(weight, "weight", weight.shape, x.dtype)
    check_tensor(bias, "bias", shape[1:2], x.dtype)
    kernels, layout = (
        KERNELS.primitives(KERNELS.resolve(backend, x, weight, bias)),
        _layout(x, weight),
    )
    if backend == "auto" and not is_faster(x, weight, options, backward=False):
        return reference.convolution(x, weight, bias, options).contiguous(memory_format=layout)

    y = with_huge_pages(torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=layout))
    bias = None if bias is None else bias.float().contiguous()
    filters, geometry = _as_filters(weight.float(), transposed), _geometry(options, transposed)
    kernels.convolve(_readable(x), filters, bias, _as_3d(y), None, None, geometry)
    return y.to(x.dtype)


@forward.register_fake
def _(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    backend: str,
) -> Tensor:
    options = _options(stride, padding, transposed, output_padding)
    shape = checks.check_output_shape(x.shape, weight.shape, x.dtype, options)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_layout(x, weight))


def _save_for_forward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, stride, padding, transposed, output_padding, ctx.backend = inputs
    ctx.options = _options(stride, padding, transposed, output_padding)
    ctx.save_for_backward(x, weight)


def _differentiate_forward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    found = gradients(grad, x, weight, ctx.options, ctx.needs_input_grad[:3], ctx.backend)
    return *found, None, None, None, None, None


forward.register_autograd(_differentiate_forward, _save_for_forward)


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor, options: Options, needs: Sequence[bool], backend: str
) -> Gradients:
    """The gradients in `needs`, else None. If autograd is recording, they are differentiable."""
    grad_x = grad_weight = None
    if needs[0] or needs[1]:
        if backend == "reference" or torch.is_grad_enabled():
            grad_x, grad_weight = reference.convolution_backward(grad, x, weight, options, needs)
        else:
            stride, padding, _, transposed, output_padding, _ = options
            grad_x, grad_weight = backward(
                grad, x, weight, stride, padding, transposed, output_padding, needs[:2], backend
            )
    grad_bias = grad.sum((0, *range(2, grad.ndim))) if needs[2] else None
    return grad_x if needs[0] else None, grad_weight if needs[1] else None, grad_bias


@operator("conv_backward")
def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    needs: Sequence[bool],
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and the weight. One that is not in `needs` has no elements."""
    options = _options(stride, padding, transposed, output_padding)
    shape = checks.check_output_shape(x.shape, weight.shape, x.dtype, options)
    check_tensor(weight, "weight", weight.shape, x.dtype)
    check_tensor(grad, "grad", shape, x.dtype)
    kernels = KERNELS.primitives(KERNELS.resolve(backend, x, weight, grad))
    grad_x, grad_weight = _empty_gradients(x, weight, needs, torch.float32)
    if not any(needs):
        pass
    elif backend == "auto" and not is_faster(x, weight, options, backward=True):
        found = reference.convolution_backward(grad, x, weight, options, needs)
        grad_x, grad_weight = (
            empty if result is None else _with_strides_of(empty, result)
            for result, empty in zip(found, (grad_x, grad_weight), strict=True)
        )
    else:
        # The input's gradient is the transposed convolution of the output's.
        kernels.convolve(
            _readable(grad),
            _as_filters(weight.float(), not transposed),
            None,
            _as_3d(with_huge_pages(grad_x)) if needs[0] else None,
            _readable(x) if needs[1] else None,
            _as_filters(with_huge_pages(grad_weight), not transposed) if needs[1] else None,
            _geometry(options, not transposed),
        )
    return grad_x.to(x.dtype), grad_weight.to(x.dtype)


@backward.register_fake
def _(grad: Tensor, x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, needs, _ = others
    return _empty_gradients(x, weight, needs, x.dtype)


def _empty_gradients(
    x: Tensor, weight: Tensor, needs: Sequence[bool], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    needs_x, needs_weight = needs
    return (
        torch.empty_like(x, dtype=dtype, memory_format=_layout(x, weight))
        if needs_x
        else new_empty(x, 0, dtype=dtype),
        torch.empty_like(weight, dtype=dtype) if needs_weight else new_empty(x, 0, dtype=dtype),
    )


def _with_strides_of(empty: Tensor, values: Tensor) -> Tensor:
    """A compiled graph relies on the strides that the fake function gave."""
    return values if values.stride() == empty.stride() else empty.copy_(values)


def is_faster(x: Tensor, weight: Tensor, options: Options, backward: bool) -> bool:
    channels_last = is_channels_last(x) or is_channels_last(weight)
    return costs.kernels_are_faster(
        x.shape, weight.shape, x.dtype, channels_last, options, backward
    )


def _options(
    stride: Sequence[int], padding: Sequence[int], transposed: bool, output_padding: Sequence[int]
) -> Options:
    return Options(
        tuple(stride), tuple(padding), (1,) * len(stride), transposed, tuple(output_padding), 1
    )


def _layout(x: Tensor, weight: Tensor) -> torch.memory_format:
    """That of the results. As in PyTorch, it is channels-last if either tensor is."""
    if is_channels_last(x) or is_channels_last(weight):
        return torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return torch.contiguous_format


def is_channels_last(tensor: Tensor) -> bool:
    """By its strides, which tell even where it has one channel or a kernel of one tap."""
    strides = tensor.stride()
    return strides[1] == 1 and strides[2] > 1


def _as_3d(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(2) if tensor.ndim == 4 else tensor


def _readable(volume: Tensor) -> Tensor:
    """As the primitive takes it: float32, and dense along the width or the channels."""
    volume = volume.float()
    return _as_3d(volume if 1 in (volume.stride(-1), volume.stride(1)) else volume.contiguous())


def _as_filters(weight: Tensor, transposed: bool) -> Tensor:
    """View a weight as (target channels, source channels, kd, kh, kw)."""
    return _as_3d(weight.transpose(0, 1) if transposed else weight)


def _geometry(options: Options, transposed: bool) -> tuple[tuple[int, ...], tuple[int, ...], bool]:
    if len(options.stride) == 2:
        return (1, *options.stride), (0, *options.padding), transposed
    return options.stride, options.padding, transposed
