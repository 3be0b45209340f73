"""Each step of the reference against a definition that shares no code with it."""

import numpy as np
import pytest
import torch
from scipy import ndimage, stats

from hpkern.ops.augment import reference


@pytest.mark.parametrize("width", [10, 14])
def test_the_grid_is_a_zoom_about_the_centre_of_the_reoriented_image(width):
    image, zoom, orientation = torch.rand(1, 3, 10, width), 0.8, torch.tensor([[True, False, True]])
    reoriented = reference.reorient(image, orientation)
    assert torch.equal(reoriented, image.flip(2).mT if width == 10 else image.flip(2))
    grid = reference.sampling_grid(orientation, torch.tensor([zoom]), torch.zeros(1, 2, 10, width))
    centre = np.array([4.5, (width - 1) / 2])
    expected = [
        ndimage.affine_transform(
            each, np.eye(2) / zoom, centre - centre / zoom, order=1, mode="reflect"
        )
        for each in reoriented[0].numpy()
    ]
    np.testing.assert_allclose(reference.resample(image, grid)[0], expected, atol=1e-5)


@pytest.mark.parametrize(("strength", "sigma"), [(80.0, 9.0), (120.0, 11.0)])
def test_the_elastic_field_has_the_statistics_of_smoothed_uniform_noise(strength, sigma):
    parameters = torch.tensor([[strength], [sigma]]).expand(2, 1500)
    field = reference.elastic_field(torch.randn(1500, 2, 14, 15), *parameters, 32, 40).numpy()
    noise = np.random.default_rng(0).uniform(-1, 1, (1200, 1200))
    exact = strength * ndimage.gaussian_filter(noise, sigma, mode="wrap")
    np.testing.assert_allclose(field.std((0, 1)), exact.std(), rtol=0.08)
    for lag in (1, 10, 25):
        for axis in (-1, -2):
            steps = [each.swapaxes(axis, -1) for each in (field, exact)]
            ours, theirs = ((each[..., lag:] - each[..., :-lag]).std() for each in steps)
            assert ours == pytest.approx(theirs, rel=0.04)


def test_blur_and_contrast_match_their_definitions():
    x, values = torch.rand(3, 3, 9, 11), torch.tensor([0.1, 0.6, 1.0])
    blurred = reference.gaussian_blur(x, values)
    contrasted = reference.change_contrast(x, 1.5 * values)
    for index, (image, value) in enumerate(zip(x.numpy(), values.tolist(), strict=True)):
        expected = ndimage.gaussian_filter(image, value, mode="nearest", radius=3, axes=(1, 2))
        np.testing.assert_allclose(blurred[index], expected, atol=1e-6)
        luma = image.mean((1, 2)) @ [0.299, 0.587, 0.114]
        np.testing.assert_allclose(
            contrasted[index], np.clip(luma + 1.5 * value * (image - luma), 0, 1), atol=1e-6
        )


def test_the_noise_is_normal_and_independent():
    seeds = torch.empty(4, dtype=torch.int64).random_()
    noise = reference.seeded_normal(seeds, 200, 201).double()
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    assert noise.square().mean() == pytest.approx(1, abs=0.01) and 4 < noise.abs().max() < 6
    for values in noise, noise.square() - 1:
        for axis, lag in (0, 1), (1, 1), (2, 1), (3, 1), (3, 2), (3, 16), (3, 32):
            assert (values * values.roll(lag, axis)).mean().abs() < 0.006 * values.var()
