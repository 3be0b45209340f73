"""Whether an accelerated layer can help with an input. If not, PyTorch's own method gets it.

Each function rules out small inputs first, since for them even asking is a noticeable cost.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from hpkern._runtime import backends, torch_compat
from hpkern.ops.norm.primitives import KERNELS as NORM_KERNELS

# Our layers spend 50 to 100 µs more in Python than PyTorch's. On two cores of an AMD Zen 3 they win
# that back from this many values: later where PyTorch has a fast kernel, and sooner where not.
_LARGE, _MEDIUM = 2**19, 2**16
# In training they also spare memory, for which the convolutions around them win back the time.
_WORTH_RECOMPUTING = 2**14
# In float32, the convolution's kernels take about as long to start as PyTorch takes for this.
_MIN_MULTIPLY_ADDS = 2**22


def convolution(layer: Any, x: Any) -> bool:
    if torch.compiler.is_compiling():
        can_run = isinstance(x, Tensor) and not torch_compat.is_exporting()
    else:
        can_run = _is_large(x, _min_convolution_size(layer)) and _is_eager_layer(layer, x)
    return can_run and _is_batch(x, len(layer.kernel_size)) and layer.padding_mode == "zeros"


def _min_convolution_size(layer: Any) -> int:
    """A large input may spare memory. A small one must have enough arithmetic to spare time."""
    taps = math.prod(layer.kernel_size)
    if layer.groups > 1 or taps == 1:
        return _LARGE
    return min(_MEDIUM, _MIN_MULTIPLY_ADDS // (layer.out_channels * taps) + 1)


def norm(layer: Any, x: Any) -> bool:
    is_group_norm = isinstance(layer, nn.GroupNorm)
    if not (_is_large(x, _LARGE if is_group_norm else _MEDIUM) and _is_eager_layer(layer, x)):
        return False
    if is_group_norm:
        dims, channels = x.ndim - 2, layer.num_channels
    elif layer.track_running_stats or layer.running_mean is not None:
        return False
    else:
        dims, channels = layer._get_no_batch_dim() - 1, layer.num_features
    return (
        _is_batch(x, dims)
        and x.shape[1] == channels
        and x.shape[2:].numel() > 1
        and NORM_KERNELS.select_for_layer(x) != "reference"
    )


def activation(layer: Any, x: Any) -> bool:
    if not (_is_large(x, _MEDIUM) and _is_eager_layer(layer, x) and _is_batch(x, x.ndim - 2)):
        return False
    if not isinstance(layer, nn.PReLU):
        return True
    device, slopes = x.device.type, layer.weight
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else slopes.dtype
    return x.dtype == dtype and slopes.numel() in (1, x.shape[1])


def max_pool(layer: Any, x: Any) -> bool:
    dims = 3 if isinstance(layer, nn.MaxPool3d) else 2
    return _is_large(x, _MEDIUM) and is_eager(x) and _is_batch(x, dims) and not layer.return_indices


def is_eager(x: Any) -> bool:
    """Whether x has values of its own, and no tracer, transform or dispatch mode is watching.

    All of those know PyTorch's operators and not ours. FlopCounterMode would count nothing.
    """
    return not (
        torch_compat.is_tracing()
        or torch_compat.in_function_transform()
        or torch_compat.in_dispatch_mode()
    ) and _has_values(x)


def _is_eager_layer(layer: nn.Module, x: Tensor) -> bool:
    """It does not read `layer.weight`, which may run a parametrisation that has state."""
    parameters = (each for each in layer._parameters.values() if each is not None)
    return is_eager(x) and all(_has_values(each) and each.device == x.device for each in parameters)


def _is_large(x: Any, size: int) -> bool:
    """A back end that was asked for by name runs at any size."""
    if torch_compat.is_tracing() or not isinstance(x, Tensor):
        return False
    if backends.requested() != "auto":
        return x.numel() > 0
    return x.numel() >= (min(size, _WORTH_RECOMPUTING) if x.requires_grad else size)


def _has_values(x: Any) -> bool:
    """Not so for a fake, sparse, nested or distributed tensor."""
    is_usual = isinstance(x, Tensor) and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_usual and x.layout == torch.strided and not x.is_nested


def _is_batch(x: Tensor, dims: int) -> bool:
    is_supported = x.is_floating_point() and (x.is_cpu or x.is_cuda)
    return is_supported and 1 <= dims <= 3 and x.ndim == dims + 2
