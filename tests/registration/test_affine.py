import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from hpkern.data.volumes import resample
from hpkern.registration import RegistrationWarning, register
from tests.data.volume_samples import affine, centred, grids, head, noise
from tests.registration.pairs import error_of_matrix, moved

pytestmark = pytest.mark.filterwarnings("error::hpkern.registration.RegistrationWarning")

TILT = affine((12, -20, 9), origin=(4, -3, 2))


def matrix_of(moving, fixed, transform="affine", **options):
    return register(moving, fixed, transform, **options).transform.matrix


@pytest.mark.parametrize(
    "motion",
    [
        affine(),
        affine((12, -20, 9), (1.1, 0.95, 1), (4, -3, 2)),
        affine((5, 0, 0), origin=(300, -200, 100)),
    ],
    ids=["none", "tilted and stretched", "far away"],
)
def test_a_known_motion_is_found_on_another_grid(motion):
    fixed, _ = head()
    grid = centred((40, 34, 40), spacing=(-0.9, 1.2, 1), centre=motion[:3, 3] + 1)
    assert error_of_matrix(matrix_of(moved(fixed, motion, grid), fixed), motion) < 0.15


@pytest.mark.parametrize("scale", [0.55, 10])
def test_a_far_larger_or_smaller_head_is_found_and_named(scale):
    fixed, _ = head()
    motion = affine((5, 0, -8), (scale,) * 3, (3, 0, 1))
    with pytest.warns(RegistrationWarning, match=f"scales by {scale}"):
        result = register(moved(fixed, motion), fixed)
    assert error_of_matrix(result.transform.matrix, motion) < 0.1 * scale
    assert (result.warp() - fixed.values).abs().mean() < 0.005


def test_a_rigid_map_does_not_stretch():
    fixed, _ = head()
    assert error_of_matrix(matrix_of(moved(fixed, TILT), fixed, "rigid"), TILT) < 0.05
    linear = matrix_of(moved(fixed, affine(spacing=(1.1, 1, 1))), fixed, "rigid")[:3, :3]
    np.testing.assert_allclose(linear @ linear.T, np.eye(3), atol=1e-9)


@pytest.mark.parametrize(
    ("motion", "message"),
    [(affine((90, 0, 185)), "turns by 17"), (TILT @ affine(spacing=(-1, 1, 1)), "mirrors")],
    ids=["wrong way up", "mirrored"],
)
def test_a_wrong_header_is_overruled_and_named(motion, message):
    fixed, _ = head()
    with pytest.warns(RegistrationWarning, match=message):
        assert error_of_matrix(matrix_of(moved(fixed, motion), fixed), motion) < 0.1


def test_a_mirror_image_of_a_nearly_symmetric_head_is_named_and_can_be_asked_for():
    image, _ = head()
    fixed = image.with_values(image.values.lerp(image.values.flip(0), 0.45))
    mirror = affine(spacing=(-1, 1, 1))
    with pytest.warns(RegistrationWarning, match="left and right may be swapped"):
        assert np.linalg.det(matrix_of(moved(fixed, mirror), fixed)) > 0
    assert error_of_matrix(matrix_of(moved(fixed, mirror), fixed, mirror="always"), mirror) < 0.1
    assert np.linalg.det(matrix_of(moved(fixed, mirror), fixed, mirror="never")) > 0


@pytest.mark.parametrize(("slices", "height"), [(4, 0), (6, 5), (1, -4)])
@pytest.mark.parametrize("slab_moves", [False, True])
def test_a_slab_is_found_in_its_own_volume_wherever_it_lies(slices, height, slab_moves):
    whole, _ = head()
    slab = resample(whole, centred((32, 36, slices), centre=(0, 0, height + slices % 2 / 2)))
    motion = affine((3, -2, 4), origin=(40, -1, 25))
    if slab_moves:
        found = np.linalg.inv(matrix_of(slab, moved(whole, motion)))
    else:
        found = matrix_of(moved(whole, motion), slab)
    assert error_of_matrix(found, motion) < 0.2


def test_a_single_slice_stays_in_its_plane():
    fixed = resample(head()[0], centred((32, 36, 1)))
    motion = affine((0, 0, 15), origin=(2, -1, 0))
    assert error_of_matrix(matrix_of(moved(fixed, motion, fixed.grid), fixed), motion) < 0.2


def test_images_that_only_partly_overlap():
    whole, _ = head()
    first, second = (resample(whole, centred((32, 24, 30), centre=(0, y, 0))) for y in (-6, 6))
    motion = affine((4, 0, -3), origin=(50, 20, 0))
    assert error_of_matrix(matrix_of(moved(first, motion), second, "rigid"), motion) < 0.3


def test_unrelated_images_are_refused():
    fixed, _ = head()
    with pytest.raises(ValueError, match="not roughly aligned"):
        register(noise(fixed.grid), fixed)


@settings(max_examples=12)
@given(grids(), grids())
def test_any_grids_give_a_finite_map_or_a_reason(moving, fixed):
    warnings.simplefilter("ignore", RegistrationWarning)
    try:
        result = register(noise(moving), noise(fixed, 1))
    except ValueError as refusal:
        assert "not roughly aligned" in str(refusal) or "blank" in str(refusal)
    else:
        assert abs(np.linalg.det(result.transform.matrix)) > 1e-3
        assert torch.cat([result.warp().flatten(), result.warp_back().flatten()]).isfinite().all()
