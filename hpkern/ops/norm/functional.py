"""`group_norm_act`, and its three steps for blocks that save and recompute tensors themselves."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpkern._runtime.layouts import layout_of
from hpkern.ops.norm import checks, operators, reference
from hpkern.ops.norm.operators import Gradients
from hpkern.ops.norm.primitives import KERNELS


def group_norm_act(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    negative_slope: float | Tensor = 1.0,
    *,
    backend: str | None = None,
) -> Tensor:
    """`F.group_norm` followed by ReLU, LeakyReLU or PReLU, in one operation.

    y = act((x - mean) / sqrt(variance + eps) · weight + bias), with the mean and the biased
    variance of each sample's group of channels. The output has x's dtype and memory layout, also
    under autocast. Only x and the statistics are saved for the backward pass.

    Args:
        x: (N, C, ...) with 1 to 3 spatial axes, of any float type.
        num_groups: A divisor of C. C groups make an instance norm.
        weight, bias: (C,), of any float type.
        eps: Added to the variance.
        negative_slope: A number, of which 0 is ReLU and 1 is no activation; or PReLU's weight,
            (1,) or (C,).
        backend: Overrides `hpkern.use_backend` for this call.
    """
    return forward(x, num_groups, weight, bias, eps, negative_slope, backend=backend)[0]


def forward(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    negative_slope: float | Tensor = 1.0,
    *,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`group_norm_act`'s output, and the mean and rstd for `apply` and `backward`.

    Those are (N, num_groups) and carry no gradient. The kernels make them float64, so that a large
    mean keeps its accuracy.
    """
    backend, (slopes, slope) = KERNELS.select_for_layer(x, backend), _split(negative_slope)
    if backend != "reference":
        return operators.forward(x, num_groups, weight, bias, slopes, slope, eps, backend)
    checks.check_arguments(x, num_groups, weight, bias, slopes, eps)
    y, mean, rstd = reference.forward(x, num_groups, weight, bias, slopes, slope, eps)
    return y, mean.detach(), rstd.detach()


def group_norm_act_(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    negative_slope: float | Tensor,
    backend: str,
) -> Tensor:
    """`group_norm_act` for inference, which overwrites x where it can. Use only the result."""
    if backend == "reference" or x.stride() != layout_of(x).strides:
        return group_norm_act(x, num_groups, weight, bias, eps, negative_slope, backend=backend)
    operators.forward_in_place(x, num_groups, weight, bias, *_split(negative_slope), eps, backend)
    return x


def apply(
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    negative_slope: float | Tensor,
    out: Tensor,
    *,
    backend: str | None = None,
) -> Tensor:
    """Write `forward`'s output again, bit for bit, into `out`, and return it without a gradient.

    `out` may be x itself, or a tensor that shares no memory with x, such as a slice of channels.
    """
    backend, (slopes, slope) = KERNELS.select_for_layer(x, backend), _split(negative_slope)
    with torch.no_grad():
        if backend == "reference":
            return out.copy_(reference.apply(x, mean, rstd, weight, bias, slopes, slope))
        source, mean, rstd = None if x is out else x, mean.double(), rstd.double()
        operators.apply(source, mean, rstd, weight, bias, slopes, slope, out, backend)
    return out


def backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    negative_slope: float | Tensor,
    needs: Sequence[bool] = (True, True, True, True),
    *,
    backend: str | None = None,
) -> Gradients:
    """The gradients of x, weight, bias and negative_slope, from that of `forward`'s output.

    Each is None unless it is in `needs` and belongs to a tensor. While gradients are enabled, as in
    a backward pass with `create_graph=True`, they come from the reference and are differentiable.
    """
    backend, (slopes, slope) = KERNELS.select_for_layer(x, backend), _split(negative_slope)
    if backend != "reference":
        mean, rstd = mean.double(), rstd.double()
    return operators.gradients(grad, x, mean, rstd, weight, bias, slopes, slope, needs, backend)


def _split(negative_slope: float | Tensor) -> tuple[Tensor | None, float]:
    """The operators' `slopes` and `slope`."""
    if not isinstance(negative_slope, Tensor):
        return None, float(negative_slope)
    return negative_slope.view(1) if negative_slope.ndim == 0 else negative_slope, 1.0
