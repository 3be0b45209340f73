"""Which convolutions the kernels can take. PyTorch gets the others, and reports any bad ones."""

from collections.abc import Sequence

import torch

from hpkern._runtime.caching import cached
from hpkern.ops.conv.reference import Options

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MAX_CHANNELS = 2**16  # The kernels count channels, and products of a few of them, in 32 bits.

# The paddings that the kernels have for each (kernel size, stride); see csrc/conv/filters.h.
_PADDINGS = {(1, 1): (0,), (3, 1): (0, 1, 2), (5, 1): (0, 1, 2, 3, 4), (2, 2): (0,), (3, 2): (1,)}


@cached
def output_shape(
    x_shape: Sequence[int], weight_shape: Sequence[int], options: Options
) -> tuple[int, ...] | None:
    """The output's shape, or None if this is no convolution that the kernels can take."""
    stride, padding, dilation, transposed, output_padding, groups = options
    dims = len(x_shape) - 2
    if dims not in (2, 3) or len(weight_shape) != len(x_shape) or groups != 1:
        return None
    if any(len(each) != dims for each in (stride, padding, dilation, output_padding)):
        return None
    (batch, channels, *sizes), (outputs, inputs, *kernel) = x_shape, weight_shape
    if transposed:
        inputs, outputs = outputs, inputs
    if inputs != channels or max(inputs, outputs) > _MAX_CHANNELS:
        return None
    if kernel[-1] != kernel[-2] or stride[-1] != stride[-2]:
        return None

    shape = [batch, outputs]
    for axis in range(dims):
        size, taps, step, margin = sizes[axis], int(kernel[axis]), stride[axis], padding[axis]
        if dilation[axis] != 1 or margin not in _PADDINGS.get((taps, step), ()):
            return None
        if not 0 <= output_padding[axis] < step:
            return None
        if transposed:
            shape.append((size - 1) * step - 2 * margin + taps + output_padding[axis])
        else:
            shape.append((size + 2 * margin - taps) // step + 1)
    return None if any(size < 1 for size in (*x_shape, *shape)) else tuple(shape)


def check_output_shape(
    x_shape: Sequence[int], weight_shape: Sequence[int], dtype: torch.dtype, options: Options
) -> tuple[int, ...]:
    """`output_shape` for an operator, which has nobody to pass a call on to."""
    shape = output_shape(x_shape, weight_shape, options)
    if shape is None or dtype not in DTYPES:
        raise ValueError(
            f"the kernels have no {dtype} convolution of {tuple(x_shape)} by a weight of "
            f"{tuple(weight_shape)} with {options}; call hpkern.functional.conv3d instead"
        )
    return shape
