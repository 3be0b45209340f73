"""The steps of the stain normalisers, against oracles that share no code with them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hpkern
from hpkern._runtime import backends
from hpkern.check.case import error
from hpkern.ops.color import functional as color
from hpkern.ops.color.primitives import CPU_KERNELS
from tests.conftest import on_backends_of

ALL_COLOURS = torch.tensor([0.0, 0, 0, 1]).expand(5, 4)


def test_log_affine_replaces_each_images_stains(device):
    images = torch.randint(256, (2, 3, 8, 12), dtype=torch.uint8)
    own = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]]) + 0.1 * torch.rand(2, 2, 3)
    matrix = own.pinverse() @ torch.tensor([[0.56, 0.72, 0.41], [0.22, 0.80, 0.56]])
    logs = torch.log((images.double() + 1) / 240)
    exact = (240 * torch.einsum("nihw,nic->nchw", logs, matrix.double()).exp() - 1).clamp(0, 255)
    arguments = images.to(device), matrix, 1 / 255, 240 / 255
    assert error(color.log_affine(*arguments, torch.tensor([2, 1, 1]), ALL_COLOURS), exact) < 0.501
    as_released = torch.ops.hpkern.log_affine(*arguments, backends.requested())
    assert error(as_released, exact) < 0.501


@on_backends_of(CPU_KERNELS)
def test_cielab_is_scikit_images(backend):
    from skimage.color import rgb2lab

    images = torch.rand(1, 3, 20, 21) ** 3
    expected = rgb2lab(images[0].numpy(), channel_axis=0)
    np.testing.assert_allclose(color.rgb_to_lab(images)[0], expected, atol=0.03)
    unchanged = color.lab_affine(images, torch.ones(3), torch.zeros(3), ALL_COLOURS)
    torch.testing.assert_close(unchanged, images, atol=2e-5, rtol=0)


@on_backends_of(CPU_KERNELS)
@given(height=st.integers(0, 40), width=st.sampled_from([1, 7, 16, 131]), step=st.integers(1, 3))
def test_a_gamut_is_its_planes(backend, height, width, step):
    """Red or green of at least 100, and blue fading out from 50 to 150."""
    planes = [[255, 0, 0, -98.99], [0, 255, 0, -98.99], [0, 0, -2.55, 1.5001], *[[0, 0, 0, 1]] * 2]
    gamut, generator = torch.tensor(planes), torch.Generator().manual_seed(height)
    images = torch.randint(256, (2, 3, height, width * step), generator=generator).byte()[
        ..., ::step
    ]
    red, green, blue = images.split(1, 1)
    weights = ((red >= 100) | (green >= 100)) * ((150 - blue.float()) / 100).clamp(0, 1)
    torch.testing.assert_close(color.gamut_weights(images, gamut), weights, atol=0.011, rtol=0)
    counts = color.gamut_counts(images, torch.stack([gamut, ALL_COLOURS]))
    assert counts.tolist() == [[(each == 1).sum(), height * width] for each in weights]
    blended = color.gamut_blend(images, torch.full(images.shape, 2.0), gamut)
    torch.testing.assert_close(blended.float(), images + weights * (255 - images), atol=3, rtol=0)


@on_backends_of(CPU_KERNELS)
@given(width=st.integers(0, 40), step=st.integers(1, 2), interleaved=st.booleans())
def test_only_opaque_pixels_get_new_colours(backend, width, step, interleaved):
    layout = torch.channels_last if interleaved else torch.contiguous_format
    rgba, rgb = (
        torch.randint(256, (2, channels, 3, width)).to(torch.uint8, memory_format=layout)[
            ..., ::step
        ]
        for channels in (4, 3)
    )
    expected = torch.where(rgba[:, 3:] > 127, torch.cat([rgb, rgba[:, 3:]], 1), rgba)
    assert torch.equal(color.replace_colours(rgba, rgb), expected)


@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_a_back_end_without_these_kernels_raises(name):
    with hpkern.use_backend(name), pytest.raises(RuntimeError, match=f"has no '{name}' kernels"):
        color.separate_stains(torch.rand(3, 4, 4))
