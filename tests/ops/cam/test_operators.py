import gc

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import hpkern
from hpkern import reference
from hpkern.bench.meters import peak_bytes
from hpkern.functional import cam, cam_overlay
from tests.ops.cam.test_maps import LAYOUTS


def operands(batch=2, device="cpu", **options):
    return (
        torch.randn(batch, 5, 3, 4, device=device, **options),
        torch.randn(2, 5, device=device, **options),
    )


def pictures(batch=2, device="cpu"):
    return torch.randint(256, (batch, 3, 6, 8), dtype=torch.uint8, device=device)


def raw_sum(features, weights):
    return cam(features, weights, relu=False, normalize=False)


def everything(images, features, weights):
    maps, blank = cam(features, weights, images.shape[2:], return_blank=True)
    return raw_sum(features, weights), maps, blank, cam_overlay(images, features, weights, "magma")


def test_opcheck():
    ops = torch.ops.hpkern
    interleaved = pictures().contiguous(memory_format=torch.channels_last)
    torch.library.opcheck(ops.cam_weighted_sum, (*operands(requires_grad=True), "auto"))
    for operator in (ops.cam_maps, ops.cam_flagged_maps):
        torch.library.opcheck(operator, (*operands(), [6, 8], True, True, "auto"))
    torch.library.opcheck(ops.cam_overlays, (interleaved, *operands(), "turbo", None, 0.5, "auto"))


@pytest.mark.parametrize("shape", [(2, 3), (2, 2, 3), (2, 2, 3, 2, 2)])
def test_the_raw_sum_has_first_and_second_derivatives(shape):
    inputs = [torch.randn(each).double().requires_grad_() for each in ((2, 3, 2, 2), shape)]
    assert torch.autograd.gradcheck(raw_sum, inputs)
    assert torch.autograd.gradgradcheck(raw_sum, inputs)


def test_a_display_map_says_that_it_is_not_differentiable():
    features, weights = operands(requires_grad=True)
    for maps in (cam(features, weights, 8), cam(features, weights, 8, return_blank=True)[0]):
        with pytest.raises(RuntimeError, match="display maps are not differentiable"):
            (maps.sum() + weights.sum()).backward()


