"""What every normaliser promises."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import hpkern
from hpkern import stain
from hpkern.bench.meters import peak_bytes
from hpkern.bench.normalizers import template, tissue
from hpkern.data.images import read_image
from hpkern.stain import blocks
from hpkern.stain.staining import H_AND_E
from hpkern.stain.survey import Pool
from tests.stain.images import distance, flat, glass, spread

SEPARATING = [stain.Macenko, stain.Vahadane]
MATCHING = [*SEPARATING, stain.Reinhard, stain.LUT]
KINDS = [stain.Grayscale, *MATCHING]
every_kind = pytest.mark.parametrize("kind", KINDS)
matching = pytest.mark.parametrize("kind", MATCHING)


@pytest.fixture(params=KINDS)
def normalizer(request):
    return request.param().fit(template())


@pytest.fixture(params=["per image", "per slide"])
def either_way(request, normalizer):
    return normalizer.fit_source(tissue((2, 48, 48)) if request.param == "per slide" else None)


def test_blank_tiles_come_back_unchanged_and_flagged(either_way):
    white = torch.full((3, 40, 40), 255, dtype=torch.uint8)
    speck = white.clone()
    speck[:, 16, 16] = torch.tensor([120, 60, 150])
    batch = torch.stack([white, tissue((1, 40, 40))[0], speck, glass(3, 40, 40)])
    for images in batch, batch / 255:
        result, blank = either_way(images, return_blank=True)
        assert blank.tolist() == [True, False, True, True]
        assert torch.equal(result[blank], images[blank]) and not torch.equal(result[1], images[1])
    result, blank = either_way(white, return_blank=True)
    assert blank.shape == () and blank and torch.equal(result, white)
    assert result.data_ptr() != white.data_ptr()


@matching
@pytest.mark.parametrize("level", [170, 200, 208])
def test_the_glass_of_a_dim_scan_is_blank_but_faint_tissue_is_not(kind, level):
    normalizer = kind().fit(template())
    dim, faint = glass(3, 40, 40) - (243 - level), tissue((1, 40, 40), strengths=(0.3, 0.3))[0]
    batch = torch.stack([dim, faint, (faint * (level / 243)).byte()])
    for images in batch, batch / 255:
        result, blank = normalizer(images, return_blank=True)
        assert blank.tolist() == [True, False, False] and torch.equal(result[0], images[0])


def test_grayscale_takes_the_tint_out_of_dim_glass():
    result = stain.Grayscale()(torch.tensor([190, 200, 180]).byte().view(3, 1, 1).expand(3, 8, 8))
    assert result.unique().tolist() == [195]


def test_a_monai_tensor_gives_the_same_result(either_way):
    MetaTensor = pytest.importorskip("monai.data").MetaTensor
    image = tissue((1, 40, 40))[0]
    result = either_way(MetaTensor(image, meta={"slide": 7}))
    assert result.meta["slide"] == 7 and torch.equal(result, either_way(image))


@matching
@pytest.mark.parametrize(
    ("rows", "strength", "per_slide"), [(32, 1, False), (4, 0.25, False), (4, 1, True)]
)
def test_glass_beside_tissue_stays_glass(kind, rows, strength, per_slide):
    image = tissue((1, 64, 64), strengths=(strength, strength))
    image[..., :rows, :] = glass(3, rows, 64)
    normalizer = kind().fit(template()).fit_source(image if per_slide else None)
    for each in image, image.contiguous(memory_format=torch.channels_last):
        result = normalizer(each)
        assert torch.equal(result[..., :rows, :], image[..., :rows, :])
        assert distance(255 * normalizer(each / 255), result) <= 1 < distance(result, image)


@given(count=st.integers(2, 4), height=st.integers(5, 70), width=st.integers(5, 70))
def test_no_image_depends_on_its_batch_mates(either_way, count, height, width):
    torch.manual_seed(height)
    images = tissue((count, height, width))
    images[0] = 255
    for batch in images, images / 255:
        assert torch.equal(either_way(batch), torch.stack([either_way(each) for each in batch]))


@matching
@pytest.mark.parametrize("haematoxylin", [0, 0.02, 0.05])
@pytest.mark.parametrize("eosin", [0.5, 1.5])
def test_a_nearly_eosin_only_tile_stays_pink(kind, haematoxylin, eosin):
    result = kind().fit(template())(tissue((1, 96, 96), strengths=(haematoxylin, eosin))[0])
    red, green, blue = result.float().flatten(1)
    assert red.quantile(0.01) > 140 and red.mean() > blue.mean() > green.mean()


@matching
@pytest.mark.parametrize("max_gain", [2, 5])
def test_gain_is_bounded(kind, max_gain):
    """Matching the template would stretch this tile's faint noise about twenty times."""
    pink = (torch.tensor([200, 170, 190]).view(3, 1, 1) + torch.randn(3, 64, 64)) / 255
    result = kind(max_gain).fit(template())(pink)
    assert result.std((1, 2)).max() < 1.6 * max_gain * pink.std((1, 2)).max()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64]
)
def test_dtype_and_layout_are_kept(either_way, dtype, layout):
    levels = tissue((2, 33, 47))
    scale = 1 if dtype == torch.uint8 else 255
    images = (levels.double() / scale).to(dtype, memory_format=layout)
    kept, result = images.clone(), either_way(images)
    assert (result.dtype, result.stride()) == (dtype, images.stride())
    assert torch.equal(images, kept)
    tolerance = 3 if dtype == torch.bfloat16 else 1
    assert distance(result.double() * scale, either_way(levels)) <= tolerance


