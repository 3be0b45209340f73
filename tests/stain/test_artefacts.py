"""Translucent ink and tinted glass, which colour alone cannot tell from tissue."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpkern import stain
from hpkern.bench.normalizers import tissue
from hpkern.stain import grid
from hpkern.stain.ink import find_ink, find_marker
from hpkern.stain.restoration import TemplatePatches
from hpkern.stain.strokes import find_strokes
from tests.stain.images import distance, flat, glass, mean_distance, read_images
from tests.stain.test_tissue import MATCHING, every_method, fitted, with_edge

INKS = {"black": (0.4, 0.4, 0.4), "blue": (0.3, 0.4, 0.85), "red": (0.9, 0.35, 0.35)}
STAIN_LIKE_INKS = {"purple": (0.5, 0.25, 0.7), "blue": (0.55, 0.65, 0.92), "red": (0.95, 0.6, 0.6)}
PINK = (212, 190, 205)


def strokes(side):
    y, x = torch.meshgrid(*[torch.arange(side) / side] * 2, indexing="ij")
    ring = (torch.hypot(x, y) - 0.8).abs() < 0.09
    return {"band": x > 0.8, "sliver": y < 0.025, "ring": ring}


def inked(image, where, transmitted):
    return torch.where(where, (image * torch.tensor(transmitted).view(3, 1, 1)).byte(), image)


def ink_in(image):
    return find_ink(image, grid.grid_of(image))


@every_method
def test_ink_over_tissue_is_neither_measured_nor_recoloured(kind):
    normalizer, image = fitted(kind), tissue((1, 160, 160))[0]
    for shape, where in strokes(160).items():
        expected = normalizer(image.masked_fill(where, 243))
        for name, transmitted in INKS.items():
            marked = inked(image, where, transmitted)
            result = normalizer(marked)
            assert mean_distance(result[:, ~where], expected[:, ~where]) < 3, (shape, name)
            assert mean_distance(result[:, where], marked[:, where]) < 1, (shape, name)
    assert distance(255 * normalizer(marked / 255), result) <= 1


@pytest.mark.parametrize("kind", MATCHING)
@pytest.mark.parametrize("transmitted", INKS.values(), ids=INKS)
def test_ink_does_not_enter_a_slides_fit_even_where_it_covers_whole_tiles(kind, transmitted):
    tiles, everywhere = tissue((3, 128, 128)), torch.tensor(True)
    expected = fitted(kind).fit_source(tiles[2])(tiles[2])
    marked = [inked(tiles[0], everywhere, transmitted)]
    marked += [inked(tiles[1], strokes(128)["ring"], transmitted), tiles[2]]
    assert mean_distance(fitted(kind).fit_source(marked)(tiles[2]), expected) < 3


@pytest.mark.parametrize("kind", MATCHING)
@pytest.mark.parametrize("name", ["black", "blue"])
def test_a_slides_map_spares_ink_even_where_it_covers_whole_tiles(kind, name):
    tiles, where = tissue((2, 160, 160)), torch.ones(2, 1, 160, 160, dtype=torch.bool)
    where[0] = strokes(160)["ring"]
    marked = inked(tiles, where, INKS[name])
    state = fitted(kind).fit_source(marked).state_dict()
    result = stain.Normalizer.from_state_dict(state)(marked)
    assert mean_distance(result * where, marked * where) < 0.1
    assert mean_distance(result[0] * ~where[0], marked[0] * ~where[0]) > 5


def textured_tissue():
    """Its nuclei are small beside a stroke, as in a real tile."""
    return tissue((9, 56, 56)).view(3, 3, 3, 56, 56).permute(2, 0, 3, 1, 4).reshape(3, 168, 168)


@pytest.mark.parametrize("kind", MATCHING)
@pytest.mark.parametrize("transmitted", STAIN_LIKE_INKS.values(), ids=STAIN_LIKE_INKS)
def test_a_stroke_in_the_colours_of_stains_is_neither_measured_nor_recoloured(kind, transmitted):
    normalizer, image, where = fitted(kind), textured_tissue(), strokes(168)["band"]
    marked = inked(image, where, transmitted)
    result, expected = normalizer(marked), normalizer(image.masked_fill(where, 243))
    assert mean_distance(result[:, ~where], expected[:, ~where]) < 3
    assert mean_distance(result[:, where], marked[:, where]) < 1


@pytest.mark.parametrize("kind", MATCHING)
def test_a_slides_map_spares_a_red_stroke(kind):
    where = strokes(168)["band"]
    marked = inked(textured_tissue(), where, INKS["red"])
    assert mean_distance(fitted(kind).fit_source(marked)(marked)[:, where], marked[:, where]) < 0.1


@pytest.mark.parametrize("kind", MATCHING)
def test_purple_ink_on_a_slides_glass_and_tissue_is_neither_measured_nor_recoloured(kind):
    image, where = textured_tissue(), torch.ones(3, 1, 168, 168, dtype=torch.bool)
    where[0], where[1] = strokes(168)["band"], strokes(168)["ring"]
    tiles = torch.cat([image[None], glass(2, 3, 168, 168)])
    marked = inked(tiles, where, STAIN_LIKE_INKS["purple"])
    result = fitted(kind).fit_source(marked)(marked)
    expected = fitted(kind).fit_source(tiles.masked_fill(where, 243))(tiles)
    assert mean_distance(result * where, marked * where) < 0.1
    assert mean_distance(result[0] * ~where[0], expected[0] * ~where[0]) < 3
    with pytest.raises(ValueError, match="the source has no tissue"):
        fitted(kind).fit_source(marked[1:])


def test_the_narrow_tips_of_a_slanting_stroke_are_ink():
    where = torch.arange(256)[:, None] + torch.arange(256) < 115
    assert ink_in(inked(flat((200, 130, 180), 256, 256, 5), where, INKS["black"]))[0, where].all()


@pytest.mark.parametrize("colour", [(170, 170, 170), (225, 215, 180)])
def test_dim_glass_beside_dense_tissue_is_not_ink(colour):
    assert ink_in(with_edge(tissue((1, 160, 160), strengths=(3, 2))[0], colour, 24)) is None


def test_a_network_is_not_trained_on_translucent_ink():
    where = strokes(160)["band"]
    [region] = TemplatePatches(inked(tissue((1, 160, 160))[0], where, INKS["black"])).regions
    assert (region[:, where] == 243).float().mean() > 0.99


@given(
    haematoxylin=st.floats(0.5, 4),
    eosin=st.floats(0.5, 4),
    side=st.sampled_from([64, 100, 200]),
    fall_off=st.floats(0, 0.4),
)
def test_dense_tissue_and_uneven_light_are_not_ink(haematoxylin, eosin, side, fall_off):
    torch.manual_seed(side)
    image = tissue((1, side, side), strengths=(haematoxylin, eosin))[0]
    assert ink_in((image * (1 - fall_off * torch.linspace(0, 1, side) ** 2)).byte()) is None


@given(seed=st.integers(0, 1000), share=st.floats(0, 1))
def test_regions_are_scipys(seed, share):
    from scipy import ndimage

    mask = np.random.default_rng(seed).random((grid.SIDE, grid.SIDE)) < share
    expected, count = ndimage.label(mask, np.ones((3, 3)))
    found = grid.regions(mask)
    assert not found[~mask].any()
    assert len({*found[mask]}) == len({*zip(found[mask], expected[mask], strict=True)}) == count


@every_method
def test_pink_glass_is_neither_measured_nor_recoloured(kind):
    image = (tissue((1, 96, 96))[0] * torch.tensor(PINK).view(3, 1, 1) / 240).byte()
    normalizer, edged = fitted(kind), with_edge(image, PINK, 30)
    result, unchanged = normalizer(torch.stack([edged, flat(PINK, 96, 96)]), return_blank=True)
    assert unchanged.tolist() == [False, True]
    assert mean_distance(result[0, ..., :30], edged[..., :30]) < 0.1
    with_more_glass = normalizer(torch.cat([flat(PINK, 96, 96), edged], 2))
    assert mean_distance(result[0], with_more_glass[..., 96:]) < 3 < mean_distance(result[0], edged)


@every_method
def test_a_small_corner_of_lilac_glass_is_neither_measured_nor_recoloured(kind):
    normalizer, image = fitted(kind), tissue((1, 128, 128))[0]
    where = torch.arange(128)[:, None] + torch.arange(128) < 48
    marked = torch.where(where, flat((205, 190, 215), 128, 128), image)
    result, expected = normalizer(marked), normalizer(image.masked_fill(where, 243))
    assert mean_distance(result[:, ~where], expected[:, ~where]) < 3
    assert mean_distance(result[:, where], marked[:, where]) < 0.1


@pytest.mark.parametrize("kind", MATCHING)
def test_a_slides_pink_glass_is_spared_wherever_the_tiles_are_cut(kind):
    slide = with_edge(tissue((1, 64, 192))[0], PINK, 70)
    state = fitted(kind).fit_source(iter(slide.split(64, 2))).state_dict()
    normalizer = stain.Normalizer.from_state_dict(state)
    result = normalizer(slide)
    assert mean_distance(result[..., :70], slide[..., :70]) < 0.1 < mean_distance(result, slide)
    assert torch.equal(torch.cat([normalizer(each) for each in slide.split(48, 2)], 2), result)


def test_real_tissue_that_ends_in_a_straight_line_is_not_taken_for_ink(real_data):
    images = read_images(real_data, "kather2016/tiles/0[124]*/*")[::3]
    for image, other in zip(images, images[::-1], strict=True):
        for beside in other, glass(*other.shape):
            points = grid.grid_of(torch.where(torch.arange(150) < 50, image, beside))
            assert not [*find_strokes(points, grid.dilated(points, 2), np.full(3, 245), 1)]


def test_real_dense_tissue_is_not_taken_for_ink(real_data):
    patterns = "monuseg/images/*", "kather2016/tiles/0[14]*/*", "breakhis/benign/*/*-40-*"
    images = [image for pattern in patterns for image in read_images(real_data, pattern)]
    assert len(images) > 180 and not any(ink_in(image) is not None for image in images)
    blood = read_images(real_data, "kather2016/tiles/05*/*")
    assert all(find_marker(image, np.full(3, 250)) is None for image in blood)


@pytest.mark.parametrize("kind", MATCHING)
def test_real_tissue_hardly_moves_beside_translucent_ink(kind, real_data):
    template, *images = read_images(real_data, "monuseg/images/*")
    normalizer, where = kind().fit(template), strokes(384)["ring"]
    inks = [*INKS.values(), STAIN_LIKE_INKS["purple"]]
    for image, transmitted in zip(images[::8], inks, strict=True):
        expected = normalizer(image.masked_fill(where, 243))[:, ~where]
        assert mean_distance(normalizer(inked(image, where, transmitted))[:, ~where], expected) < 3
