"""HEDJitter and HSVJitter: what they take, what they draw, and the pipelines they work in."""

import math
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import hpkern
from hpkern import functional as HF
from hpkern.data.images import read_image
from tests.native_build import ROOT
from tests.stain.images import seeded

both = pytest.mark.parametrize("module", [hpkern.HEDJitter, hpkern.HSVJitter])


def tile(*shape):
    return torch.randint(60, 200, shape or (3, 12, 16), dtype=torch.uint8)


@both
def test_every_kind_of_input_gives_the_same_colours_in_its_own_type(module):
    jitter, image = module(), tile()
    expected = seeded(jitter, image)
    assert (expected.dtype, expected.shape) == (torch.uint8, image.shape)
    assert not torch.equal(expected, image)
    assert torch.equal(seeded(jitter, image[None]), expected[None])
    assert (255 * seeded(jitter, image / 255) - expected).abs().max() < 0.501

    array, wanted = (each.movedim(0, -1).contiguous().numpy() for each in (image, expected))
    from_bgr = array[..., ::-1].copy()[..., ::-1]
    read_only = np.broadcast_to(array, array.shape)
    for each in (array, from_bgr, read_only):
        result = seeded(jitter, each)
        np.testing.assert_array_equal(result, wanted, strict=True)
        assert result.flags.c_contiguous
    np.testing.assert_array_equal(seeded(jitter, array[None]), wanted[None])
    assert seeded(jitter, array / 255).dtype == np.float64
    assert seeded(jitter, Image.fromarray(array)) == Image.fromarray(wanted)


@both
def test_standardises(module):
    image = Image.fromarray(tile(12, 16, 3).numpy())
    plain = np.asarray(seeded(module(), image))
    jitter = module(mean=torch.full((3,), 0.5), std=0.25)
    np.testing.assert_allclose(
        seeded(jitter, np.asarray(image)), (plain / 255 - 0.5) * 4, atol=0.008
    )
    assert seeded(jitter, image).shape == (3, 12, 16)


@both
def test_alpha_and_transparent_pixels_are_kept(module):
    image = tile(4, 12, 16)
    image[3], image[3, :, :5] = 200, 0
    on_white = image[:3].masked_fill(image[3] == 0, 255)
    result = seeded(module(), image)
    assert torch.equal(result[:3, :, 5:], seeded(module(), on_white)[..., 5:])
    assert torch.equal(result[..., :5], image[..., :5]) and torch.equal(result[3], image[3])
    picture = seeded(module(), Image.fromarray(image.movedim(0, -1).numpy()))
    assert picture.mode == "RGBA" and np.array_equal(picture, result.movedim(0, -1))
    assert (255 * seeded(module(dtype=torch.float32), image) - result).abs().max() < 0.501
    assert torch.equal(seeded(module(mean=0.5), image), seeded(module(mean=0.5), on_white))


def test_hed_draws_are_six_independent_uniforms_per_image():
    two_colours = torch.tensor([[0.35, 0.5], [0.5, 0.42], [0.45, 0.55]]).double()[:, None]
    before = HF.separate_stains(two_colours)[:, 0]
    after = HF.separate_stains(hpkern.HEDJitter(0.02)(two_colours.expand(4000, 3, 1, 2)))[:, :, 0]
    alpha = after.diff()[..., 0] / before.diff()[..., 0]
    draws = torch.cat([alpha - 1, after[..., 0] - alpha * before[:, 0]], dim=1) / 0.02
    assert draws.abs().amax(0).tolist() == pytest.approx([1] * 6, abs=0.01)
    torch.testing.assert_close(draws.T.cov(), torch.eye(6).double() / 3, atol=0.03, rtol=0)


