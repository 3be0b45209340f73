import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from hpkern.data.volumes import label_ids_in, read_labels, read_volume
from hpkern.functional import compose_fields, gaussian_smooth, integrate_velocity
from hpkern.metrics.overlap import dice
from hpkern.registration import Image, background, fields, register
from hpkern.registration.intensities import prepare
from hpkern.registration.stripping import mask_if_stripped
from tests.data.volume_samples import affine, centred, ct_phantom, head
from tests.registration.pairs import bent, error_of_field, moved

pytestmark = pytest.mark.filterwarnings("error::hpkern.registration.RegistrationWarning")

MOVING, FIXED, FIELD = bent()
INSIDE = FIXED.values > 0.1
BENDING = FIELD.norm(dim=0)[INSIDE].mean()  # of which no affine map takes more than an eighth


@pytest.fixture(scope="module")
def result():
    return register(MOVING, FIXED)


def test_a_known_deformation_is_found(result):
    assert [stage.name for stage in result.stages] == ["headers", "affine", "deformable"]
    assert np.all(np.diff([stage.similarity for stage in result.stages]) > 0)
    assert error_of_field(result, FIELD, INSIDE) < 0.4 * BENDING
    assert result.folding == 0
    assert (result.warp() - FIXED.values).abs().mean() < 0.01
    assert (result.warp_back() - MOVING.values).abs().mean() < 0.01


def test_labels_keep_their_type_and_come_back(result):
    labels = head()[1].values
    back = result.warp_back(result.warp(labels, labels=True), labels=True)
    assert back.dtype == labels.dtype and min(dice(back, labels, [1, 2, 3])) > 0.95


def test_it_repeats_its_bits_in_any_mode_of_autograd(result):
    with torch.inference_mode(), torch.autocast("cpu"):
        again = register(MOVING.with_values(MOVING.values.clone()), FIXED)
    assert again.transform.field.values.equal(result.transform.field.values)


def test_an_image_stays_on_itself():
    same = register(MOVING.values, MOVING.values)
    assert error_of_field(same, 0 * FIELD, INSIDE) < 0.1


@pytest.mark.parametrize(
    "remap",
    [lambda v: 500 - 900 * v, lambda v: (v - 0.45).abs(), lambda v: (7 * v).sin()],
    ids=["inverted", "folded", "waved"],
)
def test_differing_contrasts(remap):
    found = register(MOVING.with_values(remap(MOVING.values)), FIXED)
    assert error_of_field(found, FIELD, INSIDE) < 0.65 * BENDING


def test_a_moving_image_on_an_oblique_and_coarser_grid():
    motion = affine((10, 0, -5), origin=(30, 0, 4))
    grid = centred((30, 40, 26), (20, -15, 35), (-1.4, 1.1, 1.6), motion[:3, 3])
    assert (register(moved(MOVING, motion, grid), FIXED).warp() - FIXED.values).abs().mean() < 0.015


@pytest.mark.parametrize("side", ["moving", "fixed"])
def test_what_a_mask_hides_has_no_influence(side):
    mask = torch.ones(FIXED.grid.shape, dtype=torch.bool)
    mask[10:18, 12:20, 10:18] = False
    results = []
    for lesion in 0.0, 5 * torch.rand(mask.shape):
        images = {"moving": MOVING, "fixed": FIXED}
        images[side] = images[side].with_values(images[side].values.where(mask, lesion))
        results.append(register(**images, **{f"{side}_mask": mask}))
    torch.testing.assert_close(*(each.transform.field.values for each in results))
    assert error_of_field(results[0], FIELD, INSIDE) < 0.55 * BENDING


def with_scalp(brain, reach):
    near = gaussian_smooth((brain > 0)[None, None], reach)[0, 0]
    return brain + brain.max() * ((near > 0.03) & (near < 0.2))


def test_only_a_scan_that_lacks_the_others_scalp_is_masked():
    values = F.pad(MOVING.values, (2,) * 6)
    brain, whole = (prepare(Image(each), None) for each in (values, with_scalp(values, 2)))
    moving, fixed = mask_if_stripped(brain, whole, np.eye(4))
    assert fixed.mask is None and moving.mask.values.bool().equal(values > 1e-6)
    assert mask_if_stripped(whole, brain, np.eye(4))[1].mask is not None
    assert mask_if_stripped(brain, brain, affine(origin=(9, 0, 0))) is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:One image fits about as well")
def test_a_real_brain_is_not_stretched_to_a_scalp(real_data):
    brain = read_volume(real_data / "oasis/OASIS_OAS1_0001_MR1/aligned_norm.nii.gz")
    brain = F.pad(brain.values[::2, ::2, ::2], (12,) * 6)
    assert error_of_field(register(brain, with_scalp(brain, 5)), 0, brain > 0) < 1


