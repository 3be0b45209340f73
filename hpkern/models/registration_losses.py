"""What a registration network is trained on, in plain PyTorch. Volumes are (N, C, D, H, W)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern.models.warping import cell_corners


def local_ncc(first: Tensor, second: Tensor, window: int = 9, eps: float = 1e-5) -> Tensor:
    """Minus the mean squared correlation in cubic windows, zero-padded. It lies in [-1, 0].

    A flat window scores 0. `eps` has the units of intensity⁴, and suits images from 0 to 1.
    The sums are float64: in float32 rounding swamps the variance of bright, flat regions.
    """
    if window < 3 or window % 2 == 0:
        raise ValueError(f"the window must be odd and at least 3, got {window}")
    if first.dim() != 5 or first.shape != second.shape:
        raise ValueError(
            "expected two volumes of one shape (N, C, D, H, W), "
            f"got {tuple(first.shape)} and {tuple(second.shape)}"
        )
    a, b, count = first.double(), second.double(), window**3
    sum_a, sum_b, sum_aa, sum_bb, sum_ab = (
        _WindowSum.apply(each, window) for each in (a, b, a * a, b * b, a * b)
    )
    covariance = sum_ab.addcmul(sum_a, sum_b, value=-1 / count)
    variance_a = sum_aa.addcmul(sum_a, sum_a, value=-1 / count).relu()
    variance_b = sum_bb.addcmul(sum_b, sum_b, value=-1 / count).relu()
    squared = covariance.square() / (variance_a * variance_b + eps)
    return -squared.clamp(max=1).mean().to(torch.promote_types(first.dtype, torch.float32))


def diffusion(field: Tensor) -> Tensor:
    """The mean squared forward difference, averaged over the three axes."""
    differences = (field.diff(dim=axis) for axis in (2, 3, 4))
    return torch.stack([each.square().sum() / max(each.numel(), 1) for each in differences]).mean()


def label_loss(moving: Tensor, fixed: Tensor, field: Tensor) -> Tensor:
    """One minus the soft Dice of the trilinearly warped labels, without the background (0).

    The maps are (N, 1, D, H, W) integers. The mean is over the labels that both maps of a pair
    have. No one-hot volume is made, so the cost does not depend on the number of labels.
    """
    corners, fractions = cell_corners(moving, field, "zeros")
    weights = [1 - fractions[0], fractions[0]]
    for fraction in fractions[1:]:
        weights = [weight * side for weight in weights for side in (1 - fraction, fraction)]

    def total(labels: Tensor, weight: Tensor) -> Tensor:
        return empty.scatter_add(1, labels.flatten(1).long(), weight.flatten(1).double())[:, 1:]

    count = int(torch.maximum(moving.max(), fixed.max())) + 1
    empty = field.new_zeros(len(field), count, dtype=torch.float64)
    in_moving, in_fixed = (total(labels, torch.ones_like(labels)) for labels in (moving, fixed))
    in_warped, agreeing = torch.zeros_like(in_fixed), torch.zeros_like(weights[0])
    for labels, weight in zip(corners, weights, strict=True):
        in_warped = in_warped + total(labels, weight)
        agreeing = agreeing + weight * (labels == fixed)
    shared = (in_moving > 0) & (in_fixed > 0)
    dice = 2 * total(fixed, agreeing) / (in_warped + in_fixed).clamp(min=1)
    return (((1 - dice) * shared).sum() / shared.sum().clamp(min=1)).to(agreeing.dtype)


class _WindowSum(torch.autograd.Function):
    """The sum over a centred cube. It is its own transpose, so nothing is saved."""

    @staticmethod
    def forward(ctx: Any, volume: Tensor, window: int) -> Tensor:
        ctx.window = window
        sums = F.pad(volume, [window // 2 + 1, window // 2] * 3)
        for axis in (2, 3, 4):
            sums, size = sums.cumsum_(axis), volume.shape[axis]
            sums = sums.narrow(axis, window, size) - sums.narrow(axis, 0, size)
        return sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _WindowSum.apply(grad, ctx.window), None
