"""The augmentation groups: what they take, and what they draw."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import hpkern
from hpkern.stain import GROUPS, augmentation
from tests.stain.images import seeded

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def quadrant(height, width):
    """A mask that no turn or flip leaves alone."""
    mask = torch.zeros(height, width, dtype=torch.int64)
    mask[: height // 2, : width // 3] = 1
    return mask


@pytest.mark.parametrize("name", GROUPS)
@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.bfloat16])
def test_draws_per_image_and_keeps_dtype_layout_and_device(name, dtype, where):
    image = (torch.rand(3, 24, 24) * (255 if dtype == torch.uint8 else 1)).to(where, dtype)
    for layout in (torch.contiguous_format, torch.channels_last):
        images = image.expand(6, -1, -1, -1).contiguous(memory_format=layout)
        result = seeded(augmentation(name), images)
        assert (result.dtype, result.device, result.stride()) == (
            dtype,
            image.device,
            images.stride(),
        )
        assert len(result.float().unique(dim=0)) >= (3 if name == "basic" else 6)
        assert result.min() >= 0 and result.max() <= (255 if dtype == torch.uint8 else 1)
        assert torch.equal(seeded(augmentation(name), images), result)
        assert (images == image).all()


@pytest.mark.parametrize("name", GROUPS)
def test_no_image_depends_on_its_batch_mates(name):
    images = torch.rand(3, 3, 16, 16)
    expected = seeded(augmentation(name), images)[1:]
    images[0] = 1
    assert torch.equal(seeded(augmentation(name), images)[1:], expected)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(("width", "turns"), [(4, (0, 1, 2, 3)), (5, (0, 2))])
def test_basic_draws_turns_and_flips_uniformly(width, turns, where):
    image = torch.rand(3, 4, width, device=where)
    expected = torch.stack(
        [each.rot90(k, (1, 2)) for k in turns for each in (image, image.flip(1))]
    )
    seen, counts = augmentation("basic")(image.expand(1600, -1, -1, -1)).unique(
        dim=0, return_counts=True
    )
    assert torch.equal(seen, expected.unique(dim=0))
    assert counts.tolist() == pytest.approx([1600 / len(seen)] * len(seen), rel=0.25)


@pytest.mark.parametrize("name", ["basic", "bc"])
@pytest.mark.parametrize("dtype", ["uint16", "int32", "uint32", "float32"])
def test_instance_ids_survive(name, dtype):
    masks = quadrant(24, 24).numpy().astype(dtype)[None].repeat(8, 0) * 65535
    _, moved = augmentation(name)(np.zeros((8, 24, 24, 3), np.uint8), masks)
    assert moved.dtype == dtype and np.unique(moved).tolist() == [0, 65535]


def test_a_big_endian_mask():
    image, mask = np.zeros((24, 24, 3), np.uint8), quadrant(24, 24).numpy() * 300
    _, moved = augmentation("bc")(image, Image.fromarray(mask.astype(">u2")))
    assert np.unique(moved).tolist() == [0, 300]


@pytest.mark.parametrize("name", ["basic", "bc"])
def test_lone_oblong_images_keep_their_shape_and_so_collate(name):
    sample = torch.rand(3, 6, 9), quadrant(6, 9)
    images, masks = torch.utils.data.default_collate(
        [augmentation(name)(sample) for _ in range(30)]
    )
    assert images.shape == (30, 3, 6, 9) and len(masks.unique(dim=0)) >= 4


@pytest.mark.parametrize("name", ["basic", "hed-light"])
def test_alpha_moves_with_its_image_and_transparent_pixels_keep_their_values(name):
    opaque = 255 * quadrant(24, 24).byte()
    rgb = torch.randint(256, (8, 3, 24, 24), dtype=torch.uint8)
    rgba = torch.cat([rgb, opaque.expand(8, 1, -1, -1)], 1) * (opaque > 0)
    result, mask = seeded(augmentation(name), rgba, opaque.expand(8, -1, -1))
    on_white = seeded(augmentation(name), rgb.masked_fill(opaque == 0, 255))
    assert torch.equal(result[:, 3], mask) and not torch.equal(mask[0], mask[1])
    assert torch.equal(result[:, :3], on_white * (mask[:, None] > 0))


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("name", ["basic", "morphology", "hsv-strong"])
@pytest.mark.parametrize("shape", [(8, 48, 48), (3, 40, 64), (3, 260, 260)])
def test_masks_move_with_their_images(name, shape, where):
    labels = quadrant(*shape[1:]).expand(shape).to(where)
    large_ids = labels * (2**40 + 1)
    images, masks, classes = augmentation(name)(
        labels[:, None].expand(-1, 3, -1, -1).float(), large_ids, torch.eye(shape[0])
    )
    assert masks.shape == shape and masks.unique().tolist() == [0, 2**40 + 1]
    assert not torch.equal(masks, large_ids) and torch.equal(classes, torch.eye(shape[0]))
    for grey, mask in zip(images.mean(1), masks, strict=True):
        assert ((grey > (grey.min() + grey.max()) / 2) == (mask > 0)).float().mean() > 0.99


@pytest.mark.parametrize("name", ["basic", "hed-light"])
def test_masks_of_every_kind(name):
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    from torchvision.transforms import v2

    transform, image, mask = augmentation(name), torch.rand(3, 20, 30), quadrant(20, 30).byte()
    _, expected = seeded(transform, image, mask)
    array = (255 * image).byte().movedim(0, -1).numpy()
    assert not torch.equal(expected, mask)

    pair = seeded(
        v2.Compose([transform]), tv_tensors.Image(image), tv_tensors.Mask(mask.expand(3, -1, -1))
    )
    assert list(map(type, pair)) == [tv_tensors.Image, tv_tensors.Mask]
    assert (pair[1] == expected).all()

    sample = seeded(transform, {"mask": mask.bool().numpy()[..., None], "image": array, "id": 7})
    np.testing.assert_array_equal(sample["mask"], expected.bool().numpy()[..., None], strict=True)

    indexed = Image.fromarray(mask.numpy())
    indexed.putpalette([0, 0, 0, 200, 10, 10])
    picture, moved = seeded(transform, Image.fromarray(array), indexed)
    assert (picture.mode, moved.mode, moved.getpalette()) == ("RGB", "P", indexed.getpalette())
    np.testing.assert_array_equal(moved, expected)

    boxes = tv_tensors.BoundingBoxes([[0, 0, 4, 4]], format="XYXY", canvas_size=(20, 30))
    with pytest.raises(TypeError, match="got BoundingBoxes"):
        transform(image, boxes)


@pytest.mark.parametrize("name", ["basic", "hed-light"])
def test_a_monai_tensor_gives_the_same_result(name):
    MetaTensor = pytest.importorskip("monai.data").MetaTensor
    image = torch.rand(3, 20, 20)
    result = seeded(augmentation(name), MetaTensor(image))
    assert type(result) is MetaTensor and torch.equal(result, seeded(augmentation(name), image))


@given(count=st.integers(0, 3), height=st.integers(1, 9), width=st.integers(1, 9))
def test_any_size(count, height, width):
    images, masks = torch.rand(count, 3, height, width), torch.ones(count, height, width).bool()
    for name in ("basic", "hed-strong"):
        result, moved = augmentation(name)(images, masks)
        assert result.shape == images.shape and result.isfinite().all()
        assert torch.equal(moved, masks)


@pytest.mark.parametrize("name", GROUPS)
def test_which_steps_each_group_has(name, monkeypatch):
    resamplings, sample = [], torch.nn.functional.grid_sample
    monkeypatch.setattr(
        torch.nn.functional, "grid_sample", lambda *a, **k: resamplings.append(1) or sample(*a, **k)
    )
    colour = torch.tensor([0.55, 0.35, 0.45]).view(3, 1, 1)
    with hpkern.use_backend("reference"):
        result = augmentation(name)(colour.expand(128, 3, 32, 32))  # in one part
    red, green, blue = result.mean((2, 3)).T
    change_of_hue = (red + green - 2 * blue).std()  # brightness and contrast keep this at zero
    assert len(resamplings) == (name != "basic")
    assert (result.std((2, 3)).max() > 0.05) == (name != "basic")
    assert (red.std() > 0.05) == (name not in ("basic", "morphology"))
    assert (change_of_hue > 0.02) == ("-" in name)


@pytest.mark.parametrize("space", ["hsv", "hed"])
def test_strong_is_stronger_than_light(space):
    images = torch.tensor([0.55, 0.35, 0.45]).view(3, 1, 1).expand(200, 3, 8, 8)
    light, strong = (augmentation(f"{space}-{each}")(images) for each in ("light", "strong"))
    assert strong.mean((2, 3)).diff().std(0)[0] > 2 * light.mean((2, 3)).diff().std(0)[0]


def test_the_hed_presets_do_not_tint_glass():
    means = augmentation("hed-strong")(torch.full((50, 3, 32, 32), 0.95)).mean((2, 3))
    assert means.std(1).max() < 0.01


def test_gradients_and_autocast():
    images = torch.rand(2, 3, 16, 16, requires_grad=True)
    result = seeded(augmentation("hed-light"), images)
    result.sum().backward()
    assert images.grad.isfinite().all() and images.grad.any()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(seeded(augmentation("hed-light"), images), result)
    with torch.no_grad():
        assert (seeded(augmentation("hed-light"), images) - result).abs().max() < 2e-4


def test_compiles_to_one_graph():
    images, masks = torch.rand(2, 3, 16, 16), quadrant(16, 16).expand(2, -1, -1)
    transform = augmentation("hed-light")
    result, moved = seeded(torch.compile(transform, fullgraph=True, backend="eager"), images, masks)
    expected, wanted = seeded(transform, images, masks)
    assert torch.equal(moved, wanted) and (result - expected).abs().mean() < 0.1  # but for noise


@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_a_back_end_without_these_kernels_raises(name):
    with hpkern.use_backend(name), pytest.raises(RuntimeError, match=f"augment has no '{name}'"):
        augmentation("basic")(torch.rand(3, 8, 8))


def test_refuses():
    with pytest.raises(ValueError, match=r"one of \('basic', .*got 'hed'"):
        augmentation("hed")
    with pytest.raises(ValueError, match="divide"):
        augmentation("morphology")(255 * torch.rand(3, 8, 8))
    with pytest.raises(ValueError, match=r"mask must match.*got \(4, 4\)"):
        augmentation("basic")(torch.rand(3, 8, 8), torch.zeros(4, 4))
    with pytest.raises(ValueError, match=r"mask must match.*got \(8, 8\)"):
        augmentation("basic")(torch.rand(2, 3, 8, 8), torch.zeros(8, 8))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_the_largest_mask_ids_are_kept(dtype):
    largest = np.iinfo(dtype).max
    mask = largest - quadrant(24, 24).numpy().astype(dtype)
    _, moved = augmentation("morphology")(np.zeros((24, 24, 3), np.uint8), mask)
    assert np.unique(moved).tolist() == [largest - 1, largest]


def test_an_image_too_long_to_warp():
    with pytest.raises(ValueError, match=r"at most 16384 pixels .* got \(2, 100000\)"):
        augmentation("bc")(torch.zeros(3, 2, 100_000))
