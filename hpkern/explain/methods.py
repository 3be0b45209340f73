"""Each method's weights, from features A and one score's gradient g, both (N, C, *positions).

Weights are per channel, (N, C), or per element. Arithmetic is in float32 at least.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def _spatial_sum(values: Tensor) -> Tensor:
    dtype = torch.promote_types(values.dtype, torch.float32)
    return values.sum(tuple(range(2, values.dim())), keepdim=True, dtype=dtype)


def _upcast(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _divide_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator / denominator).masked_fill(denominator == 0, 0)


def _cam(features: Tensor, gradient: Tensor) -> Tensor:
    """Under average pooling, g is the head's weight over the number of positions.

    A ReLU between the layer and the pooling, as in torchvision's DenseNet, is allowed: it makes g
    zero only where A is not positive.
    """
    values, weights = features.flatten(2), _upcast(gradient).flatten(2)
    at_peak = weights.gather(2, values.argmax(2, keepdim=True))
    uneven = (weights - at_peak).abs() > 1e-3 * at_peak.abs().amax(1, keepdim=True)
    if (uneven & ((values > 0) | (weights != 0))).any():
        raise ValueError(
            'method "cam" needs the layer to be followed by global average pooling, but its '
            'gradient differs between positions; "gradcam" works on any layer'
        )
    return _upcast(gradient) * values.shape[2]


def _grad_cam(features: Tensor, gradient: Tensor) -> Tensor:
    return _spatial_sum(gradient).flatten(1) / gradient[0, 0].numel()


def _grad_cam_plus_plus(features: Tensor, gradient: Tensor) -> Tensor:
    """Σ α · relu(g), with α = g² / (2 g² + g³ Σ A) reduced so that small g cannot underflow."""
    positive = _upcast(gradient).relu()
    return _spatial_sum(_divide_or_zero(positive, 2 + positive * _spatial_sum(features))).flatten(1)


def _x_grad_cam(features: Tensor, gradient: Tensor) -> Tensor:
    return _divide_or_zero(
        _spatial_sum(_upcast(gradient) * features), _spatial_sum(features)
    ).flatten(1)


METHODS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cam": _cam,
    "gradcam": _grad_cam,
    "gradcam++": _grad_cam_plus_plus,
    "xgradcam": _x_grad_cam,
    "hirescam": lambda _, gradient: gradient,
    "layercam": lambda _, gradient: gradient.relu(),
}
