import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpkern.recipes.stain_study.patches import (
    ANYWHERE,
    ImageStore,
    Patches,
    grid_corners,
    mask_corners,
)

SIDES = st.integers(8, 60)


@given(st.lists(st.tuples(SIDES, SIDES), min_size=1, max_size=4))
def test_patches_are_cut_from_images_of_any_sizes(shapes):
    random = np.random.default_rng(0)
    images = [random.integers(256, size=(*shape, 3), dtype=np.uint8) for shape in shapes]
    store = ImageStore(iter(images))
    places = np.array([(i, h - 8, (w - 8) // 2, 7) for i, (h, w) in enumerate(shapes)])
    for (index, top, left, _), (patch, label) in zip(
        places, Patches(store, places, 8), strict=True
    ):
        assert np.array_equal(store.read(index).permute(1, 2, 0), images[index])
        assert np.array_equal(patch.permute(1, 2, 0), images[index][top:, left : left + 8])
        assert label == 7


def test_a_patch_of_a_very_wide_image():
    image = np.random.default_rng(0).integers(256, size=(9, 5000, 3), dtype=np.uint8)
    patch = ImageStore([image[:2, :5], image]).patch(1, 3, 4321, 6)
    assert np.array_equal(patch.permute(1, 2, 0), image[3:, 4321:4327])


def test_a_random_patch_reaches_every_place_and_follows_the_seed():
    store = ImageStore([np.arange(3 * 4 * 3, dtype=np.uint8).reshape(3, 4, 3)])
    patches = Patches(store, np.array([[0, ANYWHERE, ANYWHERE, 0]]), 2)
    corners = [int(patches[0][0][0, 0, 0]) // 3 for _ in range(100)]
    assert set(corners) == {0, 1, 2, 4, 5, 6}
    torch.manual_seed(0)
    assert corners == [int(patches[0][0][0, 0, 0]) // 3 for _ in range(100)]


@given(SIDES, SIDES, st.integers(3, 8), st.integers(1, 50))
def test_a_grid_stays_inside_without_overlap(height, width, size, most):
    corners = grid_corners((height, width), size, most)
    cover = np.zeros((height, width), int)
    for top, left in corners:
        cover[top : top + size, left : left + size] += 1
    assert 1 <= len(corners) <= most and corners.min() >= 0
    assert cover.max() == 1 and cover.sum() == len(corners) * size**2


@given(SIDES, SIDES, st.integers(3, 8), st.integers(2, 50))
def test_mask_patches_are_balanced_and_labelled_by_their_centres(height, width, size, most):
    random = np.random.default_rng(0)
    mask = random.random((height, width)) < 0.1
    top, left, label = mask_corners(mask, size, most, random).T
    assert np.array_equal(mask[top + size // 2, left + size // 2], label)
    assert top.max() + size <= height and left.max() + size <= width
    assert len({*zip(top, left, strict=True)}) == len(top)
    inside = np.lib.stride_tricks.sliding_window_view(mask, (size, size))[..., size // 2, size // 2]
    for value in False, True:
        assert (label == value).sum() == min(most // 2, (inside == value).sum())
