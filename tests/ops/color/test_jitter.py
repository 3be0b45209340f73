"""hed_jitter and hsv_jitter on every back end, against oracles that share no code with them."""

import colorsys
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hpkern
from hpkern import functional as HF
from hpkern.check.case import error
from tests.conftest import CPU_BACKENDS

HED = [[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]]
DENSITIES = {"tellez": (2, 1), "beer-lambert": (1 / 255, 256 / 255)}
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def published_formula(x, alpha, beta, density="tellez", stains=HED):
    offset, white = DENSITIES[density]
    mix = torch.as_tensor(stains, dtype=torch.float64)
    x = x.cpu().double() / (255 if x.dtype == torch.uint8 else 1)
    amounts = -torch.log((x.movedim(1, -1) + offset) / white) @ mix.inverse()
    amounts = amounts * alpha.cpu()[:, None, None] + beta.cpu()[:, None, None]
    return (white * torch.exp(-amounts @ mix) - offset).clamp(0, 1).movedim(-1, 1)


def levels(*shape, device="cpu"):
    return torch.randint(256, shape, dtype=torch.uint8).to(device)


def draws(count, sigma=0.2):
    alpha, beta = torch.empty(2, count, 3).uniform_(-sigma, sigma)
    return 1 + alpha, beta


def every_colour(backend, device):
    """All 2^24, or 2^15 that include the cube's corners where the GPU is only simulated."""
    steps = 32 if backend != "cpu" and device == "cpu" else 256
    axis = torch.linspace(0, 255, steps).round().byte()
    return torch.stack(torch.meshgrid(axis, axis, axis, indexing="ij")).flatten(2)[None].to(device)


@pytest.mark.parametrize(
    ("alpha", "beta", "colour", "expected"),
    [
        ((1.05, 0.97, 1.02), (0.03, -0.02, 0.01), (180, 100, 170), [197, 138, 183]),
        ((1.05, 0.97, 1.02), (0.03, -0.02, 0.01), (0, 0, 0), [5, 19, 4]),
        ((1, 1, 1), (0.05, 0, 0), (255, 255, 255), [231, 229, 244]),
        ((1, 1, 1), (0.05, 0, 0), (128, 128, 128), [108, 106, 119]),
    ],
)
def test_known_colours(alpha, beta, colour, expected, device):
    pixel = torch.tensor(colour, dtype=torch.uint8, device=device).view(3, 1, 1)
    assert HF.hed_jitter(pixel, alpha, beta).flatten().tolist() == expected
    assert hpkern.reference.hed_jitter(pixel, alpha, beta).flatten().tolist() == expected


def test_zero_strength_keeps_every_colour(backend, device):
    colours = every_colour(backend, device)
    for density in DENSITIES:
        assert torch.equal(HF.hed_jitter(colours, (1, 1, 1), (0, 0, 0), density), colours)
    assert torch.equal(HF.hsv_jitter(colours, 0, 0), colours)


@pytest.mark.parametrize("dtype", FLOATS)
def test_zero_strength_keeps_floats_exactly(dtype, device):
    x = torch.rand(1, 3, 16, 17).pow(4).to(device, dtype)
    for density in DENSITIES:
        assert torch.equal(HF.hed_jitter(x, (1, 1, 1), (0, 0, 0), density), x)


@pytest.mark.filterwarnings("ignore:overflow")  # NumPy's, in Triton's interpreter
@pytest.mark.parametrize("density", DENSITIES)
def test_uint8_is_within_one_level_at_any_strength(density, device):
    sigmas = torch.tensor([0.05, 0.2, 1, 3, 10, 100])[:, None]
    gain = sigmas * torch.empty(6, 3).uniform_(-1, 1)
    # With this shift, colours near mid-grey stay unclipped however large the gain is.
    grey = hpkern.reference.separate_stains(torch.full((3, 1, 1), 0.5), density).flatten()
    alpha = torch.cat([1 + gain, 1 + gain, torch.tensor([[1e6, -1e6, 0]])])
    beta = torch.cat([gain.roll(1, 1), -gain * grey, torch.tensor([[-1e4, 0, 1e4]])])
    images = levels(13, 3, 32, 32)
    images[..., 16:, :] = images[..., 16:, :] % 8 + 124
    exact = 255 * published_formula(images, alpha, beta, density)
    assert ((exact[11] > 0) & (exact[11] < 255)).sum() > 300
    result = HF.hed_jitter(images.to(device), alpha, beta, density)
    assert (result.cpu() - exact).abs().max() < 0.6