def test_hsv_draws_cover_their_ranges():
    colour = torch.tensor([0.8, 0.4, 0.4]).view(3, 1, 1)  # hue 0, saturation 0.5
    red, green, blue = hpkern.HSVJitter(0.1, 0.4)(colour.expand(4000, 3, 1, 1)).flatten(1).T
    chroma = red - torch.minimum(green, blue)
    hue, saturation = (green - blue) / chroma / 6, chroma / red
    assert [hue.min(), hue.max()] == pytest.approx([-0.1, 0.1], abs=0.002)
    assert [saturation.min(), saturation.max()] == pytest.approx([0.3, 0.6], abs=0.002)


def test_zero_strength_is_the_identity():
    image = tile()
    assert torch.equal(hpkern.HEDJitter(0)(image), image)
    assert torch.equal(hpkern.HSVJitter(0, 0)(image), image)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.float16])
def test_cutoff_spares_glass_and_ink_but_not_their_batch_mates(dtype):
    images = tile(4, 3, 400, 400)
    images[0], images[2] = 243, 30
    images = images if dtype == torch.uint8 else (images / 255).to(dtype)
    result = seeded(hpkern.HEDJitter(0.2, cutoff=(0.15, 0.85)), images)
    assert torch.equal(result[::2], images[::2])
    assert torch.equal(result[1::2], seeded(hpkern.HEDJitter(0.2), images)[1::2])


@pytest.mark.parametrize(
    "transform",
    [hpkern.HEDJitter(), hpkern.HSVJitter(), hpkern.stain.augmentation("hed-light")],
    ids=["hed", "hsv", "group"],
)
def test_two_workers_over_two_epochs_draw_eight_times_and_repeat_by_seed(transform):
    image = tile(3, 300, 300)
    transform(image)  # the parent's threads must not hang its children

    def two_epochs():
        loader = DataLoader(
            [image] * 4,
            None,
            num_workers=2,
            collate_fn=transform,
            timeout=60,
            multiprocessing_context="fork",
        )
        return [each.numpy().tobytes() for _ in range(2) for each in loader]

    first = seeded(two_epochs)
    assert len(set(first)) == 8
    assert seeded(two_epochs) == first


@both
def test_pickles_and_compiles(module):
    jitter, images = module(mean=0.5, std=0.5), tile(2, 3, 8, 8)
    expected = seeded(jitter, images)
    assert torch.equal(seeded(pickle.loads(pickle.dumps(jitter)), images), expected)
    compiled = torch.compile(jitter, fullgraph=True, backend="eager")
    assert torch.equal(seeded(compiled, images), expected)


