import copy
import typing

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import hpkern
from hpkern.bench import registration as plain
from hpkern.models.voxelmorph import VARIANTS, VoxelMorph
from hpkern.models.warping import warp
from hpkern.recipes.registration.muon import MuonWithAdam
from hpkern.recipes.registration.settings import Variant


def lively(*arguments, **options):
    """With a head that moves voxels, so that every layer shows in the field."""
    network = VoxelMorph(*arguments, **options)
    torch.nn.init.normal_(network.head.weight, std=0.1)
    return network


def images(*shape, dtype=torch.float32):
    coarse = torch.rand(2 * shape[0], 1, 5, 4, 3, dtype=dtype)
    return F.interpolate(coarse, shape[1:], mode="trilinear").chunk(2)


@pytest.mark.parametrize("variant", VARIANTS)
def test_parameter_counts_are_the_thesis(variant):
    count = sum(each.numel() for each in VoxelMorph(variant).parameters())
    assert count == (329_939 if variant == "strided" else 355_859)


def test_the_settings_offer_every_variant():
    assert typing.get_args(Variant) == tuple(VARIANTS)


def test_mixed_variants_change_the_coarsest_pool():
    def pools(variant):
        return [type(pool).__name__ for pool in VoxelMorph(variant, 2).pools]

    assert pools("max-bpca") == ["MaxPool3d"] * 3 + ["BPCAPool3d"]
    assert pools("bpca-max") == ["BPCAPool3d"] * 3 + ["MaxPool3d"]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("variant", VARIANTS)
def test_equals_the_plain_network_and_trains_every_weight(variant, batch):
    network = lively(variant, 6).double()
    pair = images(batch, 16, 16, 32, dtype=torch.float64)
    field = network(*pair)
    with hpkern.use_backend("reference"):
        expected = plain.plain_forward(network, *pair)
    torch.testing.assert_close(field, expected, rtol=0, atol=1e-10)
    upstream = torch.randn_like(field)
    gradients = (torch.autograd.grad(y, network.parameters(), upstream) for y in (field, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert ours.abs().max() > 0
        torch.testing.assert_close(ours, theirs, rtol=1e-7, atol=1e-9)


def test_the_benchmark_checks_the_full_width_in_float32():
    comparison = plain.training_step((32, 32, 16), torch.float32, "cpu")
    moving, fixed = comparison.checked_inputs()
    field = 2 * torch.randn(1, 3, 32, 32, 16)
    torch.testing.assert_close(plain.plain_warp(moving, field), warp(moving, field))
    comparison.contenders[0].function(moving, fixed)


@pytest.mark.parametrize("variant", ["strided", "bpca-revert"])
def test_the_convolution_kernels_give_the_same_field(variant):
    network, pair = lively(variant, 6), images(1, 17, 16, 19)
    with hpkern.use_backend("cpu"):
        field = network(*pair)
    with hpkern.use_backend("reference"):
        torch.testing.assert_close(field, network(*pair), rtol=1e-4, atol=1e-5)
    assert field.is_contiguous()


@given(st.tuples(*[st.integers(1, 19)] * 3), st.sampled_from(list(VARIANTS)), st.booleans())
def test_any_size_works(size, variant, half):
    network = lively(variant, 2, half_resolution=half, squarings=2, standardize=half)
    field = network(*images(1, *size), passes=2)
    field.square().sum().backward()
    assert field.shape == (1, 3, *size)
    assert not field[:, [n == 1 for n in size]].any()
    assert all(each.grad.isfinite().all() for each in network.parameters())


def test_a_half_resolution_field_is_in_whole_voxels_and_passes_add_up():
    network = VoxelMorph("avg", 2, half_resolution=True, squarings=3)
    shift = torch.tensor([0.5, -1, 0.25])
    network.head.weight.data.zero_()
    network.head.bias.data.copy_(shift)
    expected = (3 * 2 * shift).view(1, 3, 1, 1, 1).expand(1, 3, 7, 8, 9)
    torch.testing.assert_close(network(*images(1, 7, 8, 9), passes=3), expected)


def test_blank_images_have_finite_gradients():
    network, blank = lively("bpca-revert", 4, standardize=True), torch.zeros(1, 1, 8, 8, 8)
    network(blank, blank).sum().backward()
    assert all(each.grad.isfinite().all() for each in network.parameters())


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="got 'mean'"):
        VoxelMorph("mean")
    with pytest.raises(ValueError, match=r"\(1, 1, 4, 4, 4\) and \(1, 1, 4, 4, 5\)"):
        VoxelMorph(width=2)(torch.rand(1, 1, 4, 4, 4), torch.rand(1, 1, 4, 4, 5))


def test_muon_steps_as_pytorchs_two_optimisers_do():
    kernel, bias = torch.zeros(4, 2, 3, 3, 3), torch.zeros(4)
    matrix, other = torch.zeros(4, 54), torch.zeros(4)
    ours = MuonWithAdam([kernel], [bias], 0.02, 0.001)
    theirs = torch.optim.Muon([matrix], 0.02, 0, 0.9), torch.optim.Adam([other], 0.001)
    for _ in range(3):
        kernel.grad, bias.grad = torch.randn_like(kernel), torch.randn_like(bias)
        matrix.grad, other.grad = kernel.grad.flatten(1).clone(), bias.grad.clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
        ours.load_state_dict(copy.deepcopy(ours.state_dict()))
    assert torch.equal(bias, other)
    assert (kernel.flatten(1) - matrix).norm() < 0.05 * matrix.norm()  # PyTorch's is bfloat16
