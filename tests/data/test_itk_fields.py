import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
import torch.nn.functional as F
from hypothesis import given

from hpkern.data.volumes import read_labels, read_volume, write_volume
from hpkern.data.volumes.itk_fields import apply_field, itk_affine, itk_field, write_field
from hpkern.functional import warp
from hpkern.registration import Image, Transform
from tests.data.volume_samples import affine, centred, grids, itk_resample, noise, save

OBLIQUE = centred((20, 24, 28), (20, -15, 35), (0.8, 1.3, 2.5))
LEFT_HANDED = centred((20, 24, 28), (20, -15, 35), (-0.8, 1.3, 2.5), (4, -7, 30))


def smooth_field(grid, reach):
    coarse = reach * (2 * torch.rand(1, 3, 4, 4, 4) - 1)
    return Image(F.interpolate(coarse, grid.shape, mode="trilinear")[0], grid.affine)


@pytest.mark.parametrize("moving_grid", [OBLIQUE, LEFT_HANDED])
@pytest.mark.parametrize("fixed_grid", [OBLIQUE, LEFT_HANDED])
def test_itk_warps_as_the_network_does(tmp_path, moving_grid, fixed_grid):
    moving, displacement = noise(moving_grid), smooth_field(fixed_grid, 3)
    write_volume(tmp_path / "moving.nii", moving)
    write_volume(tmp_path / "fixed.nii", noise(fixed_grid))
    transform = Transform(moving_grid.affine @ np.linalg.inv(fixed_grid.affine), displacement)
    write_field(tmp_path / "field.nii.gz", itk_field(transform, moving_grid, fixed_grid))
    by_itk = itk_resample(
        *(tmp_path / name for name in ("moving.nii", "fixed.nii", "field.nii.gz"))
    )
    both = torch.stack([moving.values, torch.ones_like(moving.values)])
    warped, coverage = warp(both[None], displacement.values[None], "zeros")[0]
    inside = coverage > 1 - 1e-6
    assert inside.float().mean() > 0.6
    assert (by_itk - warped)[inside].abs().max() < 1e-4
    header = nib.load(tmp_path / "field.nii.gz").header
    assert (header["intent_code"], header.get_data_shape()) == (1007, (20, 24, 28, 1, 3))


@given(moving_grid=grids(3), fixed_grid=grids(3))
def test_itk_gives_our_result_everywhere(tmp_path, monkeypatch, moving_grid, fixed_grid):
    monkeypatch.setattr("hpkern.data.volumes.itk_fields._SLAB_VOXELS", 50)
    image = noise(moving_grid).values
    paths = {
        "image": save(tmp_path / "image.nii", image, moving_grid.affine),
        "labels": save(tmp_path / "labels.nii", (9 * image).byte(), moving_grid.affine),
        "fixed": save(tmp_path / "fixed.nii", noise(fixed_grid).values, fixed_grid.affine),
    }
    moving, fixed = read_volume(paths["image"]), read_volume(paths["fixed"])
    seen = fixed.grid.canonical().with_spacing((1.5, 1.5, 1.5))
    field = itk_field(Transform(np.eye(4), smooth_field(seen, 1)), moving.grid, fixed.grid)
    write_field(tmp_path / "field.nii.gz", field)
    for name, volume in (("image", moving), ("labels", read_labels(paths["labels"]))):
        by_itk = itk_resample(
            paths[name], paths["fixed"], tmp_path / "field.nii.gz", name == "labels"
        )
        torch.testing.assert_close(apply_field(field, volume).values, by_itk, rtol=0, atol=1e-4)


@pytest.mark.parametrize("codes", [(0, 0), (1, 0), (0, 2), (1, 1), (1, 2), (2, 1), (1, 4)])
@pytest.mark.parametrize(("shear", "unit"), [(0, "mm"), (0, "micron"), (0.3, "mm")])
def test_headers_are_placed_as_itk_places_them(tmp_path, codes, shear, unit):
    image = nib.Nifti1Image(np.zeros((4, 5, 6), np.float32), None)
    sform = affine((0, 25, 5), (1.5, 2, 3), (9, 8, 7))
    sform[0, 1] += shear
    image.header.set_sform(sform, codes[1])
    image.header.set_qform(affine((10, 0, 0), (-1, 2, 3), (1, 2, 3)), codes[0])
    image.header.set_xyzt_units(unit)
    image.to_filename(tmp_path / "a.nii")
    grid = read_volume(tmp_path / "a.nii").grid
    if shear and codes == (0, 2):
        with pytest.raises(ValueError, match="not at right angles"):
            itk_affine(grid)
        return
    read = sitk.ReadImage(tmp_path / "a.nii")
    axes = np.reshape(read.GetDirection(), (3, 3)) * read.GetSpacing()
    assert np.allclose(itk_affine(grid), nib.affines.from_matvec(axes, read.GetOrigin()), atol=1e-6)
