import numpy as np
import pytest
from hypothesis import given, settings
from nibabel.affines import apply_affine

from hpkern.data.volumes import Volume, resample
from hpkern.recipes.registration.alignment import find_alignment
from tests.data.volume_samples import affine, centred, grids, head, noise


def largest_error(found, true):
    """In millimetres, around the edge of the head."""
    points = 11 * np.concatenate([np.eye(3), -np.eye(3)])
    return np.abs(apply_affine(found, points) - apply_affine(true, points)).max()


@pytest.mark.parametrize(
    "motion",
    [
        affine(),
        affine((12, -20, 9), (1.1, 0.95, 1), (4, -3, 2)),
        affine((5, 0, 0), origin=(300, -200, 100)),
        affine((90, 0, 185)),
    ],
    ids=["none", "tilted and stretched", "far away", "wrong way up"],
)
def test_a_known_motion_is_found(motion):
    fixed, _ = head()
    grid = centred((40, 34, 40), spacing=(-0.9, 1.2, 1), centre=motion[:3, 3] + 1)
    moving = resample(Volume(fixed.values, motion @ fixed.affine), grid)
    alignment = find_alignment(moving, fixed, affine(origin=grid.centre))
    assert alignment.is_convincing
    assert largest_error(alignment.matrix, motion) < 0.4


@pytest.mark.parametrize("slices", [4, 6])
def test_a_slab_is_found_exactly_in_its_own_volume(slices):
    whole, _ = head()
    slab = resample(whole, whole.grid.with_shape((*whole.grid.shape[:2], slices)))
    motion = affine((3, -2, 4), origin=(1, -1, 1.5))
    found = find_alignment(Volume(whole.values, motion @ whole.affine), slab, np.eye(4))
    assert largest_error(found.matrix, motion) < 0.1


def test_a_single_slice_stays_in_its_plane():
    fixed = resample(head()[0], centred((32, 36, 1)))
    motion = affine((0, 0, 15), origin=(2, -1, 0))
    moving = resample(Volume(fixed.values, motion @ fixed.affine), fixed.grid)
    assert largest_error(find_alignment(moving, fixed, np.eye(4)).matrix, motion) < 0.4


def test_unrelated_images_and_slivers_do_not_convince():
    fixed, _ = head()
    assert not find_alignment(noise(fixed.grid), fixed, np.eye(4)).is_convincing
    assert not find_alignment(resample(fixed, centred((6, 6, 6))), fixed, np.eye(4)).is_convincing


@settings(max_examples=10)
@given(grids(), grids())
def test_any_grids_give_a_map_that_neither_flattens_nor_mirrors(moving, fixed):
    alignment = find_alignment(noise(moving), noise(fixed, 1), np.eye(4))
    assert np.linalg.det(alignment.matrix) > 0 and np.isfinite(alignment.agreement)
