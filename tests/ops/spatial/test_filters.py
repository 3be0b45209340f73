"""Smoothing, local NCC and mutual information, against independent definitions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import interpolate, ndimage, stats

import hpkern
from hpkern.functional import gaussian_smooth, local_ncc, mutual_information
from hpkern.ops.spatial.primitives import KERNELS
from tests.conftest import on_backends_of

both_forms = pytest.mark.parametrize("name", ["cpu", "reference"])
sizes = st.tuples(st.integers(1, 6), st.integers(1, 6), st.integers(1, 40))


def box_filtered_ncc(a, b, window, weight=None):
    def total(x):
        return F.conv3d(x, x.new_ones(1, 1, *window), padding="same")

    def moment(x, y):
        return total(x * y) - total(x) * total(y) / np.prod(window)

    scores = moment(a, b) ** 2 / (moment(a, a) * moment(b, b) + 1e-5)
    weight = torch.ones_like(a) if weight is None else weight
    return -((scores * weight).sum((2, 3, 4)) / weight.sum((2, 3, 4))).mean()


@both_forms
@given(size=sizes, sigma=st.tuples(*[st.sampled_from([0, 0.1, 0.5, 1.3, 4])] * 3))
def test_smoothing_is_scipys(name, size, sigma):
    volume = torch.rand(2, 2, *size).double()
    expected = ndimage.gaussian_filter(volume.numpy(), (0, 0, *sigma), truncate=3)
    np.testing.assert_allclose(gaussian_smooth(volume, sigma, backend=name), expected, atol=1e-12)


@both_forms
@given(size=sizes, window=st.sampled_from([(3, 3, 3), (9, 9, 9), (1, 5, 3)]))
def test_ncc_and_its_gradients_are_the_definitions(name, size, window):
    a, b, weight = torch.rand(3, 2, 1, *size).double()
    leaves = a.requires_grad_(), b.requires_grad_()
    expected = box_filtered_ncc(a, b, window, weight)
    found = local_ncc(a, b, window, weight=weight, backend=name)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaves) for loss in (found, expected)))


@pytest.mark.parametrize("window", [3, 5, 7])
def test_planes_too_large_for_one_band(window):
    a, b = torch.rand(2, 1, 1, 3, 70, 700)
    a.requires_grad_()
    found, expected = local_ncc(a, b, window), box_filtered_ncc(a, b, [window] * 3)
    torch.testing.assert_close(found, expected)
    ours, theirs = (torch.autograd.grad(a.numel() * loss, a)[0] for loss in (found, expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
    smooth = ndimage.gaussian_filter(b.numpy(), (0, 0, *[window / 2] * 3), truncate=3)
    np.testing.assert_allclose(gaussian_smooth(b, window / 2), smooth, atol=1e-6)


def on_a_flat_background(scale):
    image = F.pad(torch.rand(1, 1, 4, 4, 4), [7] * 6)
    return {
        "ct": 2000 * image - 1000.3,
        "z-score": (image - image.mean()) / image.std(),
        "huge": 1e12 * image + 1e12 / 3,
    }[scale]


def check_flat_regions_score_nothing(scale, device):
    """Only the windows that reach the cube or the zeros outside have any variance."""
    image = on_a_flat_background(scale).to(device).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        loss = local_ncc(image, image.detach(), 5, eps=1e-12)
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(-(8**3 + 18**3 - 14**3) / 18**3, abs=1e-5)
    assert torch.autograd.grad(loss, image)[0].isfinite().all()


@on_backends_of(KERNELS)
@pytest.mark.parametrize("scale", ["ct", "z-score", "huge"])
def test_ncc_is_right_on_bright_flat_regions(scale, device):
    check_flat_regions_score_nothing(scale, device)


@pytest.mark.parametrize("scale", ["ct", "z-score", "huge"])
def test_so_is_the_reference_in_float32(scale):
    with hpkern.use_backend("reference"):
        check_flat_regions_score_nothing(scale, "cpu")


@both_forms
@given(size=sizes, gain=st.floats(1, 1e6), offset=st.floats(-1e6, 1e6))
def test_ncc_stays_in_its_range(name, size, gain, offset):
    image = gain * torch.rand(1, 1, *size) + offset
    assert -1 <= local_ncc(image, -image, 3, weight=torch.rand_like(image), backend=name) <= 0


@both_forms
@given(size=sizes, bins=st.integers(4, 40))
def test_mutual_information_is_that_of_b_spline_histograms(name, size, bins):
    a, b, weight = 1.2 * torch.rand(3, 1, 1, *size).double()
    knots = (np.arange(bins + 4) - 3) / (bins - 3)
    down, across = (
        interpolate.BSpline.design_matrix(x.flatten().clamp(max=1), knots, 3).toarray()
        for x in (a, b)
    )
    joint = down.T * weight.flatten().numpy() @ across
    expected = sum(map(stats.entropy, (joint.sum(0), joint.sum(1)))) - stats.entropy(joint.ravel())
    found = mutual_information(a, b, bins, value_range=(0, 1), weight=weight, backend=name)
    assert -found.item() == pytest.approx(expected, abs=1e-7)


def test_mutual_information_sees_any_remapping_in_any_units():
    image = torch.rand(1, 1, 30, 30, 30)  # more than one run of voxels
    remapped, unrelated = (9 * image).sin(), image.roll(1, 2)
    assert mutual_information(image, remapped) < -1 < -0.02 < mutual_information(image, unrelated)
    expected = mutual_information(image, remapped, backend="reference")
    torch.testing.assert_close(mutual_information(900 * image - 1000, remapped), expected)


@pytest.mark.parametrize("loss", [local_ncc, mutual_information])
def test_blank_volumes_and_masks_score_nothing(loss):
    image = torch.rand(2, 1, 4, 4, 4, requires_grad=True)
    for found in loss(image, 0 * image), loss(image, image, weight=0 * image):
        assert found.item() == pytest.approx(0, abs=1e-6)
        assert torch.autograd.grad(found, image)[0].isfinite().all()


VOLUME = torch.rand(1, 1, 2, 2, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: local_ncc(VOLUME, VOLUME, 4), "got 4"),
        (lambda: local_ncc(VOLUME, VOLUME, (3, 3)), "one int or three"),
        (lambda: local_ncc(VOLUME, VOLUME, eps=0), "eps must be positive"),
        (lambda: local_ncc(VOLUME, VOLUME[0]), "two volumes of one shape"),
        (lambda: local_ncc(VOLUME, VOLUME, weight=VOLUME[0]), "the weight"),
        (lambda: local_ncc(VOLUME[:0], VOLUME[:0]), "nothing to compare"),
        (lambda: local_ncc(VOLUME, VOLUME, reduction="sum"), "'sum'"),
        (lambda: mutual_information(VOLUME, VOLUME, 3), "bins must be"),
        (lambda: mutual_information(VOLUME, VOLUME, value_range=(1, 0)), "value_range"),
        (lambda: gaussian_smooth(VOLUME, -1), "sigma must be"),
        (lambda: gaussian_smooth(VOLUME, torch.nan), "sigma must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