@pytest.mark.gpu
def test_the_device_is_kept(either_way):
    images = torch.cat([tissue((2, 64, 64)), glass(1, 3, 64, 64)])
    result, blank = either_way(images.cuda(), return_blank=True)
    assert result.is_cuda and blank.is_cuda and blank.tolist() == [False, False, True]
    assert distance(result.cpu(), either_way(images)) <= 1


def test_the_steps_for_other_devices_agree_on_the_cpu(either_way, monkeypatch):
    images = tissue((2, 48, 48))
    expected = either_way(images)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with hpkern.use_backend("reference"):
        assert distance(either_way(images), expected) <= 1


def test_a_compiled_model_may_contain_one():
    model = torch.nn.Sequential(stain.Macenko().fit(), torch.nn.Conv2d(3, 1, 1))
    images = tissue((2, 32, 32)) / 255
    assert torch.equal(torch.compile(model, backend="eager")(images), model(images))


def test_arrays_pictures_and_views(normalizer):
    image = tissue((1, 40, 56))[0]
    expected = normalizer(image)
    array = image.movedim(0, -1).contiguous().numpy()
    assert np.array_equal(normalizer(array), expected.movedim(0, -1))
    assert np.array_equal(normalizer(Image.fromarray(array)), expected.movedim(0, -1))
    assert distance(normalizer(image.mT).mT, expected) <= 1
    crop = image[:, 3:, 5::2]
    assert torch.equal(normalizer(crop), normalizer(crop.contiguous()))
    for empty in image[None][:0], image[:, :0]:
        assert normalizer(empty).shape == empty.shape


def test_masks_are_left_alone_in_torchvision(normalizer):
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    image, mask = tissue((1, 32, 32))[0], torch.randint(3, (32, 32))
    pipeline = v2.Compose([v2.RandomHorizontalFlip(1), normalizer])
    result, moved = pipeline(tv_tensors.Image(image), tv_tensors.Mask(mask))
    assert isinstance(result, tv_tensors.Image) and torch.equal(moved, mask.flip(1))
    assert torch.equal(result, normalizer(image.flip(2)))


class Tiles(torch.utils.data.Dataset):
    def __init__(self, *steps):
        self.image, self.steps = tissue((1, 32, 32))[0], torch.nn.Sequential(*steps)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.steps(self.image)


