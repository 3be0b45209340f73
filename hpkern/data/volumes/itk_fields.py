"""Displacement fields as ITK and ANTs store and apply them.

Such a field lies on the fixed image's grid. Its vector at a point leads to the matching point of
the moving image, in millimetres along L, P and S.
"""

from pathlib import Path

import numpy as np
from nibabel import affines
from torch import Tensor

from hpkern.data.volumes.formats.nifti import millimetres_in, nifti_image, save
from hpkern.data.volumes.grid import Grid
from hpkern.data.volumes.resampling import resample, sample, slabs
from hpkern.data.volumes.volume import Volume

_RAS_TO_LPS = np.diag([-1.0, -1, 1, 1])
_SHEAR_ALLOWED = 1e-4  # ITK's own bound
_SCANNER = 1  # NIfTI's code


def itk_affine(grid: Grid) -> np.ndarray:
    """From indices to LPS millimetres, as ITK 5.4 reads the grid's file.

    nibabel always prefers the sform. ITK does so only if it is in scanner space or stands alone,
    and takes the voxel size from the pixdim field in any case.
    """
    header, affine = grid.header, grid.affine
    axes = affine[:3, :3] / grid.spacing
    is_sheared = np.abs(axes @ axes.T - np.eye(3)).max() > _SHEAR_ALLOWED
    has_qform = header is not None and header["qform_code"] > 0
    if is_sheared and not has_qform:
        raise ValueError(
            "its axes are not at right angles, which ITK cannot represent; resample it first. "
            f"Its affine is {affine.round(4).tolist()}"
        )
    if header is None:
        return _RAS_TO_LPS @ affine
    scaling = np.diag([millimetres_in(header)] * 3 + [1])
    spacing = np.abs(header["pixdim"][1:4]) * millimetres_in(header)
    if has_qform and (is_sheared or header["sform_code"] != _SCANNER):
        return _RAS_TO_LPS @ scaling @ header.get_qform()
    if header["sform_code"] > 0:
        return _RAS_TO_LPS @ affines.from_matvec(axes * spacing, affine[:3, 3])
    return np.diag([*spacing, 1])


def itk_field(displacement: Volume, moving_seen: Grid, moving: Grid, fixed: Grid) -> Volume:
    """Turn a network's displacement into a (3, D, H, W) field between the two original grids.

    `displacement` is in voxels, on the grid where the network saw the fixed image, which must
    cover `fixed`. `moving_seen` is the grid where it saw the moving image.
    """
    moving_places = itk_affine(moving) @ np.linalg.solve(moving.affine, moving_seen.affine)
    at_rest = moving_places @ np.linalg.solve(displacement.affine, fixed.affine)
    field = resample(displacement, fixed)
    for rows, offsets in slabs(fixed.shape, at_rest - itk_affine(fixed), field.values.device):
        field.values[:, rows] = _move(offsets, field.values[:, rows], moving_places)
    return field


def apply_field(field: Volume, moving: Volume) -> Volume:
    """What ITK's Resample gives: linear for images, nearest for labels, and 0 outside."""
    to_indices = np.linalg.inv(itk_affine(moving.grid))
    shape = field.grid.shape
    warped = moving.values.new_empty(shape)
    for rows, positions in slabs(shape, to_indices @ itk_affine(field.grid), warped.device):
        warped[rows] = sample(moving.values, _move(positions, field.values[:, rows], to_indices))
    return field.with_values(warped)


def write_field(path: Path, field: Volume) -> None:
    """Save as .nii.gz."""
    vectors = field.values.float().movedim(0, -1)[:, :, :, None].numpy(force=True)
    if vectors.shape[2] == 1:  # ITK would read a 2D image, which cannot hold a 3D transform
        vectors = vectors.repeat(2, axis=2)
    image = nifti_image(vectors, field.affine, field.header)
    # Under the intent "displacement vector", ITK would take the components for RAS and flip them.
    image.header.set_intent("vector")
    # Compressing smooth floats saves an eighth of the space, and takes longer than applying them.
    save(path, image, level=0)


def _move(points: Tensor, vectors: Tensor, affine: np.ndarray) -> Tensor:
    """Add to (3, ...) points, in place, vectors under the linear part of an affine."""
    points.view(3, -1).addmm_(points.new_tensor(affine[:3, :3]), vectors.flatten(1).double())
    return points