@both
def test_in_torchvision_colour_leaves_the_mask_alone(module):
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    from torchvision.transforms import v2

    image, mask = tv_tensors.Image(tile()), tv_tensors.Mask(tile())
    pipeline = v2.Compose(
        [
            v2.RandomHorizontalFlip(1),
            v2.RandomApply([module()], 1),
            v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True),
        ]
    )
    new_image, target = pipeline(image, {"mask": mask, "label": 3})
    assert type(new_image) is tv_tensors.Image and type(target["mask"]) is tv_tensors.Mask
    assert 0.001 < (new_image - image.flip(-1) / 255).abs().mean() < 0.2
    assert torch.equal(target["mask"], mask.flip(-1)) and target["label"] == 3


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_in_albumentations(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    A = pytest.importorskip("albumentations")

    class HEDJitter(A.ImageOnlyTransform):
        def apply(self, image, **_):
            return hpkern.HEDJitter(0.05)(image)

    image, mask = tile(12, 16, 3).numpy(), tile(12, 16).numpy()
    result = seeded(A.Compose([A.HorizontalFlip(p=1), HEDJitter(p=1)]), image=image, mask=mask)
    np.testing.assert_array_equal(result["image"], seeded(hpkern.HEDJitter(), image[:, ::-1]))
    np.testing.assert_array_equal(result["mask"], mask[:, ::-1])


def test_in_monai(tmp_path):
    T = pytest.importorskip("monai.transforms")
    image = tile(12, 16, 3).numpy()
    Image.fromarray(image).save(tmp_path / "tile.png")
    pipeline = T.Compose(
        [
            T.LoadImaged("image", ensure_channel_first=True, dtype=np.uint8),
            T.RandLambdad("image", hpkern.HEDJitter(0.05), prob=1),
        ]
    )
    result = seeded(pipeline, {"image": tmp_path / "tile.png"})["image"]
    assert result.meta["filename_or_obj"].endswith("tile.png")
    np.testing.assert_array_equal(result.numpy().T, seeded(hpkern.HEDJitter(), image))


def test_needs_neither_torchvision_nor_pillow():
    script = (
        "import sys, torch, hpkern; hpkern.stain.augmentation('hed-light')(torch.rand(3, 8, 8));"
        "assert not {'torchvision', 'PIL', 'torch._dynamo'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hpkern.HEDJitter(-0.1), "sigma must be.*got -0.1"),
        (lambda: hpkern.HEDJitter(math.nan), "sigma must be.*got nan"),
        (lambda: hpkern.HEDJitter((0.1, 0.2)), "sigma must be one"),
        (lambda: hpkern.HEDJitter(density="od"), "density must be"),
        (lambda: hpkern.HEDJitter(cutoff=(38, 217)), "cutoff must be"),
        (lambda: hpkern.HEDJitter(cutoff=0.2), "cutoff must be.*got 0.2"),
        (lambda: hpkern.HEDJitter()(tile(2, 2, 3, 8, 8)), "flatten the leading axes"),
        (lambda: hpkern.HEDJitter(dtype=torch.bfloat16)(tile(8, 8, 3).numpy()), "NumPy has no"),
        (lambda: hpkern.HSVJitter(20), "hue must be.*from 0 to 1, got 20"),
        (lambda: hpkern.HEDJitter()(Image.new("P", (4, 4))), r"'P'.*convert\(\"RGBA\"\)"),
        (lambda: hpkern.HEDJitter()(np.zeros((3, 8, 8), np.uint8)), "as a tensor"),
        (lambda: hpkern.HEDJitter()(np.full((8, 8, 3), 200.0)), "divide"),
        (lambda: hpkern.HEDJitter()(np.zeros((8, 8, 3), np.uint16)), "got torch.uint16"),
        (lambda: hpkern.HSVJitter()(tile(1, 8, 8)), "three channels"),
        (lambda: hpkern.HEDJitter()([tile(), tile()]), "one image or batch, got 2"),
        (lambda: hpkern.HEDJitter()("tile.png"), r"expected an image.*\['str'\]"),
    ],
)
def test_refuses(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.gpu
@both
def test_on_a_gpu_only_the_first_batch_is_waited_for(module):
    images = torch.rand(4, 3, 16, 16, device="cuda")
    jitter = module()
    with pytest.raises(ValueError, match="divide"):
        jitter(255 * images)
    assert jitter(images).is_cuda
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = jitter(images[:1].expand_as(images))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(result.unique(dim=0)) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "triton", "reference"])
def test_on_a_gpu_a_later_batch_of_levels_fails_an_assertion(name):
    """In a process of its own, because a device-side assertion ends the CUDA context."""
    script = (
        "import torch, hpkern; jitter, x = hpkern.HEDJitter(), torch.rand(3, 8, 8, device='cuda');"
        "jitter(x); print('first', flush=True); jitter(255 * x); torch.cuda.synchronize()"
    )
    environment = os.environ | {"HPKERN_BACKEND": name}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"first" in run.stdout and b"device-side assert" in run.stderr


@pytest.mark.parametrize(
    ("sigma", "density", "low", "high"),
    [
        (0.05, "tellez", 15, 23),
        (0.2, "tellez", 50, 70),
        (0.05, "beer-lambert", 3, 6),
        (0.2, "beer-lambert", 12, 21),
    ],
)
def test_strength_on_real_tissue(real_data, sigma, density, low, high):
    tiles = np.stack([read_image(each)[::16, ::16] for each in real_data.glob("monuseg/images/*")])
    copies = tiles.repeat(30, axis=0)
    change = hpkern.HEDJitter(sigma, density)(copies).astype(int) - copies
    assert low < np.abs(change).mean() < high
