"""What a registration network is trained on. Volumes are (N, C, D, H, W)."""

import torch
from torch import Tensor

from hpkern._runtime.dtypes import widest_dtype
from hpkern.ops.spatial.functional import local_ncc
from hpkern.ops.spatial.reference import cell_corners, positions

__all__ = ["diffusion", "label_loss", "local_ncc"]


def diffusion(field: Tensor) -> Tensor:
    """The mean squared forward difference, averaged over the three axes."""
    differences = (field.diff(dim=axis) for axis in (2, 3, 4))
    return torch.stack([each.square().sum() / max(each.numel(), 1) for each in differences]).mean()


def label_loss(moving: Tensor, fixed: Tensor, field: Tensor) -> Tensor:
    """One minus the soft Dice of the trilinearly warped labels, without the background (0).

    The maps are (N, 1, D, H, W) integers. The mean is over the labels that both maps of a pair
    have. No one-hot volume is made, so the cost does not depend on the number of labels.
    """
    corners, fractions = cell_corners(moving, positions(field, None, field.shape[2:]), "zeros")
    weights = [1 - fractions[0], fractions[0]]
    for fraction in fractions[1:]:
        weights = [weight * side for weight in weights for side in (1 - fraction, fraction)]

    def total(labels: Tensor, weight: Tensor) -> Tensor:
        return empty.scatter_add(1, labels.flatten(1).long(), weight.flatten(1).to(empty))[:, 1:]

    count = int(torch.maximum(moving.max(), fixed.max())) + 1
    empty = field.new_zeros(len(field), count, dtype=widest_dtype(field.device))
    in_moving, in_fixed = (total(labels, torch.ones_like(labels)) for labels in (moving, fixed))
    in_warped, agreeing = torch.zeros_like(in_fixed), torch.zeros_like(weights[0])
    for labels, weight in zip(corners, weights, strict=True):
        in_warped = in_warped + total(labels, weight)
        agreeing = agreeing + weight * (labels == fixed)
    shared = (in_moving > 0) & (in_fixed > 0)
    dice = 2 * total(fixed, agreeing) / (in_warped + in_fixed).clamp(min=1)
    return (((1 - dice) * shared).sum() / shared.sum().clamp(min=1)).to(agreeing.dtype)