@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
def test_light_and_strong_jitter_are_equally_accurate(backend):
    """Across the strength at which the CPU changes to shorter polynomials."""
    strength = torch.linspace(0, 0.4, 400)[:, None]
    gain, beta = strength * torch.empty(2, 400, 3).uniform_(-1, 1)
    axis = torch.linspace(0, 1, 6)
    images = torch.cartesian_prod(axis, axis, axis).T.expand(400, 3, -1)[:, :, None]
    exact = published_formula(images, 1 + gain, beta)
    assert (HF.hed_jitter(images, 1 + gain, beta) - exact).abs().max() < 2e-6


@pytest.mark.slow
@pytest.mark.parametrize("density", DENSITIES)
def test_every_colour_is_within_one_level(density, backend, device):
    colours = every_colour(backend, device)
    for sigma in (0.2, 5):
        alpha, beta = draws(1, sigma)
        exact = 255 * published_formula(colours, alpha, beta, density)
        assert (HF.hed_jitter(colours, alpha, beta, density).cpu() - exact).abs().max() < 0.51


def test_own_stains(device):
    stains = np.array([[0.56, 0.72, 0.41], [0.22, 0.80, 0.56], [0.2, -0.6, 0.75]])
    images, parameters = torch.rand(2, 3, 8, 8, device=device), draws(2)
    exact = published_formula(images, *parameters, stains=stains)
    for given_as in (stains, stains.tolist(), torch.tensor(stains)):
        assert error(HF.hed_jitter(images, *parameters, stains=given_as), exact) < 2e-6


@pytest.mark.parametrize("dtype", [None, *FLOATS])
def test_standardises_in_the_same_pass(dtype, device):
    images, parameters = levels(2, 3, 8, 12, device=device), draws(2)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    result = HF.hed_jitter(images, *parameters, mean=mean, std=std, dtype=dtype)
    exact = (published_formula(images, *parameters) - mean[:, None, None]) / std[:, None, None]
    assert result.dtype == (dtype or torch.float32)
    assert error(result, exact) < max(torch.finfo(result.dtype).eps, 2e-6)


def test_hsv_matches_colorsys(device):
    images = levels(4, 3, 1, 96)
    images[..., :64] = torch.cartesian_prod(*[torch.tensor([0, 1, 254, 255])] * 3).T[:, None]
    hue, saturation = [0.1, -0.85, 7.5, 1 / 3], [-0.4, 1.0, -2.0, 5.0]
    result = HF.hsv_jitter(images.to(device), hue, saturation).cpu()
    for image, actual, a, b in zip(images, result, hue, saturation, strict=True):
        for pixel, got in zip(image[:, 0].T.tolist(), actual[:, 0].T.tolist(), strict=True):
            h, s, v = colorsys.rgb_to_hsv(*pixel)
            s = np.clip(s * (1 + b) if b < 0 else s * (1 + (1 - s) * b), 0, 1)
            assert got == pytest.approx(colorsys.hsv_to_rgb((h + a) % 1, s, v), abs=0.501)


def test_floats_are_clamped_first(device):
    x = torch.empty(2, 3, 8, 8).uniform_(-0.5, 1.5).to(device)
    alpha, beta = draws(2)
    assert torch.equal(HF.hed_jitter(x, alpha, beta), HF.hed_jitter(x.clamp(0, 1), alpha, beta))
    assert torch.equal(HF.hsv_jitter(x, 0.2, 0.3), HF.hsv_jitter(x.clamp(0, 1), 0.2, 0.3))


@given(
    order=st.sampled_from([(0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 3, 2), (0, 3, 2, 1), (2, 1, 0, 3)]),
    dtype=st.sampled_from([torch.uint8, torch.float32, torch.bfloat16]),
    height=st.integers(1, 9),
    width=st.sampled_from([1, 3, 4, 16, 20, 48, 67]),
    margin=st.sampled_from([0, 0, 1, 4, 16]),
    channels=st.sampled_from([3, 3, 4]),
    step=st.sampled_from([1, 1, 2]),
)
def test_any_strides_give_the_same_colours(
    order, dtype, height, width, margin, channels, step, device
):
    shape = (2, channels, height, margin + width * step)
    whole = torch.empty_permuted(shape, order, dtype=dtype, device=device)
    whole.copy_(levels(*shape) / (1 if dtype == torch.uint8 else 255))
    images, parameters = whole[:, :3, :, margin::step], draws(2)
    result = HF.hed_jitter(images, *parameters)
    exact = published_formula(images, *parameters) * (255 if dtype == torch.uint8 else 1)
    tolerance = {torch.uint8: 0.501, torch.float32: 2e-6, torch.bfloat16: 4e-3}[dtype]
    assert (result.cpu() - exact).abs().max() < tolerance


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 3, 2), (0, 3, 2, 1)])
def test_keeps_dtype_layout_and_device(order, device):
    batch = torch.empty_permuted((2, 3, 5, 8), order, dtype=torch.uint8, device=device).fill_(99)
    for images in (batch, batch[1]):
        for result in (HF.hed_jitter(images, (1, 1, 1), (0, 0, 0)), HF.hsv_jitter(images, 0, 0)):
            assert (result.dtype, result.device) == (images.dtype, images.device)
            assert (result.shape, result.stride()) == (images.shape, images.stride())