def test_a_forward_mode_tangent_is_not_dropped():
    features, weights = operands()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        raw_sum(forward_ad.make_dual(features, features), weights)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_without_graph_breaks(dynamic):
    compiled = torch.compile(everything, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for batch in (2, 3) if dynamic else (2,):
        inputs = pictures(batch), *operands(batch)
        torch.testing.assert_close(compiled(*inputs), everything(*inputs), rtol=0, atol=0)


def test_tracing_and_vmap_see_the_operators():
    traced = make_fx(everything)(pictures(), *operands())
    inputs = pictures(), *operands()
    torch.testing.assert_close(traced(*inputs), everything(*inputs))
    features, weights = operands()
    mapped = torch.vmap(raw_sum, (0, None))(features[:, None], weights)
    torch.testing.assert_close(mapped[:, 0], raw_sum(features, weights))


@pytest.mark.parametrize(("name", "colormap"), [("cpu", "bone"), ("reference", "pink")])
def test_recording_a_graph_leaves_no_fake_colour_table_behind(name, colormap):
    class Overlay(torch.nn.Module):
        def forward(self, *inputs):
            return cam_overlay(*inputs, colormap)

    inputs = pictures(), *operands()
    with hpkern.use_backend(name):
        exported = torch.export.export(Overlay(), inputs).module()
        make_fx(Overlay(), tracing_mode="fake")(*inputs)
        result = Overlay()(*inputs)
    assert type(result) is torch.Tensor
    assert torch.equal(result, exported(*inputs))


def test_the_overlay_operator_keeps_no_tensor():
    def live_tables():
        gc.collect()
        return sum(
            type(each) is torch.Tensor and each.shape == (256, 3) for each in gc.get_objects()
        )

    before = live_tables()
    torch.ops.hpkern.cam_overlays(pictures(), *operands(), "spring", None, 0.5, "auto")
    assert live_tables() == before


def test_meta_tensors_give_the_shapes_and_types():
    real = everything(pictures(), *operands(dtype=torch.float16))
    meta = everything(pictures(device="meta"), *operands(device="meta", dtype=torch.float16))
    assert [(x.shape, x.dtype) for x in meta] == [(x.shape, x.dtype) for x in real]


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_autocast_leaves_the_sum_in_float32(name):
    features, weights = operands()
    with hpkern.use_backend(name):
        expected = cam(features, weights, np.int64(8))
        with torch.autocast("cpu"):
            assert torch.equal(cam(features, weights, [8, 8]), expected)


@pytest.mark.parametrize("layout", ["contiguous", "channels-last", "tokens"])
@pytest.mark.parametrize("source", [(7, 7), (4, 5, 6)], ids=str)
def test_allocates_nothing_large_but_the_result(layout, source):
    features = LAYOUTS[layout](torch.randn(2, 1024, *source).bfloat16())
    weights, size = torch.randn(2, 1024), (224, 224) if len(source) == 2 else (32, 40, 48)
    images = torch.zeros(2, 3, *size, dtype=torch.uint8)
    for call in (
        lambda: cam(features, weights, size),
        lambda: cam_overlay(images, features, weights),
    ):
        allowed = call().nbytes + features.nbytes / 4
        assert peak_bytes(call, torch.device("cpu")) <= allowed


FEATURES, WEIGHTS, IMAGES = *operands(), pictures()


@pytest.mark.parametrize("module", [hpkern.functional, reference], ids=["kernels", "reference"])
@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((FEATURES, torch.ones(2, 6)), ValueError, r"5 channels, but weights \(2, 6\) have 6"),
        ((FEATURES, torch.ones(3, 2, 5)), ValueError, "2 images, but .* are for 3"),
        ((FEATURES, torch.ones(2, 1, 5, 4, 3)), ValueError, r"end in the features' size \(3, 4\)"),
        ((FEATURES, torch.ones(5)), ValueError, r"weights must be .* got \(5,\)"),
        ((FEATURES[0], WEIGHTS), ValueError, r"features must be .* got \(5, 3, 4\)"),
        ((FEATURES[:, :, :0], WEIGHTS), ValueError, "only N allowed to be 0"),
        ((FEATURES.long(), WEIGHTS), TypeError, "floating-point, got torch.int64"),
        ((FEATURES.numpy(), WEIGHTS), TypeError, "features must be a tensor, got ndarray"),
        ((FEATURES, WEIGHTS, (8, 8, 8)), ValueError, r"2 positive integers .* got \(8, 8, 8\)"),
        ((FEATURES, WEIGHTS, (0, 8)), ValueError, "2 positive integers"),
        ((FEATURES, WEIGHTS, 2.5), TypeError, r"got \(2.5, 2.5\)"),
        ((IMAGES.float(), FEATURES, WEIGHTS), TypeError, "uint8, .* got torch.float32"),
        ((IMAGES[:1], FEATURES, WEIGHTS), ValueError, r"images must be .* got \(1, 3, 6, 8\)"),
        ((IMAGES.movedim(1, -1), FEATURES, WEIGHTS), ValueError, r"got \(2, 6, 8, 3\)"),
        ((IMAGES, FEATURES, WEIGHTS, "turbbo"), ValueError, "'turbbo'; near names: .*'turbo'"),
        ((IMAGES, FEATURES, WEIGHTS, torch.ones(256, 3)), ValueError, "got .* torch.float32"),
        ((IMAGES, FEATURES, WEIGHTS, None), TypeError, "colormap must be"),
        ((IMAGES, FEATURES, WEIGHTS, "jet", torch.nan), ValueError, "alpha .* got nan"),
    ],
)
def test_bad_input_is_named(module, arguments, kind, message):
    overlaid = len(arguments) > 2 and arguments[1] is FEATURES
    with pytest.raises(kind, match=message):
        (module.cam_overlay if overlaid else module.cam)(*arguments)


def test_refuses_huge_maps_before_allocating():
    with pytest.raises(ValueError, match=r"cannot resize \(3, 4\) to \(1000000, 1000000\)"):
        cam(FEATURES, WEIGHTS, 10**6)


@pytest.mark.gpu
def test_refuses_mixed_devices():
    with pytest.raises(RuntimeError, match="one device, got cuda:0 and cpu"):
        cam(FEATURES.cuda(), WEIGHTS)
