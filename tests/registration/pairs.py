"""Pairs of small images whose true map is known."""

import numpy as np
import torch
import torch.nn.functional as F
from nibabel.affines import apply_affine

from hpkern.data.volumes import Volume, resample
from hpkern.functional import integrate_velocity, warp
from tests.data.volume_samples import head


def moved(volume, motion, grid=None):
    """The volume after a motion in millimetres: only in its header, or resampled on a grid."""
    volume = Volume(volume.values, motion @ volume.affine)
    return volume if grid is None else resample(volume, grid)


def bent(reach=2.5):
    """The head as the moving image, a smooth deformation of it as the fixed one, and the field."""
    image, _ = head()
    knots = reach * torch.randn(1, 3, 4, 4, 4, generator=torch.Generator().manual_seed(2))
    field = integrate_velocity(F.interpolate(knots, image.grid.shape, mode="trilinear"), 4)
    return image, image.with_values(warp(image.values[None, None], field)[0, 0]), field[0]


def error_of_matrix(found, true):
    """The largest, in millimetres, around the edge of the head."""
    points = 11 * np.concatenate([np.eye(3), -np.eye(3)])
    return np.abs(apply_affine(found, points) - apply_affine(true, points)).max()


def error_of_field(result, field, where):
    """The mean, in millimetres. The head's voxels are 1 mm."""
    found = result.transform.displacements(result.fixed.shape, result.fixed.affine)
    return (found - field).norm(dim=0)[where].mean()