def test_each_image_and_worker_keeps_its_own_draw_of_the_jitter():
    tiles = Tiles(*(kind().fit(template()) for kind in MATCHING), stain.HEDJitter())

    def two_epochs():
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(tiles, num_workers=2)
        return torch.cat([*loader, *loader])

    drawn = two_epochs()
    assert len(drawn.unique(dim=0)) == 8 and torch.equal(drawn, two_epochs())
    assert len(tiles.steps(tiles.image.expand(4, 3, 32, 32)).unique(dim=0)) == 4


def test_autocast_casts_and_gradients_change_nothing(either_way):
    images = tissue((2, 32, 32)) / 255
    expected = either_way(images)
    with torch.autocast("cpu"):
        result = either_way.bfloat16()(images.requires_grad_())
    assert torch.equal(result, expected) and not result.requires_grad


@given(
    colours=st.lists(st.tuples(*[st.integers(0, 255)] * 3), min_size=1, max_size=4),
    side=st.sampled_from([1, 3, 24]),
)
@pytest.mark.filterwarnings("error")
def test_flat_and_tiny_images_give_colours(normalizer, colours, side):
    palette = torch.tensor(colours) / 255
    image = palette[torch.arange(side * side) % len(palette)].T.reshape(3, side, side)
    result = normalizer(image)
    assert result.min() >= 0 and result.max() <= 1 + 1e-6


@matching
def test_a_slides_tiles_show_no_seams(kind):
    slide = tissue((1, 64, 256))[0]
    sliver = slide[:, 0, 128:160].clone()
    slide[:, :, 128:] = glass(3, 64, 128)  # the third tile has a sliver of tissue, the last none
    slide[:, 0, 128:160] = sliver
    tiles = slide.split(64, 2)
    normalizer = kind().fit(template()).fit_source(iter(tiles))
    assert torch.equal(torch.cat([normalizer(each) for each in tiles], 2), normalizer(slide))
    interleaved = slide.movedim(0, -1).contiguous().movedim(-1, 0)
    for view in lambda x: x[:, 1:, 3::2], lambda x: x.mT, lambda x: x[:, :, :1]:
        assert distance(normalizer(view(interleaved)), normalizer(view(slide))) <= 1
    assert torch.equal(normalizer.fit_source(None)(slide), kind().fit(template())(slide))


@matching
def test_fit_takes_images_in_any_packaging(kind):
    images = tissue((4, 32, 32))
    labelled = torch.utils.data.TensorDataset(images, torch.arange(4))
    arrays = images.movedim(1, -1).numpy()
    expected = kind().fit(images).template
    for packaged in [
        list(images),
        [*images, glass(3, 32, 32)],
        (images, torch.arange(4)),
        {"image": images / 255},
        labelled,
        torch.utils.data.DataLoader(labelled, batch_size=3),
        arrays,
        map(Image.fromarray, arrays),
    ]:
        np.testing.assert_allclose(kind().fit(packaged).template, expected, rtol=1e-3, atol=1e-4)


def test_a_long_stream_is_pooled_evenly_in_bounded_memory():
    pool = Pool(H_AND_E, 1000, "source")
    for green in range(200):
        pool.add(flat((255, green, 255), 16, 16, noise=0)[None])
    colours = pool.sample().images
    assert 1000 <= colours[:, 1].numel() <= 4000 and abs(255 * colours[:, 1].mean() - 99.5) < 5


@given(height=st.integers(1, 10**5), width=st.integers(1, 10**5), most=st.integers(100, 10**5))
def test_the_measured_grid_is_neither_too_large_nor_too_small(height, width, most):
    grid = blocks.subsample(torch.empty(1, 3, height, width, device="meta"), most)
    assert min(height * width, most / 5) <= grid.numel() // 3 <= most
    assert grid.numel() == 3 * height * width or height * width > most


@every_kind
def test_blocks_change_nothing(kind, monkeypatch):
    normalizer, images = kind().fit(template()), tissue((3, 20, 30))
    expected = normalizer(images)
    for budget in 16, 100, 1300:
        for name in "blocks.SMALL_BLOCK", "tissue.LARGE_BLOCK", "reinhard.LARGE_BLOCK":
            monkeypatch.setattr(f"hpkern.stain.{name}", budget)
        assert torch.equal(normalizer(images), expected)


