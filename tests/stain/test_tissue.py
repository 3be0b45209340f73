"""Only stained tissue is measured or recoloured, by every method."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hpkern import stain
from hpkern.bench.normalizers import template, tissue
from hpkern.stain.restoration import TemplatePatches
from hpkern.stain.staining import H_AND_E
from hpkern.stain.tissue import judge, sample
from tests.stain.images import blood, distance, flat, glass, h_dab, mean_distance, read_images

MATCHING = [stain.Macenko, stain.Vahadane, stain.Reinhard, stain.LUT]
TINY_NETWORK = functools.partial(stain.Network, width=1, steps=2)
every_method = pytest.mark.parametrize(
    "kind", [*MATCHING, pytest.param(TINY_NETWORK, id="Network")]
)

ARTEFACTS = {
    "unscanned": (0, 0, 0),
    "black ink": (30, 30, 34),
    "green ink": (30, 130, 80),
    "blue ink": (30, 60, 170),
    "navy ink": (20, 25, 140),
    "red ink": (210, 30, 40),
    "yellow ink": (230, 210, 40),
    "blood": (150, 30, 28),
    "grey glass": (200, 200, 200),
    "nearly bright glass": (222, 222, 222),
    "warm glass": (190, 175, 155),
    "greenish glass": (195, 210, 195),
}


@functools.cache
def _fitted_state(kind):
    with torch.random.fork_rng():
        return kind().fit(template()).state_dict()


def fitted(kind):
    return stain.Normalizer.from_state_dict(_fitted_state(kind))


def with_edge(image, colour, width):
    edged = image.clone()
    edged[..., :width] = flat(colour, image.shape[-2], width, noise=1 if any(colour) else 0)
    return edged


def with_alpha(image, transparent_columns):
    """As OpenSlide returns it: what was not scanned is transparent black."""
    rgba = torch.cat([image, torch.full_like(image[..., :1, :, :], 255)], -3)
    rgba[..., :transparent_columns] = 0
    return rgba


@every_method
@pytest.mark.parametrize("per_slide", [False, True], ids=["per image", "per slide"])
def test_an_artefact_is_neither_measured_nor_recoloured(kind, per_slide):
    normalizer, image = fitted(kind), tissue((1, 96, 96))[0]

    def normalize(tile):
        return normalizer.fit_source([tile] if per_slide else None)(tile)

    for width in 2, 20:
        expected = normalize(with_edge(image, (243, 243, 243), width))[..., width:]
        assert mean_distance(expected, image[..., width:]) > 10
        for name, colour in ARTEFACTS.items():
            edged = with_edge(image, colour, width)
            result = normalize(edged)
            assert mean_distance(result[..., width:], expected) < 1.5, name
            assert mean_distance(result[..., :width], edged[..., :width]) < 0.5, name


@pytest.mark.parametrize("kind", MATCHING)
def test_artefacts_do_not_enter_a_template(kind):
    image, expected = tissue((1, 48, 48))[0], fitted(kind)
    tiles = [flat(colour, 128, 128) for colour in ARTEFACTS.values()]
    tiles += [with_edge(template(), colour, 10) for colour in ARTEFACTS.values()]
    assert mean_distance(kind().fit(tiles)(image), expected(image)) < 1.5


def test_a_network_is_not_trained_on_artefacts():
    patches = TemplatePatches(with_edge(template(), (30, 130, 80), 30))
    assert (patches.regions[0][..., :30] == 243).all()


@pytest.mark.parametrize("kind", MATCHING)
@pytest.mark.parametrize(
    "transmitted", [(0.12, 0.5, 0.3), (0.12, 0.24, 0.67)], ids=["green", "blue"]
)
def test_tissue_under_ink_is_not_measured(kind, transmitted):
    image, normalizer = tissue((1, 96, 96))[0], fitted(kind)
    inked = image.clone()
    inked[..., :20] = image[..., :20] * torch.tensor(transmitted).view(3, 1, 1)
    expected = normalizer(with_edge(image, (243, 243, 243), 20))
    assert mean_distance(normalizer(inked)[..., 20:], expected[..., 20:]) < 1.5


@every_method
def test_a_tile_of_one_artefact_is_unchanged_and_flagged(kind):
    tiles = torch.stack([flat(colour, 32, 32) for colour in ARTEFACTS.values()])
    for normalizer in fitted(kind), fitted(kind).fit_source(tissue((1, 48, 48))):
        result, unchanged = normalizer(tiles, return_blank=True)
        assert unchanged.all() and torch.equal(result, tiles)


@every_method
def test_transparent_pixels_are_kept_whatever_their_colour(kind):
    normalizer, image = fitted(kind), tissue((1, 48, 48))[0]
    expected = normalizer(with_edge(image, (255, 255, 255), 10))[..., 10:]
    rgba = with_alpha(image, 10)
    rgba[:3, :20, :10] = torch.tensor([90, 20, 120]).view(3, 1, 1)
    array = rgba.movedim(0, -1).contiguous().numpy()
    result = normalizer(rgba)
    assert distance(result[:3, :, 10:], expected) <= 2
    assert torch.equal(result[..., :10], rgba[..., :10]) and torch.equal(result[3], rgba[3])
    assert distance(255 * normalizer((rgba[None] / 255).requires_grad_())[0], result) <= 1
    assert np.array_equal(normalizer(array), result.movedim(0, -1))
    picture = normalizer(Image.fromarray(array))
    assert picture.mode == "RGBA" and np.array_equal(picture, result.movedim(0, -1))
    assert normalizer(with_alpha(image, 48), return_blank=True)[1]


@pytest.mark.parametrize("kind", MATCHING)
def test_a_fit_takes_rgba_in_any_packaging(kind):
    images = tissue((4, 32, 32))
    expected = kind().fit(images).template
    rgba = with_alpha(images, 0)
    hidden = torch.cat([tissue((1, 32, 32), strengths=(3, 3))[0], torch.zeros(1, 32, 32).byte()])
    masks = torch.zeros(4, 32, 32, dtype=torch.uint8)
    for packaged in rgba, [*rgba, hidden], [images[0], *rgba[1:]], (rgba, masks), (images, masks):
        np.testing.assert_allclose(kind().fit(packaged).template, expected, rtol=1e-5, atol=1e-6)


@every_method
def test_other_stains_come_back_unchanged_and_flagged(kind):
    tiles = torch.stack([tissue((1, 48, 48))[0], h_dab(1), h_dab(0.2), h_dab(0), blood()])
    result, unchanged = fitted(kind)(tiles, return_blank=True)
    assert unchanged.tolist() == [False, True, True, True, True]
    assert torch.equal(result[1:], tiles[1:])
    assert judge(tiles, H_AND_E).foreign.tolist() == [False, True, True, True, True]


@every_method
def test_other_stains_are_refused_as_a_template_or_a_slide(kind):
    takes_h_dab = kind in (stain.Macenko, stain.Vahadane)
    for tile in [blood()] if takes_h_dab else [h_dab(1), h_dab(0), blood()]:
        with pytest.raises(ValueError, match="template does not look like H&E"):
            kind().fit(tile)
    if kind is not TINY_NETWORK:
        with pytest.raises(ValueError, match="source does not look like H&E"):
            fitted(kind).fit_source([*[h_dab(1)] * 9, tissue((1, 48, 48))[0]])


@every_method
def test_pink_blood_is_flagged_but_stroma_of_its_colour_with_a_nucleus_is_not(kind):
    pool = flat((178, 64, 98), 48, 48, noise=8)
    stroma = pool.clone()
    stroma[:, 20:27, 20:27] = flat((70, 30, 80), 7, 7)
    result, unchanged = fitted(kind)(torch.stack([pool, stroma]), return_blank=True)
    assert unchanged.tolist() == [True, False] and torch.equal(result[0], pool)


def test_a_pool_of_blood_beside_a_little_tissue_is_flagged():
    image = tissue((1, 160, 160))[0]
    image[:, 30:] = blood(160)[:, 30:]
    assert fitted(stain.Macenko)(image, return_blank=True)[1]


def test_blood_does_not_turn_a_pooled_eosin_orange():
    bloody = template()
    bloody[:, :20] = blood(128)[:, :20]
    pooled = stain.Macenko().fit([bloody, blood(128), template()]).template
    np.testing.assert_allclose(pooled, fitted(stain.Macenko).template, atol=0.05)


def test_an_orange_eosin_is_refused():
    orange = tissue((1, 96, 96), ((0.62, 0.73, 0.29), (0.15, 0.68, 0.72)))
    with pytest.raises(ValueError, match="eosin is orange"):
        stain.Macenko().fit(orange)


@given(
    haematoxylin=st.floats(0.3, 3),
    eosin=st.floats(0.3, 3),
    lamp=st.floats(0.65, 1),
    warmth=st.floats(-0.04, 0.04),
)
def test_pale_dark_and_dim_tissue_is_tissue(haematoxylin, eosin, lamp, warmth):
    torch.manual_seed(0)
    image = tissue((1, 48, 48), strengths=(haematoxylin, eosin))
    image = (image * lamp * torch.tensor([1 + warmth, 1, 1 - warmth]).view(3, 1, 1)).byte()
    assert not judge(image, H_AND_E).unusable[0]
    is_stained = image[:, 1].flatten() < 170 * lamp
    assert sample(image, H_AND_E).tissue.flatten()[is_stained].mean() > 0.9


def test_a_slides_dim_glass_is_spared_after_saving_and_loading():
    slide = tissue((1, 48, 48))[0]
    slide[:, :10] = flat((215, 215, 215), 10, 48, noise=0)
    state = fitted(stain.Reinhard).fit_source(slide).state_dict()
    assert torch.equal(stain.Normalizer.from_state_dict(state)(slide)[:, :10], slide[:, :10])


@pytest.mark.parametrize("kind", MATCHING)
def test_no_tile_of_a_slide_is_left_out_for_being_pale_or_lacking_eosin(kind):
    nuclei = glass(3, 48, 48)
    nuclei[:, :8, :8] = flat((90, 85, 160), 8, 8)
    tiles = [tissue((1, 48, 48))[0], nuclei, h_dab(0), flat((235, 215, 230), 48, 48), blood()]
    normalizer = fitted(kind).fit_source(tiles[0])
    assert distance(torch.cat([*map(normalizer, tiles)], 2), normalizer(torch.cat(tiles, 2))) <= 1


def test_real_h_and_e_is_never_foreign_and_its_nuclei_are_tissue(real_data):
    patterns = "kather2016/tiles/0[1-46]*/*[05].*", "breakhis/*/*/*", "glas/images/*/*0.jpg"
    monuseg = read_images(real_data, "monuseg/images/*")
    images = [image for pattern in patterns for image in read_images(real_data, pattern)]
    assert len(images) > 60
    assert not any(judge(image[None], H_AND_E).unusable[0] for image in images + monuseg)
    for image, mask in zip(monuseg, read_images(real_data, "monuseg/masks/*"), strict=True):
        is_nucleus = ((mask[0] > 0) & (image[1] < 180)).flatten()
        assert sample(image[None], H_AND_E).tissue.flatten()[is_nucleus].mean() > 0.95


def test_real_endoscopy_and_immunohistochemistry_are_foreign(real_data):
    from skimage import data

    dab = torch.from_numpy(data.immunohistochemistry()).movedim(-1, 0)
    images = [*read_images(real_data, "kvasir_seg/images/*0.jpg"), dab, *dab.split(128, 2)]
    assert len(images) > 6 and all(judge(image[None], H_AND_E).foreign[0] for image in images)


@pytest.mark.parametrize("kind", MATCHING)
def test_real_tissue_hardly_moves_beside_an_artefact(kind, real_data):
    images = read_images(real_data, "monuseg/images/*")
    normalizer = kind().fit(images[0])
    for image, colour in zip(images[1::2], ARTEFACTS.values(), strict=False):
        result, expected = (normalizer(with_edge(image, x, 8)) for x in (colour, (255, 255, 255)))
        assert mean_distance(result[..., 8:], expected[..., 8:]) < 3
