import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

import hpkern
from hpkern.data.images import read_image
from hpkern.stain import Network, Normalizer, network, restoration
from hpkern.stain.unet import REACH, STRIDE, UNet, UpConvolution, pad
from tests.conftest import CPU_BACKENDS
from tests.stain.images import spread

PINK, PURPLE = torch.tensor([[220.0, 130, 180], [90, 50, 140]]).view(2, 3, 1, 1)


def tissue(count, height, width):
    share = F.interpolate(torch.rand(count, 1, height // 8 + 1, width // 8 + 1), (height, width))
    return (PINK + share * (PURPLE - PINK)).byte()


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    return Network(width=2, steps=60).fit(tissue(2, 96, 96))


@given(st.integers(1, 12), st.integers(1, 12))
def test_the_folded_kernel_is_upsampling_and_a_convolution(height, width):
    layer = UpConvolution(4, 2, bias=True).double()
    skip = torch.randn(2, 2, height, width).double()
    coarse = torch.randn(2, 4, (height + 1) // 2, (width + 1) // 2).double()
    doubled = F.interpolate(coarse, scale_factor=2)[..., :height, :width]
    expected = layer.coarse(pad(doubled)) + layer.skip(pad(skip))
    torch.testing.assert_close(layer(coarse, pad(skip)), expected)


def test_the_frozen_copy_is_the_same_network(fitted):
    x = torch.rand(2, 3, 40, 33)
    torch.testing.assert_close(fitted.unet.frozen(x.device)(x) * 2 - 1, fitted.unet.eval()(x))


@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
def test_the_kernels_agree_with_the_reference(fitted, backend):
    images = (tissue(2, 30, 43) / 255 + 0.2 * torch.randn(2, 3, 30, 43)).clamp(0, 1).mT
    with hpkern.use_backend("reference"):
        expected = fitted(images)
    torch.testing.assert_close(fitted(images), expected)


def test_loading_replaces_the_weights_that_run(fitted):
    image = tissue(1, 40, 40)
    other = Network(width=2, steps=1).fit(image)
    assert not torch.equal(other(image), fitted(image))
    other.load_state_dict(fitted.state_dict())
    assert torch.equal(other(image), fitted(image))


def test_loading_weights_alone_replaces_those_that_run(fitted):
    image = tissue(1, 40, 40)
    other = Network(width=2).adopt(UNet(2))
    other(image)
    other.load_state_dict(fitted.unet.state_dict(prefix="unet."), strict=False)
    assert torch.equal(other(image), fitted(image))


def test_the_stated_reach_holds():
    unet = UNet(1).double().eval()
    x = torch.rand(1, 3, 1, 9 * STRIDE).double().requires_grad_()
    unet(x)[..., 4 * STRIDE : 5 * STRIDE].sum().backward()
    seen = x.grad.abs().sum((0, 1, 2)).nonzero()
    assert 4 * STRIDE - REACH <= seen.min() < 5 * STRIDE - REACH
    assert seen.max() < 5 * STRIDE + REACH


def test_it_learns_to_undo_a_change_of_colour(fitted):
    clean = tissue(8, 64, 64)
    tinted = (clean * torch.empty(8, 3, 1, 1).uniform_(0.6, 1)).byte()
    restored = fitted(tinted)
    assert spread(restored) < 0.8 * spread(tinted)
    assert F.l1_loss(restored.float(), clean.float()) < F.l1_loss(tinted.float(), clean.float())


def test_the_training_jitter_moves_the_value_both_ways_and_stays_in_range():
    jittered = restoration.jitter_hsv(
        torch.tensor([0.5, 0.2, 0.4]).view(1, 3, 1, 1).repeat(2000, 1, 1, 1)
    )
    value = jittered.amax(1)
    assert jittered.min() >= 0 and value.min() < 0.01 and 0.74 < value.max() <= 0.75


@given(st.integers(1, 70), st.integers(1, 70))
def test_any_size_works(fitted, height, width):
    assert fitted(tissue(1, height, width)).shape == (1, 3, height, width)


def test_tiles_leave_no_seams_and_are_bounded(fitted, monkeypatch):
    image = tissue(1, 301, 333) / 255
    image[..., :130, :130] = 0.96  # tiles of glass alone skip the network
    whole, sizes = fitted(image), []
    monkeypatch.setattr(network, "_TILE", 2 * STRIDE)
    with fitted._frozen[image.device].register_forward_pre_hook(
        lambda _, x: sizes.extend(x[0].shape[2:])
    ):
        torch.testing.assert_close(fitted(image), whole, atol=1e-5, rtol=0)
    assert max(sizes) == 2 * STRIDE + 2 * REACH


def test_glass_stays_glass_and_blank_tiles_are_flagged(fitted):
    images = tissue(3, 40, 40)
    images[0, :, :20] = images[1] = torch.randint(241, 246, (3, 1, 40), dtype=torch.uint8)
    result, blank = fitted(images, return_blank=True)
    assert blank.tolist() == [False, True, False]
    assert torch.equal(result[1], images[1]) and torch.equal(result[0, :, :20], images[0, :, :20])
    assert not torch.equal(result[0], images[0])


def test_neither_batch_mates_nor_modes_change_a_result(fitted):
    images = tissue(3, 40, 40) / 255
    alone = fitted.eval()(images[1])
    with torch.autocast("cpu"):
        assert torch.equal(fitted.train()(images)[1], alone)


def test_types_and_layouts_are_kept(fitted):
    image = tissue(1, 33, 47)
    expected, array = fitted(image), image[0].permute(1, 2, 0).numpy()
    assert np.array_equal(fitted(Image.fromarray(array)), expected[0].permute(1, 2, 0))
    last = fitted(image.contiguous(memory_format=torch.channels_last))
    assert last.is_contiguous(memory_format=torch.channels_last) and torch.equal(last, expected)
    for dtype in torch.float16, torch.float32, torch.float64:
        result = fitted((image / 255).to(dtype))
        assert result.dtype == dtype and (255 * result.float() - expected).abs().max() <= 1


def test_a_saved_network_loads_at_its_own_width(fitted, tmp_path):
    torch.save(fitted.state_dict(), tmp_path / "network.pt")
    state, image = torch.load(tmp_path / "network.pt"), tissue(1, 40, 40)
    assert torch.equal(Normalizer.from_state_dict(state)(image), fitted(image))
    assert not Normalizer.from_state_dict(Network().state_dict()).is_fitted
    state["unet.down.0.0.weight"][0] = torch.nan
    with pytest.raises(ValueError, match="finite"):
        Normalizer.from_state_dict(state)


def test_a_seed_repeats_the_fit_of_a_small_template_in_any_grad_mode():
    template, results = tissue(1, 20, 30), []
    for mode in torch.no_grad, torch.inference_mode:
        torch.manual_seed(1)
        with mode():
            results.append(Network(1, steps=2).fit(template)(template))
    assert torch.equal(*results)


def test_a_large_template_is_sampled_throughout(monkeypatch):
    monkeypatch.setattr(restoration, "_MAX_REGIONS", 20)
    tiles = tissue(200, 16, 16)
    tiles[:, :, 0, 0] = torch.tensor([255, 0, 255]) + torch.arange(200)[:, None] * torch.eye(3)[1]
    kept = [int(region[1, 0, 0]) for region in restoration.TemplatePatches(iter(tiles)).regions]
    assert len(set(kept)) == 20 and 5 <= sum(index >= 100 for index in kept) <= 15


def test_bad_input_is_named():
    with pytest.raises(RuntimeError, match="not fitted"):
        Network()(tissue(1, 8, 8))
    with pytest.raises(ValueError, match="template has no tissue"):
        Network().fit(torch.full((3, 64, 64), 243, dtype=torch.uint8))
    with pytest.raises(ValueError, match="one flat colour"):
        Network().fit(PINK.byte().expand(3, 64, 64))
    with pytest.raises(ValueError, match=r"width must be .* got 0"):
        Network(width=0)


@pytest.mark.slow
def test_it_cuts_the_spread_of_colour_across_monuseg(real_data):
    paths = sorted((real_data / "monuseg/images").iterdir())
    images = torch.from_numpy(np.stack([read_image(path) for path in paths])).movedim(-1, 1)
    assert spread(Network().fit(images[0])(images)) < 0.8 * spread(images)