@matching
def test_memory_beyond_the_output_is_bounded(kind):
    image = tissue((1, 250, 250)).repeat(1, 1, 8, 8)
    used = peak_bytes(lambda: kind().fit(image)(image), image.device)
    assert used - image.nbytes < 32 << 20  # a float copy alone would take 46 MiB


def test_a_state_dict_loads_into_a_fresh_instance(either_way):
    file, images = io.BytesIO(), tissue((2, 32, 32), strengths=(0.5, 0.7))
    torch.save(either_way.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    fresh = type(either_way)()
    fresh.load_state_dict(state)
    others = stain.Normalizer.from_state_dict(state), pickle.loads(pickle.dumps(either_way))
    for each in fresh, *others:
        assert type(each) is type(either_way) and torch.equal(each(images), either_way(images))


def test_a_state_dict_keeps_the_gain_and_nests():
    saved = torch.nn.Sequential(stain.Reinhard(1.5).fit(template())).state_dict()
    fresh = torch.nn.Sequential(stain.Reinhard())
    fresh.load_state_dict(saved)
    assert fresh[0].max_gain == 1.5 and fresh[0].is_fitted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 1 of Macenko, got 2"),
        ({"kind": "Reinhard"}, "state of a Macenko, got that of a Reinhard"),
        ({"template": torch.zeros(3)}, r"shape \(2, 4\)"),
        ({"source": torch.full((2, 4), torch.nan)}, "finite"),
        ({"max_gain": 0}, "max_gain"),
    ],
)
def test_a_foreign_state_is_refused_whole(change, message):
    state = copy.deepcopy(stain.Macenko().fit().state_dict())
    state["_extra_state"] |= change
    fresh = stain.Macenko()
    with pytest.raises(ValueError, match=message):
        fresh.load_state_dict(state)
    assert not fresh.is_fitted


@matching
def test_bad_input(kind):
    image = tissue((1, 32, 32))[0]
    with pytest.raises(RuntimeError, match=f"{kind.__name__} is not fitted"):
        kind().fit_source(image)(image)
    for nothing in glass(3, 32, 32), []:
        with pytest.raises(ValueError, match="template has no tissue"):
            kind().fit(nothing)
        with pytest.raises(ValueError, match="source has no tissue"):
            kind().fit_source(nothing)
    with pytest.raises(ValueError, match=r"template (shows only one stain|is one flat colour)"):
        kind().fit(flat((220, 130, 180), 32, 32, noise=0))
    with pytest.raises(TypeError, match="read the file"):
        kind().fit("template.png")
    with pytest.raises(ValueError, match="a template goes to fit"):
        kind(image)
    for call in kind().fit, kind().fit(image):
        for floats in image.float(), image * torch.nan:
            with pytest.raises(ValueError, match=r"must lie in \[0, 1\]"):
                call(floats)
        with pytest.raises(ValueError, match="three channels"):
            call(image[:1])


@matching
def test_laboratories_come_closer(kind):
    stains = [((0.65, 0.70, 0.29), (0.07, 0.99, 0.11)), ((0.50, 0.76, 0.41), (0.2, 0.80, 0.56))]
    images = torch.cat(
        [tissue((1, 96, 96), each, (h, e)) for each in stains for h, e in [(0.7, 1.4), (1.5, 0.8)]]
    )
    remains = 0.8 if kind in SEPARATING else 0.3  # which match percentiles, not means
    assert spread(kind().fit(template())(images)) < remains * spread(images)


@matching
def test_monuseg_comes_closer(kind, real_data):
    paths = sorted((real_data / "monuseg/images").iterdir())
    images = torch.from_numpy(np.stack([read_image(path) for path in paths])).movedim(-1, 1)
    assert spread(kind().fit(images[0])(images)) < 0.8 * spread(images)
