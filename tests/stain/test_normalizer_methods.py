"""Each normaliser against an independent statement of its method."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import hpkern
from hpkern import stain
from hpkern.bench.normalizers import SOURCE_STAINS, template, tissue
from hpkern.stain import table
from hpkern.stain.staining import H_AND_E
from hpkern.stain.tissue import sample
from tests.conftest import CPU_BACKENDS
from tests.stain.images import distance, glass, read_images


def torchstain_macenko(image, target=None):
    from torchstain.base.normalizers import MacenkoNormalizer

    normalizer = MacenkoNormalizer(backend="torch")
    if target is not None:
        normalizer.fit(target)
    return normalizer.normalize(image, stains=False)[0].movedim(-1, 0)


def tissue_mask(image):
    return sample(image[None], H_AND_E).tissue.view(image.shape[1:]).bool()


def test_grayscale_is_pillows():
    picture = Image.fromarray(tissue((1, 32, 32))[0].movedim(0, -1).numpy())
    result = np.asarray(stain.Grayscale()(picture)).astype(int)
    assert np.abs(result - np.asarray(picture.convert("L"))[..., None]).max() <= 1
    assert (result == result[..., :1]).all()


@given(h=st.floats(0.6, 1.8), e=st.floats(0.6, 1.8), standard=st.booleans())
def test_macenko_agrees_with_torchstain(h, e, standard):
    torch.manual_seed(0)
    image, target = tissue((1, 64, 80), strengths=(h, e))[0], None if standard else template()
    assert distance(stain.Macenko().fit(target)(image), torchstain_macenko(image, target)) <= 2


def test_macenko_agrees_with_torchstain_on_monuseg(real_data):
    """torchstain measures every pixel, so it is shown glass in place of what is not tissue."""
    for image in read_images(real_data, "monuseg/images/*"):
        mask = tissue_mask(image)
        expected = torchstain_macenko(image.where(mask, 239))
        assert distance(stain.Macenko().fit()(image)[:, mask], expected[:, mask]) <= 2


def test_macenko_spares_glass_without_changing_the_tissue():
    image = tissue((1, 64, 64))[0]
    image[:, :32] = glass(3, 32, 64)
    result, is_tissue = stain.Macenko().fit()(image), image[1] <= 205
    assert distance(result[:, is_tissue], torchstain_macenko(image)[:, is_tissue]) <= 2


def test_macenko_runs_on_every_back_end(backend, device):
    images = tissue((2, 24, 32))
    expected = torch.stack([torchstain_macenko(each) for each in images])
    assert distance(stain.Macenko().fit()(images.to(device)).cpu(), expected) <= 2


def test_macenko_finds_the_stains_however_much_glass_there_is():
    image, found = tissue((1, 48, 48))[0], []
    for rows in 200, 2000:
        found.append(stain.Macenko().fit(torch.cat([image, glass(3, rows, 48)], 1)).template)
    np.testing.assert_allclose(*found, atol=1e-4)
    truth = SOURCE_STAINS / np.linalg.norm(SOURCE_STAINS, axis=1, keepdims=True)
    assert ((found[0][:, :3] * truth).sum(1) > np.cos(np.radians(6))).all()


@given(h=st.floats(0.5, 4), e=st.floats(0.5, 4))
def test_reinhard_matches_the_tissue_in_cielab(h, e):
    from skimage import color

    def tissue_lab(image):
        return color.rgb2lab(image.movedim(0, -1).numpy())[tissue_mask(image)]

    torch.manual_seed(0)
    image = tissue((1, 48, 48), strengths=(h, e))[0]
    source, target = tissue_lab(image), tissue_lab(template())
    gain = np.minimum(target.std(0) / source.std(0), 5)
    expected = 255 * color.lab2rgb((source - source.mean(0)) * gain + target.mean(0))
    result = stain.Reinhard().fit(template())(image).movedim(0, -1)[tissue_mask(image)]
    assert np.abs(result.numpy() - expected).max() < 1


@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
def test_reinhards_kernels_agree_with_the_reference(backend):
    normalizer = stain.Reinhard().fit(template()).fit_source(tissue((1, 48, 48)))
    colours = torch.rand(2, 3, 40, 41) ** 2
    with hpkern.use_backend("reference"):
        expected = normalizer(colours)
    assert 255 * distance(normalizer(colours), expected) < 0.02


@pytest.mark.parametrize("kind", [stain.Reinhard, stain.LUT])
def test_the_template_itself_is_unchanged(kind):
    colours = torch.randint(256, (3, 64, 64), dtype=torch.uint8)
    assert torch.equal(kind().fit(template()).fit_source(template())(colours), colours)


def test_lut_aligns_each_class_whatever_its_share():
    """Matching the whole image's mean, as Reinhard does, cannot get both classes right."""

    def two_classes(nuclei, eosin, rows):
        colours = torch.tensor([nuclei] * rows + [eosin] * (64 - rows)).T[..., None]
        return (colours + 3 * torch.randn(3, 64, 64)).round().to(torch.uint8)

    wanted = (70, 50, 130), (220, 130, 170)
    image = two_classes((110, 70, 120), (210, 160, 200), rows=40)
    result = stain.LUT().fit(two_classes(*wanted, rows=10))(image).float()
    for part, colour in zip(result.split(40, 1), wanted, strict=True):
        assert distance(part.mean((1, 2)), torch.tensor(colour)) < 2


def test_a_long_job_gets_the_same_colours_from_the_table(monkeypatch):
    normalizer = stain.LUT().fit(template())
    with pytest.raises(RuntimeError, match="fit_source"):
        normalizer.table()
    images = torch.randint(256, (2, 3, 50, 60), dtype=torch.uint8)
    computed = normalizer.fit_source(tissue((1, 64, 64)))(images)

    monkeypatch.setattr(table, "_BREAK_EVEN", 10_000)
    assert torch.equal(normalizer(images), computed)
    with monkeypatch.context() as patch:
        patch.delattr(stain.LUT, "match")
        interleaved = images.contiguous(memory_format=torch.channels_last)
        assert torch.equal(normalizer(interleaved), computed)
        assert torch.equal(normalizer.table()[images.long().unbind(1)].movedim(-1, 1), computed)
    assert len(pickle.dumps(normalizer)) < 10_000

    other = tissue((1, 64, 64), strengths=(2, 1))
    expected = stain.LUT().fit(template()).fit_source(other)(images)
    assert torch.equal(normalizer.fit_source(other)(images), expected)
