import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, ndimage

from hpkern import reference
from hpkern.functional import compose_fields, integrate_velocity, warp
from hpkern.ops.spatial.primitives import KERNELS
from tests.conftest import on_backends_of

each_backend = on_backends_of(KERNELS)
both_forms = pytest.mark.parametrize("warp", [warp, reference.warp], ids=["kernels", "reference"])
sizes = st.tuples(st.integers(1, 6), st.integers(1, 6), st.integers(1, 20))


def constant(shift, size):
    return torch.tensor(shift).view(1, 3, 1, 1, 1).expand(1, 3, *size)


@both_forms
@given(source=sizes, target=sizes, padding=st.sampled_from(["zeros", "border", 5.0]))
def test_it_is_scipys_interpolation(warp, source, target, padding):
    volume, field = torch.rand(2, 2, *source).double(), torch.randn(2, 3, *target).double()
    affine = torch.eye(4).double() + 0.1 * torch.randn(2, 4, 4)
    moved = np.indices(target) + field[1].numpy()
    points = np.einsum("ij,j...->i...", affine[1, :3], [*moved, np.ones(target)])
    mode = "grid-constant" if padding == "zeros" else "nearest"
    expected = ndimage.map_coordinates(volume[1, 1].numpy(), points, order=1, mode=mode)
    if padding == 5:
        expected[((points < -0.5) | (np.subtract(source, 0.5) <= points.T).T).any(0)] = 5
    found = warp(volume, field, padding, affine=affine)
    np.testing.assert_allclose(found[1, 1], expected, atol=1e-12)


@each_backend
@pytest.mark.parametrize("size", [(2, 3, 301), (7, 1, 1)])
def test_whole_shifts_and_flat_regions_are_exact(size, device):
    volume, zero = torch.rand(1, 1, *size, device=device), torch.zeros(1, 3, *size, device=device)
    assert torch.equal(warp(volume, zero.bfloat16()), volume)
    shifted = warp(volume, constant([1.0, 0, 0], size).to(device))
    assert torch.equal(shifted[:, :, :-1], volume[:, :, 1:]) and not shifted[:, :, -1].any()
    assert (warp(0 * volume - 1000.3, zero.normal_(), "border") == -1000.3).all()


@pytest.mark.parametrize("padding", ["zeros", "border", 2.0])
def test_gradients_reach_the_volume_the_field_and_the_affine_map(padding):
    drawn = torch.rand(1, 2, 2, 3, 5), torch.randn(1, 3, 2, 3, 5), torch.eye(3, 4) + 0.0937
    inputs = [each.double().requires_grad_() for each in drawn]

    def every_form(volume, field, affine):
        forms = (field, None), (None, affine), (field, affine)
        return tuple(warp(volume, u, padding, affine=a) for u, a in forms)

    assert torch.autograd.gradcheck(every_form, inputs, fast_mode=True)


@each_backend
def test_a_field_that_is_not_finite_stays_where_it_is(device):
    field = torch.zeros(1, 3, 1, 1, 9, device=device)
    field[0, 1, 0, 0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30])
    ones = torch.ones(1, 1, 1, 1, 9, device=device, requires_grad=True)
    warped = warp(ones, field)
    np.testing.assert_equal(warped.flatten().tolist(), [np.nan, 0, 0, 0, 1, 1, 1, 1, 1])
    assert warp(ones.byte(), field, mode="nearest").flatten().tolist() == [0] * 4 + [1] * 5
    upstream = torch.ones_like(ones)
    upstream[..., 6] = torch.inf
    grad = torch.autograd.grad(warped, ones, upstream)[0].flatten()
    assert grad[[4, 5, 8]].tolist() == [1, 1, 1] and not grad[6].isfinite()