def test_memory_that_starts_off_alignment(device):
    images = levels(1 + 3 * 64, device=device)[1:].view(1, 3, 8, 8)
    parameters = draws(1)
    assert (
        error(HF.hed_jitter(images, *parameters), 255 * published_formula(images, *parameters))
        < 0.501
    )


def test_no_image_depends_on_its_batch_mates(device):
    images, (alpha, beta) = levels(3, 3, 12, 12, device=device), draws(3)
    images[0] = 255
    together = HF.hed_jitter(images, alpha, beta)
    for index, image in enumerate(images):
        assert torch.equal(HF.hed_jitter(image, alpha[index], beta[index]), together[index])


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 3, 0, 4)])
def test_empty_images(shape, device):
    images = torch.rand(shape, device=device, requires_grad=True)
    alpha = torch.ones(3, requires_grad=True)
    HF.hed_jitter(images, alpha, (0, 0, 0)).sum().backward()
    assert images.grad.shape == shape and alpha.grad.tolist() == [0, 0, 0]
    assert HF.hsv_jitter(images, 0.1, 0.1).shape == shape


@pytest.mark.parametrize("density", DENSITIES)
def test_separate_and_combine_are_the_two_halves_of_the_jitter(density):
    images, (alpha, beta) = levels(2, 3, 16, 16), draws(2)
    amounts = HF.separate_stains(images, density)
    assert torch.equal(HF.combine_stains(amounts, density, dtype=torch.uint8), images)
    jittered = HF.combine_stains(amounts * alpha[..., None, None] + beta[..., None, None], density)
    assert error(jittered, published_formula(images, alpha, beta, density)) < 2e-6


@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
@pytest.mark.parametrize("density", DENSITIES)
@pytest.mark.parametrize("dtype", [torch.uint8, *FLOATS])
def test_the_kernels_that_separate_and_combine(backend, density, dtype):
    batch = (levels(2, 3, 17, 19) / (1 if dtype == torch.uint8 else 255)).to(dtype)
    for images in batch, batch[0].mT, batch.contiguous(memory_format=torch.channels_last):
        exact = images.double() / (255 if dtype == torch.uint8 else 1)
        amounts = HF.separate_stains(images, density)
        planar = hpkern.reference.separate_stains(images).stride()
        assert (amounts.dtype, amounts.stride()) == (torch.float32, planar)
        assert HF.combine_stains(images.float()).stride() == planar
        assert error(amounts, hpkern.reference.separate_stains(exact, density)) < 2e-6
        torch.testing.assert_close(HF.combine_stains(amounts, density, dtype=dtype), images)

    odd = torch.tensor([math.nan, math.inf, -math.inf]).diag()[:, None]
    odd = torch.cat([odd, torch.tensor([1e30, -500]).expand(3, 1, 2)], 2)
    expected = hpkern.reference.combine_stains(odd, density)
    torch.testing.assert_close(HF.combine_stains(odd, density), expected, equal_nan=True)
    with pytest.raises(ValueError, match="divide"):
        HF.separate_stains(batch.float() + 2)


def test_separate_and_combine_have_gradients():
    images = torch.empty(3, 4, 4).uniform_(0.1, 0.9).requires_grad_()
    HF.combine_stains(HF.separate_stains(images)).sum().backward()
    torch.testing.assert_close(images.grad, torch.ones(3, 4, 4))


def test_pure_haematoxylin_is_in_the_first_channel():
    colour = 256 / 255 * torch.exp(-0.8 * torch.tensor(HED[0])) - 1 / 255
    amounts = HF.separate_stains(colour.view(3, 1, 1), "beer-lambert").flatten()
    assert amounts.tolist() == pytest.approx([0.8, 0, 0], abs=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton", "cuda"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_offsets_past_32_bits(name, layout, much_memory):
    images = torch.empty(
        1, 3, 47_000, 47_008, dtype=torch.uint8, device="cuda", memory_format=layout
    )
    images[..., -2:, :] = images[..., :2, :].random_()
    with hpkern.use_backend(name):
        result = HF.hed_jitter(images, *draws(1))
    assert torch.equal(result[..., -2:, :], result[..., :2, :])
    assert not torch.equal(result[..., :2, :], images[..., :2, :])
