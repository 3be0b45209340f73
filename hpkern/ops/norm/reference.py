"""Group norm and its activation in plain PyTorch. The arguments are those of operators.py."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern._runtime.dtypes import real_dtype


def forward(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    slope: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, and each group's mean and reciprocal standard deviation."""
    mean, variance = _moments(x, groups)
    rstd = (variance + eps).rsqrt()
    return apply(x, mean, rstd, weight, bias, slopes, slope), mean, rstd


def apply(
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    slope: float,
) -> Tensor:
    z = _affine(_standardize(x, mean, rstd), weight, bias)
    if slopes is not None:
        z = torch.where(z > 0, z, z * _per_channel(slopes, z))  # autocast would round F.prelu's z
    elif slope == 0:
        z = z.relu()
    elif slope != 1:
        z = F.leaky_relu(z, slope)
    return z.to(x.dtype)


def backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    slope: float,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of x, weight, bias and slopes. They can be differentiated in turn."""
    groups, all_but_channels = mean.shape[1], [0, *range(2, x.ndim)]
    # The statistics keep their given values, and get the derivatives of x's own.
    own_mean, variance = _moments(x, groups)
    mean = mean.detach() + (own_mean - own_mean.detach())
    rstd = (rstd.detach() ** -2 + (variance - variance.detach())).rsqrt()

    u = _standardize(x, mean, rstd)
    z, grad = _affine(u, weight, bias), grad.to(u.dtype)
    if slopes is None and slope == 0:
        grad_z = torch.where(z <= 0, 0, grad)
    else:
        negative_slope = slope if slopes is None else _per_channel(slopes, z)
        grad_z = torch.where(z > 0, grad, grad * negative_slope)

    def group_average(values: Tensor) -> Tensor:
        return _per_group(_grouped(values, groups).mean(2), u)

    def summed_for(parameter: Tensor, values: Tensor) -> Tensor:
        return values.sum(all_but_channels).sum_to_size(parameter.shape).to(parameter.dtype)

    grad_u = _affine(grad_z, weight, None)
    grad_x = _per_group(rstd, u) * (grad_u - group_average(grad_u) - u * group_average(grad_u * u))
    return (
        grad_x.to(x.dtype),
        None if weight is None else summed_for(weight, grad_z * u),
        None if bias is None else summed_for(bias, grad_z),
        None if slopes is None else summed_for(slopes, torch.where(z > 0, 0, grad * z)),
    )


def _moments(x: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    values = _grouped(x, groups).to(real_dtype(x.dtype))
    mean = values.mean(2)
    return mean, (values - mean.unsqueeze(2)).square().mean(2)


def _standardize(x: Tensor, mean: Tensor, rstd: Tensor) -> Tensor:
    x = x.to(real_dtype(x.dtype))
    return (x - _per_group(mean, x)) * _per_group(rstd, x)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        x = x * _per_channel(weight, x)
    return x if bias is None else x + _per_channel(bias, x)


def _grouped(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, x.shape[1] // groups)).flatten(2)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    """(C,) or (N, C) values, ready to be broadcast over x."""
    return values.to(x.dtype).reshape(*values.shape, *[1] * (x.ndim - 2))


def _per_group(values: Tensor, x: Tensor) -> Tensor:
    return _per_channel(values.repeat_interleave(x.shape[1] // values.shape[1], 1), x)
