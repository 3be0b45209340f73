"""Vahadane's factorisation, and the normalisers that separate stains on H-DAB."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hpkern
from hpkern import stain
from hpkern.bench.normalizers import template, tissue
from hpkern.stain.vahadane import SPARSITY
from tests.stain.images import DAB, HAEMATOXYLIN, distance, h_dab, mean_distance

separating = pytest.mark.parametrize("kind", [stain.Macenko, stain.Vahadane])

STAINS = [
    (HAEMATOXYLIN, (0.07, 0.99, 0.11)),
    ((0.56, 0.72, 0.41), (0.22, 0.80, 0.56)),
    (HAEMATOXYLIN, DAB),
]
OTHER_H_DAB = (0.60, 0.70, 0.38), (0.22, 0.52, 0.83)


def unit(rows):
    return np.array(rows) / np.linalg.norm(rows, axis=1, keepdims=True)


def mixtures(stains, white=240, mixed=0.5, seed=0):
    """A 64×64 array, in which a share of the pixels have both stains and the others one."""
    random = np.random.default_rng(seed)
    amounts = random.exponential(0.5, (64 * 64, 2)) + 0.1
    is_pure = np.flatnonzero(random.random(len(amounts)) > mixed)
    amounts[is_pure, random.integers(0, 2, len(is_pure))] = 0
    levels = white * np.exp(-amounts @ unit(stains)) + random.normal(0, 1, (len(amounts), 3))
    return levels.round().clip(0, 255).astype(np.uint8).reshape(64, 64, 3)


def amounts_of(image, stains):
    density = -np.log((image.flatten(1).T.numpy() + 1.0) / 240)
    return density @ np.linalg.pinv(unit(stains))


@given(
    stains=st.sampled_from(STAINS),
    white=st.integers(235, 255),
    mixed=st.floats(0, 0.9),
    seed=st.integers(0, 100),
)
def test_vahadane_recovers_the_stains_within_two_degrees(stains, white, mixed, seed):
    found = stain.estimate_stains(mixtures(stains, white, mixed, seed)).numpy()
    assert ((found[:2] * unit(stains)).sum(1) > np.cos(np.radians(2))).all()


@pytest.mark.slow
def test_alternating_minimisation_does_not_improve_on_vahadanes_stains():
    from sklearn.decomposition import dict_learning, sparse_encode

    def cost(stains):
        amounts = sparse_encode(density, stains, algorithm="lasso_cd", alpha=SPARSITY, **options)
        return ((density - amounts @ stains) ** 2).sum() / 2 + SPARSITY * amounts.sum()

    density = np.random.default_rng(0).uniform(0.2, 1.2, (300, 2)) @ unit(STAINS[0])
    options = {"positive": True, "max_iter": 10_000}
    pixels = torch.from_numpy(density.T.astype(np.float32))[None].contiguous()
    [found], _ = stain.Vahadane().find_stains(pixels, torch.ones(1, 1, 300))
    start = {"dict_init": found.copy(), "code_init": (density @ np.linalg.pinv(found)).clip(0)}
    _, learnt, _ = dict_learning(
        density, 2, alpha=SPARSITY, max_iter=10, method="cd", positive_code=True, **start
    )
    assert cost(found) < 1.001 * cost(learnt) and cost(found) < cost(unit(STAINS[0]))


@separating
@given(seed=st.integers(0, 1000))
def test_rounding_the_input_hardly_moves_the_result(kind, seed):
    torch.manual_seed(seed)
    normalizer, images = kind().fit(), tissue((2, 33, 47)) / 255
    assert 255 * distance(normalizer(images.half()), normalizer(images)) < 0.5


def test_vahadane_draws_no_random_numbers():
    image, target = tissue((1, 48, 48))[0], template()
    before = torch.get_rng_state()
    results = [stain.Vahadane().fit(target)(image) for _ in range(2)]
    assert torch.equal(*results) and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("stains", STAINS[::2], ids=["H&E", "H-DAB"])
def test_jitter_along_a_slides_own_stains_keeps_a_pure_stains_colour(stains):
    own = stain.estimate_stains(mixtures(stains))
    pure = (256 * np.exp(-unit(stains)) - 1).T.reshape(3, 1, 2) / 255
    jittered = hpkern.functional.hed_jitter(
        torch.from_numpy(pure), (1.5, 0.6, 1), (0, 0, 0), "beer-lambert", stains=own
    )
    density = -np.log((255 * jittered.numpy()[:, 0].T + 1) / 256)
    np.testing.assert_allclose(density, unit(stains) * [[1.5], [0.6]], atol=0.03)
    assert hpkern.HEDJitter(0.1, stains=own)(mixtures(stains)).shape == (64, 64, 3)


@separating
@pytest.mark.parametrize("per_slide", [False, True], ids=["per image", "per slide"])
@pytest.mark.parametrize("dab", [0, 0.15, 0.5, 1.5])
def test_dab_is_neither_invented_nor_lost(kind, per_slide, dab):
    normalizer = kind().fit(h_dab(1, 96))
    image = tissue((1, 96, 96), OTHER_H_DAB, (1.2, dab))[0]
    result, unchanged = normalizer.fit_source(image if per_slide else None)(
        image, return_blank=True
    )
    before, after = amounts_of(image, OTHER_H_DAB), amounts_of(result, (HAEMATOXYLIN, DAB))
    assert not unchanged and after[:, 1].mean() == pytest.approx(before[:, 1].mean(), 0.1, 0.04)
    assert after[:, 0].mean() < 0.9 * before[:, 0].mean()  # The template's counterstain is weaker.


@separating
def test_h_dab_gets_the_templates_colours(kind):
    torch.manual_seed(0)
    target = h_dab(1, 96)
    torch.manual_seed(0)
    image = tissue((1, 96, 96), OTHER_H_DAB, (1.2, 1))[0]
    assert mean_distance(kind().fit(target)(image), target) < 0.3 * mean_distance(image, target)


@separating
def test_an_h_dab_normaliser_leaves_h_and_e_alone_and_is_saved_as_such(kind):
    fitted, tiles = kind().fit(h_dab(1)), torch.stack([h_dab(0.5), tissue((1, 48, 48))[0]])
    loaded = stain.Normalizer.from_state_dict(fitted.state_dict())
    for normalizer in loaded, pickle.loads(pickle.dumps(fitted)):
        result, unchanged = normalizer(tiles, return_blank=True)
        assert unchanged.tolist() == [False, True] and distance(result, fitted(tiles)) == 0
    with pytest.raises(ValueError, match="source does not look like H-DAB"):
        fitted.fit_source(tiles[1])
    with pytest.raises(ValueError, match="template is H&E, but the source is H-DAB"):
        fitted.fit_source(tiles[0]).fit(template())
    with pytest.raises(ValueError, match="haematoxylin and DAB"):
        kind().fit(h_dab(0))


@separating
def test_real_immunohistochemistry_keeps_its_brown(kind):
    from skimage import color, data

    def brown(image):
        return (image[..., 0] > image[..., 2].astype(int) + 20).mean()

    positive = data.immunohistochemistry()[::2, ::2]
    negative = (255 * color.hed2rgb(color.rgb2hed(positive) * (2, 0, 0))).round().astype(np.uint8)
    normalizer = kind().fit(positive[:128])
    assert brown(normalizer(negative)) == 0
    assert brown(normalizer(positive[128:])) == pytest.approx(brown(positive[128:]), abs=0.05)
