import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpkern._hounsfield import is_hounsfield, sample_of
from hpkern.data.volumes import Grid, Volume, normalize, resample, write_volume
from hpkern.data.volumes.intensities import smooth_for
from tests.data.volume_samples import (
    affine,
    centred,
    ct_phantom,
    grids,
    itk_resample,
    noise,
    triples,
)


@given(grids())
def test_canonical_axes_are_nibabels_and_can_be_undone(grid):
    volume = noise(grid)
    turned = resample(volume, grid.canonical())
    expected = nib.as_closest_canonical(nib.Nifti1Image(volume.values.numpy(), grid.affine))
    assert np.array_equal(turned.values, expected.dataobj)
    assert np.allclose(turned.affine, expected.affine)
    assert torch.equal(resample(turned, grid).values, volume.values)


@given(grids(), triples(st.integers(0, 5)))
def test_padding_is_even_and_can_be_undone(grid, extra):
    volume = noise(grid)
    padded = resample(volume, grid.with_shape(np.add(grid.shape, extra)), fill=-1)
    box = tuple(slice(e // 2, e // 2 + n) for e, n in zip(extra, grid.shape, strict=True))
    assert torch.equal(padded.values[box], volume.values)
    assert (padded.values >= 0).sum() == volume.values.numel()
    assert torch.equal(resample(padded, grid).values, volume.values)


@given(grids(), triples(st.floats(0.4, 6)))
def test_another_spacing_keeps_the_centre_and_loses_no_edge(grid, spacing):
    other = grid.with_spacing(spacing)
    assert np.allclose(other.spacing, spacing, rtol=1e-3)
    assert np.allclose(other.centre, grid.centre)
    ones = Volume(torch.ones(other.shape), other.affine)
    assert resample(ones, grid).values.min() == 1


@given(source=grids(), target=grids())
def test_resampling_is_itks(tmp_path, source, target):
    target = Grid(target.shape, affine(origin=(0.0137, 0.0211, 0.0313)) @ target.affine)  # no ties
    image = noise(source)
    labels = image.with_values((image.values * 9).byte())
    write_volume(tmp_path / "target.nii", noise(target))
    for volume in (image, labels):
        write_volume(tmp_path / "source.nii", volume)
        expected = itk_resample(
            tmp_path / "source.nii", tmp_path / "target.nii", None, volume is labels
        )
        torch.testing.assert_close(resample(volume, target).values, expected, rtol=0, atol=1e-5)


@given(grids(), grids())
def test_channels_are_resampled_alike(source, target):
    channels = [noise(source, seed) for seed in range(2)]
    stacked = Volume(torch.stack([each.values for each in channels]), source.affine)
    expected = torch.stack([resample(each, target).values for each in channels])
    torch.testing.assert_close(resample(stacked, target).values, expected)


@given(grids(), grids())
def test_without_a_fill_the_border_is_repeated(source, target):
    volume = noise(source)
    wide = source.with_shape(np.add(source.shape, 60))
    padded = Volume(torch.from_numpy(np.pad(volume.values, 30, "edge")), wide.affine)
    expected = resample(padded, target).values
    torch.testing.assert_close(resample(volume, target, None).values, expected, rtol=0, atol=1e-4)


def test_resampling_never_shares_memory_and_has_a_limit():
    volume = noise(centred((4, 4, 4)))
    assert resample(volume, volume.grid).values.data_ptr() != volume.values.data_ptr()
    with pytest.raises(ValueError, match=r"4000×4000×4000 .* limit"):
        resample(volume, volume.grid.with_spacing([0.001] * 3))
    with pytest.raises(ValueError, match="positive"):
        volume.grid.with_spacing([1, 0, 1])


def test_grids_match_up_to_rounding():
    grid = centred((200, 200, 200), (10, 20, 30))
    assert grid.matches(Grid(grid.shape, grid.affine.round(5)))
    assert not grid.matches(centred(grid.shape, (10, 20, 30), centre=(0.5, 0, 0)))
    assert not grid.matches(centred(grid.shape, (10, 20, 30.1)))
    assert not grid.matches(Grid((200, 200, 201), grid.affine))


@given(st.floats(1e-3, 1e6), st.floats(-3, 3))
def test_normalising_ignores_units(scale, offset):
    image = noise(centred((9, 9, 9)))
    result = normalize(image.with_values((image.values + offset) * scale)).values
    assert (result.min(), result.max()) == (0, 1)
    torch.testing.assert_close(result, normalize(image).values, rtol=0, atol=1e-5)


def test_normalising_ignores_hot_voxels_and_empty_margins():
    image = noise(centred((12, 12, 12)))
    image.values[0, 0, 0] = 1e6
    assert normalize(image).values.mean() == pytest.approx(0.5, abs=0.03)
    wide = normalize(resample(image, image.grid.with_shape((80, 80, 80))))
    assert resample(wide, image.grid).values.mean() == pytest.approx(0.5, abs=0.03)


def test_normalising_nearly_constant_images():
    image = Volume(torch.full((9, 9, 9), 7.0), np.eye(4))
    assert not normalize(image).values.any()
    image.values[0, 0, 0] = 3
    assert torch.equal(normalize(image).values, (image.values - 3) / 4)


def test_a_cts_padding_changes_nothing():
    scan = ct_phantom()[0]
    padded = scan.with_values(scan.values.where(scan.values > -1024, -3024))
    assert torch.equal(normalize(padded).values, normalize(scan).values)
    assert not torch.equal(normalize(padded, keep_padding=True).values, normalize(scan).values)


def test_only_ct_is_taken_for_hounsfield_units():
    values, gauss = ct_phantom()[0].values, torch.randn(20, 20, 20)
    assert is_hounsfield(sample_of(values))
    others = [values + 1024, values / 1000, 500 * gauss, 4096 * gauss.erf(), 100 * gauss.abs()]
    others.append(-1e5 * gauss.abs() * (gauss > -2))
    assert not any(is_hounsfield(sample_of(each)) for each in others)


def test_detail_too_fine_for_a_grid_is_smoothed_away():
    stripes = (torch.arange(60) % 2.0).expand(4, 4, 60)
    image = Volume(stripes, affine((0, 90, 0)))
    coarse = image.grid.with_spacing((1, 1, 3)).canonical()
    assert resample(image, coarse).values.std() > 0.4
    assert resample(smooth_for(image, coarse), coarse).values.std() < 0.05
    assert smooth_for(image, image.grid.with_spacing((0.5, 1, 1.2))) is image
