"""Displacement fields as ITK and ANTs store and apply them.

Such a field lies on the fixed image's grid. Its vector at a point leads to the matching point of
the moving image, in millimetres along L, P and S.
"""

from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from nibabel import affines

from hpkern.data.volumes.files import errors_naming, read_channels
from hpkern.data.volumes.formats.nifti import millimetres_in, nifti_image, save
from hpkern.data.volumes.grid import Grid
from hpkern.data.volumes.volume import Volume
from hpkern.ops.spatial.functional import warp
from hpkern.registration import Transform, background

_SLAB_VOXELS = 2**17  # whose vectors stay in cache between their two steps
_DOUBLED = "one slice, twice"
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


def itk_transform(transform: Transform, source: Grid, target: Grid) -> Transform:
    """A map from points of `target` to points of `source`, as ITK places their files."""
    return transform.between(*map(_ras_to_itk, (target, source)))


def itk_field(transform: Transform, source: Grid, target: Grid) -> Volume:
    """The (3, D, H, W) field on `target` that brings images there from the place of `source`."""
    vectors = itk_transform(transform, source, target).displacements(
        target.shape, itk_affine(target)
    )
    return Volume(vectors.cpu(), target.affine, target.header)


def apply_field(field: Volume, image: Volume, source: Grid | None = None) -> Volume:
    """What ITK's Resample gives: linear for images, and nearest for labels.

    Outside lies an image's background, and 0 for labels. `source` is the grid that the field was
    made from, if the image has another.
    """
    places = itk_affine(image.grid) if source is None else _ras_to_itk(source) @ image.affine
    to_indices, own = np.linalg.inv(places), itk_affine(field.grid)
    is_image = image.values.is_floating_point()
    fill = background(image.values) if is_image else 0
    # For labels, positions are float64 as ITK's are, or a few voxels would round the other way.
    real = torch.float32 if is_image else torch.float64
    to_voxels = torch.tensor(np.linalg.inv(own)[:3, :3], dtype=real)
    warped = image.values.new_empty(field.grid.shape)
    planes = max(1, _SLAB_VOXELS // warped[0].numel())
    for first in range(0, len(warped), planes):
        vectors = field.values[:, first : first + planes].to(real)
        slab = own @ affines.from_matvec(np.eye(3), [first, 0, 0])
        warped[first : first + planes] = warp(
            image.values[None, None],
            (to_voxels @ vectors.flatten(1)).view(1, *vectors.shape),
            fill,
            affine=torch.from_numpy(to_indices @ slab),
            mode="linear" if is_image else "nearest",
        )[0, 0]
    return field.with_values(warped)


def write_field(path: Path, field: Volume) -> None:
    """Save as .nii.gz."""
    vectors = field.values.float().movedim(0, -1)[:, :, :, None].numpy(force=True)
    is_slice = vectors.shape[2] == 1  # ITK would read a 2D image, which cannot hold a 3D transform
    image = nifti_image(
        vectors.repeat(2, axis=2) if is_slice else vectors, field.affine, field.header
    )
    # Under the intent "displacement vector", ITK would take the components for RAS and flip them.
    image.header.set_intent("vector", name=_DOUBLED if is_slice else "")
    # Compressing smooth floats saves an eighth of the space, and takes longer than applying them.
    save(path, image, level=0)


def read_field(path: Path) -> Volume:
    """What `write_field` saved."""
    field = read_channels([path])
    if field.header is None or len(field.values) != 3 or field.header.get_intent()[0] != "vector":
        raise ValueError(f"{path} is not a displacement field")
    is_doubled = field.header.get_intent()[2] == _DOUBLED
    return field.with_values(field.values[..., :1]) if is_doubled else field


def read_field_grid(path: Path) -> Grid:
    """Only where a field lies, without reading its vectors."""
    with errors_naming(path):
        header = nib.Nifti1Image.from_filename(path).header
        scaling = np.diag([millimetres_in(header)] * 3 + [1])
        width, height, slices = header.get_data_shape()[:3]
        shape = width, height, 1 if header.get_intent()[2] == _DOUBLED else slices
        return Grid(shape, scaling @ header.get_best_affine(), header)


def write_affine(path: Path, matrix: np.ndarray) -> None:
    """Save the matrix of an `itk_transform` in ITK's text format."""
    parameters = " ".join(map(repr, [*matrix[:3, :3].ravel().tolist(), *matrix[:3, 3].tolist()]))
    path.write_text(
        "#Insight Transform File V1.0\n#Transform 0\nTransform: AffineTransform_double_3_3\n"
        f"Parameters: {parameters}\nFixedParameters: 0 0 0\n"
    )


def _ras_to_itk(grid: Grid) -> np.ndarray:
    return itk_affine(grid) @ np.linalg.inv(grid.affine)