@both_forms
@pytest.mark.parametrize(
    ("shift", "padding", "expected"),
    [
        (0.5, "zeros", [2, 3, 4, 0]),
        (-0.5, "zeros", [0, 2, 3, 4]),
        (0.1, "zeros", [1, 2, 3, 0]),
        (0.1, 9, [1, 2, 3, 4]),
        (0.5, 9, [2, 3, 4, 9]),
        (-0.5, 9, [1, 2, 3, 4]),
        (2.0, "border", [3, 4, 4, 4]),
    ],
)
def test_labels_follow_learn2regs_rule_or_itks(warp, shift, padding, expected):
    labels = torch.arange(1, 5, dtype=torch.uint8).view(1, 1, 1, 4, 1)
    warped = warp(labels, constant([0, shift, 0], (1, 4, 1)), padding, mode="nearest")
    assert warped.dtype == torch.uint8 and warped.flatten().tolist() == expected


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.uint16, torch.half, torch.int64])
def test_the_nearest_voxel_keeps_any_type(dtype):
    labels = torch.randint(-(2**40), 2**40, (1, 2, 3, 4, 9)).to(dtype)
    swapped = warp(labels, affine=torch.eye(4)[[2, 1, 0]], size=(9, 4, 3), mode="nearest")
    assert torch.equal(swapped, labels.transpose(2, 4))


@given(sizes)
def test_composed_fields_warp_as_one_after_the_other(size):
    volume, first = torch.rand(1, 1, *size), torch.randn(1, 3, *size)
    second = torch.randint(-2, 3, (1, 3, *size)).float()  # whole, so that nothing is blended twice
    inside = warp(torch.ones_like(volume), second)
    at_once = warp(volume, compose_fields(first, second)) * inside
    torch.testing.assert_close(at_once, warp(warp(volume, first), second))


def test_integrating_a_linear_velocity_gives_its_exponential():
    generator = np.array([[0, -0.3, 0], [0.3, 0, 0.1], [0, 0, -0.2]])
    points = np.indices((13, 13, 13)) - 6.0
    velocity = torch.tensor(np.einsum("ij,j...", generator, points)).movedim(-1, 0)[None]
    expected = np.einsum("ij,j...", linalg.expm(generator) - np.eye(3), points)
    found = integrate_velocity(velocity)[0].movedim(0, -1)
    np.testing.assert_allclose(found[4:9, 4:9, 4:9], expected[4:9, 4:9, 4:9], atol=2e-3)
    assert torch.equal(integrate_velocity(velocity, 0), velocity)


def test_an_empty_batch_is_passed_through():
    volume, field = torch.rand(0, 2, 3, 3, 3), torch.rand(0, 3, 4, 4, 4, requires_grad=True)
    warped = warp(volume, compose_fields(field, field))
    assert warped.shape == (0, 2, 4, 4, 4)
    assert torch.autograd.grad(warped.sum(), field)[0].shape == field.shape


VOLUME, FIELD = torch.rand(1, 1, 2, 2, 2), torch.zeros(1, 3, 2, 2, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: warp(VOLUME, FIELD.movedim(1, -1)), r"\(1, 2, 2, 2, 3\)"),
        (lambda: warp(VOLUME), "a field, an affine map or both"),
        (lambda: warp(VOLUME, FIELD, "reflection"), "'reflection'"),
        (lambda: warp(VOLUME, FIELD, mode="cubic"), "'cubic'"),
        (lambda: warp(VOLUME, FIELD, size=(3, 3, 3)), r"\(3, 3, 3\)"),
        (lambda: warp(VOLUME, affine=torch.eye(3)), r"4×4; got \(3, 3\)"),
        (lambda: warp(VOLUME[:, :, :0], FIELD), "a voxel along each axis"),
        (lambda: warp(VOLUME, affine=torch.eye(4), size=[2000] * 3), "2,147,483,647"),
        (lambda: compose_fields(VOLUME, FIELD), "expected fields"),
        (lambda: integrate_velocity(FIELD, -1), "got -1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
