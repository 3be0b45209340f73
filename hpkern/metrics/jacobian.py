"""How regular a displacement field is, measured as Learn2Reg does."""

import math

import torch
from torch import Tensor

from hpkern.registration.fields import jacobian_determinant

_MARGIN = 2  # voxels dropped from every face


def determinant(field: Tensor) -> Tensor:
    """det(I + ∇u) of a (3, D, H, W) field in voxels, by central differences, without its margin.

    An axis too short to have an interior is kept whole, with one-sided differences on its faces.
    """
    if field.dim() != 4 or len(field) != 3:
        raise ValueError(f"expected a field of shape (3, D, H, W), got {tuple(field.shape)}")
    field = field.to(torch.promote_types(field.dtype, torch.float32))
    interior = [slice(_MARGIN, -_MARGIN) if n > 2 * _MARGIN else slice(n) for n in field.shape[1:]]
    return jacobian_determinant(field)[*interior]


def folding(determinants: Tensor) -> float:
    """The percentage of voxels where the determinant is not positive."""
    return 100 * int((~(determinants > 0)).sum()) / math.prod(determinants.shape)


def sd_log_jacobian(determinants: Tensor) -> float:
    """SDlogJ: the standard deviation of log(det + 3). The offset is part of its definition."""
    return (determinants.double() + 3).clamp(1e-9, 1e9).log().std(correction=0).item()