def test_a_network_gives_the_start_unless_it_is_worse_than_none(result):
    def started_from(field, **options):
        return register(
            MOVING, FIXED, align="headers", network=lambda _: Image(field, FIXED.affine), **options
        )

    assert started_from(FIELD, refine=False).transform.field.values.equal(FIELD)
    right, wrong = started_from(FIELD), started_from(-FIELD)
    assert not right.stages[1].is_dropped and wrong.stages[1].is_dropped
    alone = register(MOVING, FIXED, align="headers")
    assert wrong.warp().equal(alone.warp())
    # This raises the similarity, but leaves a part of the head too far off to be found.
    trap = started_from(FIELD + 7 * (torch.arange(30) > 18))
    assert trap.stages[1].similarity > trap.stages[0].similarity
    assert trap.stages[1].is_dropped and trap.warp().equal(alone.warp())


@settings(max_examples=6)
@given(st.tuples(*[st.sampled_from([1, 17, 24])] * 3), st.floats(0, 4))
def test_a_field_and_its_inverse_cancel_both_ways(size, shift):
    knots = (torch.randn(1, 3, 3, 3, 3) + shift) * (torch.tensor(size) > 1).view(3, 1, 1, 1)
    velocity = F.interpolate(knots, size, mode="trilinear", align_corners=True)
    field = Image(integrate_velocity(velocity)[0])
    inverse = fields.invert_field(field)
    u, v = fields.resample_field(field, inverse.shape, inverse.affine).batch, inverse.batch
    there_and_back = inverse.with_values(compose_fields(v, u)[0]).resampled(size, field.affine)
    assert there_and_back.values.norm(dim=0).mean() < 0.03
    assert compose_fields(u, v).norm(dim=1).mean() < 0.03


def test_folds_are_smoothed_away_and_nothing_else():
    field = Image(0.05 * torch.randn(3, 24, 24, 24))
    field.values[0, 8, 6:9, 6:9] += 4
    assert fields.folds(field).any()
    unfolded, left = fields.unfold(field)
    assert not left.any() and unfolded.values[:, 16:].equal(field.values[:, 16:])


def test_the_determinant_does_not_depend_on_its_slabs(monkeypatch):
    field = torch.randn(3, 7, 4, 5)
    jacobian = torch.stack(torch.gradient(field, dim=(1, 2, 3)), -1).movedim(0, -2) + torch.eye(3)
    monkeypatch.setattr(fields, "_SLAB_VOXELS", 40)
    torch.testing.assert_close(fields.jacobian_determinant(field), jacobian.det())


def test_the_background_of_each_kind_of_image():
    mri, ct = head()[0].values, ct_phantom()[0].values
    noisy = 1000 * mri + 10 * torch.rand_like(mri)
    assert background(mri) == background(noisy) == background(5 + noisy[8:-8, 8:-8, 8:-8]) == 0
    assert background(1 - mri) == background(1 - mri[:, :, 15:16]) == 1
    assert background(noisy + 500) == pytest.approx(505, abs=2)
    for scan in ct, ct.masked_fill(ct == -1024, -3024), ct[:, :, 10:11]:
        assert -1024 <= background(scan) < -980


def test_a_cts_padding_is_not_registered():
    fixed, _ = ct_phantom()
    padded = fixed.with_values(fixed.values.masked_fill(fixed.values == -1024, -3024))
    motion = affine(origin=(12, 0, 0))
    results = [
        register(moved(each, motion), fixed, "rigid", mirror="never") for each in (fixed, padded)
    ]
    np.testing.assert_allclose(*(each.transform.matrix for each in results), atol=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moving": torch.ones(4, 4, 4)}, "moving image is blank"),
        ({"fixed": torch.rand(1, 4, 4, 4)}, r"fixed image must have the shape \(D, H, W\)"),
        ({"fixed": FIXED.values.log()}, "not finite"),
        ({"fixed": Image(FIXED.values, np.zeros((4, 4)))}, "does not place voxels"),
        ({"fixed_mask": torch.ones(2, 2, 2)}, "mask must have the shape"),
        ({"moving_mask": 0 * INSIDE}, "mask is empty"),
        ({"transform": "elastic"}, "'elastic'"),
        ({"transform": "rigid", "align": "headers"}, "align must be 'affine'"),
        ({"refine": False}, "without a network"),
        ({"align": affine(origin=(99, 0, 0))}, "do not overlap"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        register(**{"moving": MOVING, "fixed": FIXED} | options)


@pytest.mark.parametrize(
    ("image", "labels", "cases", "greedy"),
    [
        (
            "msd_hippocampus/imagesTr/hippocampus_{}",
            "msd_hippocampus/labelsTr/hippocampus_{}",
            ("007", "011"),
            0.852,
        ),
        pytest.param(
            "ibsr18/IBSR_{0}/IBSR_{0}",
            "ibsr18/IBSR_{0}/IBSR_{0}_seg",
            ("07", "12"),
            0.865,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_real_pairs_reach_greedys_dice(real_data, image, labels, cases, greedy):
    moving, fixed = (read_volume(real_data / f"{image.format(each)}.nii.gz") for each in cases)
    given, truth = (read_labels(real_data / f"{labels.format(each)}.nii.gz") for each in cases)
    result = register(moving, fixed)
    warped = result.warp(given, labels=True)
    assert np.mean(dice(warped, truth.values, label_ids_in(truth))) > greedy - 0.005
    assert result.folding < 0.01
