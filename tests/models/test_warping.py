import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, ndimage

from hpkern.models.registration_losses import diffusion, label_loss, local_ncc
from hpkern.models.warping import integrate, warp, warp_labels, warp_roughly

sizes = st.tuples(*[st.integers(1, 6)] * 3)
paddings = st.sampled_from(["zeros", "border"])


def constant(shift, size):
    return torch.tensor(shift).view(1, 3, 1, 1, 1).expand(1, 3, *size)


@given(sizes, sizes, paddings)
def test_warp_is_scipys_interpolation(source, target, padding):
    volume, field = torch.rand(2, 2, *source).double(), 2 * torch.randn(2, 3, *target).double()
    mode = "grid-constant" if padding == "zeros" else "nearest"
    points = np.indices(target) + field[1].numpy()
    expected = ndimage.map_coordinates(volume[1, 1].numpy(), points, order=1, mode=mode)
    np.testing.assert_allclose(warp(volume, field, padding)[1, 1], expected, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [(1, 3, 301), (7, 1, 1)])
def test_a_zero_field_is_exact(size, dtype):
    volume = torch.rand(1, 1, *size)
    assert torch.equal(warp(volume, torch.zeros(1, 3, *size, dtype=dtype)), volume)


@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_warp_has_both_gradients(padding):
    inputs = torch.rand(1, 2, 2, 3, 2).double(), torch.randn(1, 3, 2, 3, 2).double()
    inputs = [each.requires_grad_() for each in inputs]
    assert torch.autograd.gradcheck(lambda *x: warp(*x, padding), inputs, fast_mode=True)


def test_a_field_that_is_not_finite_reads_nothing_outside():
    field = torch.zeros(1, 3, 1, 1, 5)
    field[0, 1, 0, 0, :4] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30])
    ones = torch.ones(1, 1, 1, 1, 5)
    np.testing.assert_equal(warp(ones, field).flatten().numpy(), [np.nan, 0, 0, 0, 1])
    assert warp_labels(ones.byte(), field).flatten().tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("shift", "expected"), [(0.5, [2, 3, 4, 0]), (-0.5, [0, 2, 3, 4]), (0.1, [1, 2, 3, 0])]
)
def test_labels_follow_learn2regs_rule(shift, expected):
    labels = torch.arange(1, 5, dtype=torch.uint8).view(1, 1, 1, 4, 1)
    warped = warp_labels(labels, constant([0, shift, 0], (1, 4, 1)))
    assert warped.dtype == torch.uint8 and warped.flatten().tolist() == expected


def test_integrating_a_linear_velocity_gives_its_exponential():
    generator = np.array([[0, -0.3, 0], [0.3, 0, 0.1], [0, 0, -0.2]])
    points = np.indices((13, 13, 13)) - 6.0
    velocity = torch.tensor(np.einsum("ij,j...", generator, points)).movedim(-1, 0)[None]
    expected = np.einsum("ij,j...", linalg.expm(generator) - np.eye(3), points)
    found = integrate(velocity, 7)[0].movedim(0, -1)
    np.testing.assert_allclose(found[4:9, 4:9, 4:9], expected[4:9, 4:9, 4:9], atol=2e-3)
    assert torch.equal(integrate(velocity, 0), velocity)


@given(sizes, st.sampled_from([3, 9]))
def test_ncc_and_its_gradient_are_the_definitions(size, window):
    a, b = torch.rand(2, 1, *size).double().requires_grad_(), torch.rand(2, 1, *size).double()

    def total(x):
        return F.conv3d(x, x.new_ones(1, 1, window, window, window), padding=window // 2)

    def moment(x, y):
        return total(x * y) - total(x) * total(y) / window**3

    expected = -(moment(a, b) ** 2 / (moment(a, a) * moment(b, b) + 1e-5)).mean()
    found = local_ncc(a, b, window)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, a) for loss in (found, expected)))


@pytest.mark.parametrize("scale", ["ct", "z-score", "huge"])
@pytest.mark.parametrize("autocast", [False, True])
def test_ncc_stays_in_range_on_flat_backgrounds(scale, autocast):
    image = F.pad(torch.rand(1, 1, 6, 6, 6), [12] * 6)
    image = {
        "ct": 2000 * image - 1000.3,
        "z-score": (image - image.mean()) / image.std(),
        "huge": 1e6 * image + 1e6 / 3,
    }[scale].requires_grad_()
    with torch.autocast("cpu", enabled=autocast):
        loss = local_ncc(image, image.detach().roll(1, 2))
    assert -1 <= loss <= 0 and loss.dtype == torch.float32
    assert torch.autograd.grad(loss, image)[0].isfinite().all()


def test_diffusion_of_a_ramp():
    field = torch.zeros(2, 3, 4, 5, 1)
    field[:, 0] = 3 * torch.arange(5.0).view(5, 1)
    assert diffusion(field).item() == pytest.approx(3**2 / 3 / 3)


def test_label_loss_is_the_dice_of_warped_indicators():
    moving, fixed = torch.randint(4, (2, 2, 1, 4, 5, 6), dtype=torch.uint8)
    moving[0][moving[0] == 2] = 0
    field = torch.randn(2, 3, 4, 5, 6, dtype=torch.float64, requires_grad=True)
    a, b = (F.one_hot(each[:, 0].long()).movedim(-1, 1).double() for each in (moving, fixed))
    a = warp(a, field)
    dice = 2 * (a * b).sum((2, 3, 4)) / (a + b).sum((2, 3, 4))
    expected = 1 - torch.cat([dice[0, [1, 3]], dice[1, 1:]]).mean()
    found = label_loss(moving, fixed, field)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, field) for loss in (found, expected)))
    assert label_loss(0 * moving, 0 * fixed, field) == 0


def test_bad_arguments_are_named():
    volume = torch.rand(1, 1, 2, 2, 2)
    with pytest.raises(ValueError, match=r"\(1, 2, 2, 2, 3\)"):
        warp(volume, torch.zeros(1, 2, 2, 2, 3))
    with pytest.raises(ValueError, match="got 4"):
        local_ncc(volume, volume, 4)


@given(sizes, sizes)
def test_the_rough_warp_differs_only_by_rounding(volume_size, field_size):
    volume, field = torch.rand(2, 2, *volume_size), 3 * torch.randn(2, 3, *field_size)
    torch.testing.assert_close(warp_roughly(volume, field), warp(volume, field, "border"))
