"""`conv3d` and `conv2d`, and the general convolution that `hpkern.accelerate` builds on."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern._runtime import torch_compat
from hpkern._runtime.caching import cached
from hpkern.ops.conv import checks, operators, reference
from hpkern.ops.conv.operators import Gradients
from hpkern.ops.conv.operators import is_channels_last as is_channels_last
from hpkern.ops.conv.primitives import KERNELS
from hpkern.ops.conv.reference import Options

Size = int | Sequence[int]
Padding = Size | Literal["same", "valid"]


def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    backend: str | None = None,
) -> Tensor:
    """`torch.nn.functional.conv3d`, by Winograd's minimal filtering where that is faster.

    The kernels take CPU tensors with one group and no dilation, where each axis has a kernel of 1,
    3 or 5 at stride 1, of 2 at stride 2, or of 3 at stride 2 with a padding of 1, and the height
    and width are alike. PyTorch gets every other call. Arithmetic is float32. Against float64 the
    relative error is at most 1e-5, and results repeat bit for bit. A NaN or an infinity in the
    input makes its whole tile of outputs NaN, which is up to 6 voxels wide.

    Args:
        x, weight, bias, stride, padding, dilation, groups: As in PyTorch.
        backend: Overrides `hpkern.use_backend` for this call. "cpu" runs the kernels even where
            PyTorch would be faster.
    """
    options = parse_options(3, weight.shape, stride, padding, dilation, groups)
    if options is None:
        return F.conv3d(x, weight, bias, stride, padding, dilation, groups)
    return convolution(x, weight, bias, options, backend)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    backend: str | None = None,
) -> Tensor:
    """`conv3d` for images, as `torch.nn.functional.conv2d`."""
    options = parse_options(2, weight.shape, stride, padding, dilation, groups)
    if options is None:
        return F.conv2d(x, weight, bias, stride, padding, dilation, groups)
    return convolution(x, weight, bias, options, backend)


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, options: Options, backend: str | None = None
) -> Tensor:
    """`torch.convolution`, which may be transposed, of a batch or of one sample."""
    if x.ndim == weight.ndim - 1:
        return convolution(x.unsqueeze(0), weight, bias, options, backend).squeeze(0)
    x, weight, bias = autocast(x, weight, bias)
    return run(x, weight, bias, options, select_backend(x, weight, options, backend))


def run(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options, backend: str) -> Tensor:
    """`convolution` of a batch, after `autocast` and on a back end from `select_backend`."""
    if backend == "reference":
        return reference.convolution(x, weight, bias, options)
    stride, padding, _, transposed, output_padding, _ = options
    return operators.forward(x, weight, bias, stride, padding, transposed, output_padding, backend)


def convolution_backward(
    grad: Tensor, x: Tensor, weight: Tensor, options: Options, needs: Sequence[bool], backend: str
) -> Gradients:
    """The gradients in `needs` of x, the weight and the bias, on a back end from `select_backend`.

    The values of x are read only for the weight's gradient.
    """
    return operators.gradients(grad, x, weight, options, needs, backend)


def select_backend(x: Tensor, weight: Tensor, options: Options, name: str | None = None) -> str:
    """The back end to run. It is "reference" where the kernels cannot run, or would be slower."""
    name = KERNELS.select(x.device, name)
    # An exported model gets standard operators, and so do torch.func and forward-mode autograd.
    if name == "reference" or torch_compat.is_exporting() or torch_compat.in_function_transform():
        return "reference"
    if x.dtype not in checks.DTYPES or checks.output_shape(x.shape, weight.shape, options) is None:
        return "reference"
    # The operator chooses again when it runs. Choosing here too would make torch.compile guard on
    # the choice, and compile again for most new sizes.
    if name != "auto" or _has_dynamic_shape(x):
        return name
    forward = operators.is_faster(x, weight, options, backward=False)
    return (
        name if forward or operators.is_faster(x, weight, options, backward=True) else "reference"
    )


def _has_dynamic_shape(x: Tensor) -> bool:
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    return not all(has_static_value(size) for size in x.shape)


def autocast(
    x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Cast the tensors as autocast would for PyTorch's own convolution."""
    device = x.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return x, weight, bias

    def cast(tensor: Tensor) -> Tensor:
        return (
            tensor.to(torch.get_autocast_dtype(device)) if tensor.dtype in checks.DTYPES else tensor
        )

    return cast(x), cast(weight), None if bias is None else cast(bias)


@cached
def parse_options(
    dims: int,
    weight_shape: Sequence[int],
    stride: Size,
    padding: Padding | str,
    dilation: Size,
    groups: int,
) -> Options | None:
    """None for uneven "same" padding, and for arguments that PyTorch will have to complain of."""
    steps, gaps = per_axis(stride, dims), per_axis(dilation, dims)
    if len(weight_shape) != dims + 2 or len(steps) != dims or len(gaps) != dims:
        return None
    if not isinstance(padding, str):
        margins = per_axis(padding, dims)
    elif padding == "valid":
        margins = (0,) * dims
    elif padding == "same" and max(steps) == 1 and all(size % 2 for size in weight_shape[2:]):
        margins = tuple([gaps[i] * (weight_shape[2 + i] // 2) for i in range(dims)])
    else:
        return None
    return Options(steps, margins, gaps, False, (0,) * dims, groups)


def per_axis(value: Size, dims: int) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,) * dims
