"""Resampling, inverting and unfolding displacement fields.

A field is an `Image` of shape (3, D, H, W), in its own voxels. Beyond its grid its border repeats.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern.ops.spatial.functional import compose_fields, gaussian_smooth, warp
from hpkern.registration.images import Image, homogeneous

_SLAB_VOXELS = 2**16  # the nine derivatives of so many stay in cache
_INVERSION = ((4, 12, 0.5), (2, 3, 0.8), (1, 2, 0.9))  # shrinking, iterations, share of the error
_BALANCE = 1.3
_FOLDING_ALLOWED = 1e-5  # of the voxels
_MAX_UNFOLDINGS = 20


def resample_field(field: Image, shape: Sequence[int], affine: np.ndarray) -> Image:
    """The same displacements on another grid, in that grid's voxels."""
    if field.shape == tuple(shape) and np.array_equal(field.affine, affine):
        return field
    return resample_vectors(field, shape, affine, np.linalg.solve(affine, field.affine))


def resample_vectors(
    field: Image, shape: Sequence[int], affine: np.ndarray, matrix: np.ndarray
) -> Image:
    """A field's vectors on another grid, under a matrix. That is applied on the smaller grid."""
    if math.prod(shape) < math.prod(field.shape):
        return with_vectors(field.resampled(shape, affine), matrix)
    return with_vectors(field, matrix).resampled(shape, affine)


def with_vectors(field: Image, matrix: np.ndarray) -> Image:
    """Each vector under the linear part of a matrix."""
    values = field.values
    rows = torch.tensor(matrix[:3, :3], dtype=values.dtype, device=values.device)
    if values.is_cpu:
        return field.with_values((rows @ values.flatten(1)).view(values.shape))
    return field.with_values((rows[..., None, None, None] * values).sum(1))  # never in TF32


def invert_field(field: Image) -> Image:
    """The field v with x + u(x) + v(x + u(x)) = x, on a grid that holds all of those places.

    From coarse to fine, v is composed with the negative of its remaining error. That is Newton's
    method, since v's own Jacobian stands in for the inverse of u's.
    """
    field = _padded_to_its_reach(field)
    inverse: Image | None = None
    for shrinking, iterations, share in _INVERSION:
        grid = field.regridded(shrinking * field.spacing.min())
        u = resample_field(field, *grid).batch
        v = torch.zeros_like(u) if inverse is None else resample_field(inverse, *grid).batch
        for _ in range(iterations):
            v = compose_fields(v, compose_fields(u, v).mul_(-share))
        inverse = Image(v[0], grid[1])
    # That is exact at v's voxels, but v is interpolated between them on the way back. For a file
    # that happens twice, so moving it by a little more than that error evens out both round trips.
    v.sub_(warp(compose_fields(v, u), v, "border"), alpha=_BALANCE)
    return field.with_values(v[0])


def _padded_to_its_reach(field: Image) -> Image:
    """Extended on each side as far as the face on that side moves outwards."""
    u = field.values
    before = [max(0, math.ceil(-u[axis].select(axis, 0).min())) for axis in range(3)]
    after = [max(0, math.ceil(u[axis].select(axis, -1).max())) for axis in range(3)]
    sides = [side for axis in (2, 1, 0) for side in (before[axis], after[axis])]
    affine = field.affine @ homogeneous(np.eye(3), np.negative(before))
    return Image(F.pad(u, sides, "replicate"), affine)


def jacobian_determinant(field: Tensor) -> Tensor:
    """det(I + ∇u) of a (3, D, H, W) tensor, by central differences, and one-sided on the faces."""
    depth, height, width = field.shape[1:]
    planes = max(1, _SLAB_VOXELS // (height * width)) if field.is_cpu else depth
    determinant = torch.empty_like(field[0])
    for first in range(0, depth, planes):
        before = min(first, 1)
        slab = field[:, first - before : first + planes + 1]
        columns = [_derivative(slab, axis)[:, before : before + planes] for axis in (1, 2, 3)]
        for axis, column in enumerate(columns):
            column[axis] += 1
        (a, b, c), (d, e, f), (g, h, i) = columns  # linalg.cross is slower along a leading axis
        determinant[first : first + planes] = (
            a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
        )
    return determinant


def _derivative(field: Tensor, axis: int) -> Tensor:
    return torch.gradient(field, dim=axis)[0] if field.shape[axis] > 1 else torch.zeros_like(field)


def folds(field: Image) -> Tensor:
    return jacobian_determinant(field.values) <= 0


def unfold(field: Image) -> tuple[Image, Tensor]:
    """Smooth a field around its folds until they are gone. Also return any that are left."""
    folded = folds(field)
    for _ in range(_MAX_UNFOLDINGS):
        if folded.count_nonzero() <= _FOLDING_ALLOWED * folded.numel():
            break
        # This is 1 within about two voxels of a fold, and fades over the next two.
        near = gaussian_smooth(folded[None, None], 1.5).mul_(150).clamp_(max=1)
        field = field.with_values(field.batch.lerp(gaussian_smooth(field.batch, 1), near)[0])
        folded = folds(field)
    return field, folded
