"""A convolution that saves its input only if that cannot be made again."""

import functools
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime import torch_compat
from hpkern.nn.acceleration import recompute
from hpkern.nn.acceleration.recompute import Recipe, Remake, Saved
from hpkern.ops.conv import functional as conv
from hpkern.ops.conv.functional import Options


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    """`torch.convolution` of plain tensors, in eager mode."""
    source = x
    x, weight, bias = conv.autocast(x, weight, bias)
    backend = conv.select_backend(x, weight, options) if x.is_cpu else "reference"
    if backend != "reference":
        x = _in_output_layout(x, weight, options)
    if not torch.is_grad_enabled():
        return conv.run(x, weight, bias, options, backend)

    recipe = recompute.recipe_for(source)
    # Such a layer only spreads each voxel over a block, which is quick enough to do again.
    can_be_repeated = options.transposed and weight.shape[2:] == options.stride
    if recipe is None and backend == "reference" and not can_be_repeated:
        return conv.run(x, weight, bias, options, backend)
    recipe = recipe or recompute.keep(x)
    y = Convolution.apply(x, weight, bias, options, backend, recipe)
    if can_be_repeated:
        remake = functools.partial(_convolve_again, recipe.remake, options, backend)
        recompute.offer(y, remake, parameters=slice(2))
    return y


def _in_output_layout(x: Tensor, weight: Tensor, options: Options) -> Tensor:
    """The kernels always keep a channels-last layout. PyTorch may not, and `.view` relies on it."""
    if conv.is_channels_last(weight) or not conv.is_channels_last(x):
        return x
    if torch_compat.convolution_is_contiguous(x, weight, *options):
        return x.clone(memory_format=torch.contiguous_format)  # `contiguous` may keep the strides
    return x


def convolve_compiled(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    """The same while torch.compile traces it."""
    return conv.convolution(x, weight, bias, options, None if x.is_cpu else "reference")


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        options: Options,
        backend: str,
        recipe: Recipe,
    ) -> Tensor:
        ctx.options, ctx.backend, ctx.remake = options, backend, recipe.remake
        ctx.x_layout = x.shape, x.stride()
        recompute.save(ctx, weight, bias, *recipe.saved)
        return conv.run(x, weight, bias, options, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, _, *saved = ctx.saved_tensors
        # `needs_input_grad` would include the weight when only a saliency map is being computed.
        needs = [torch_compat.is_wanted(node) for node, _ in ctx.next_functions] + [False]
        if needs[1] or torch.is_grad_enabled():
            x = ctx.remake(saved, None).to(weight.dtype)
        else:  # Only its shape and layout are read.
            x = weight.new_empty_strided(*ctx.x_layout)
        grads = conv.convolution_backward(grad, x, weight, ctx.options, needs[:3], ctx.backend)
        return *grads, None, None, None


def _convolve_again(
    remake_input: Remake, options: Options, backend: str, saved: Saved, out: Tensor | None
) -> Tensor:
    weight, bias, *rest = saved
    with torch.autocast(weight.device.type, enabled=False):  # The weight has been cast already.
        y = conv.run(remake_input(rest, None).to(weight.dtype), weight, bias, options, backend)
    return y if out is None else out.copy_(y)
