"""`swap_pooling` on networks that others wrote."""

import copy

import pytest
import torch
import torch.nn.functional as F
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from monai.inferers import sliding_window_inference
from monai.networks import nets
from torch import nn

import hpkern

pytestmark = pytest.mark.filterwarnings("ignore:swap_pooling left alone")

WIDTHS = (6, 8, 8)
STRIDES = [[1, 1, 1], [1, 2, 2], [2, 2, 2]]


class SegNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoders = nn.ModuleList(nn.Conv3d(each, 6, 3, padding=1) for each in (2, 6))
        self.decoders = nn.ModuleList(nn.Conv3d(6, each, 3, padding=1) for each in (6, 3))
        self.pool, self.unpool = nn.MaxPool3d(2, return_indices=True), nn.MaxUnpool3d(2)

    def forward(self, x):
        levels = []
        for encoder in self.encoders:
            size = x.shape[2:]
            x, indices = self.pool(F.relu(encoder(x)))
            levels.append((indices, size))
        for decoder, (indices, size) in zip(self.decoders, reversed(levels), strict=True):
            x = decoder(F.relu(self.unpool(x, indices, output_size=size)))
        return x


def nnunet():
    blocks = {"norm_op": nn.InstanceNorm3d, "nonlin": nn.LeakyReLU}
    return PlainConvUNet(2, 3, WIDTHS, nn.Conv3d, 3, STRIDES, 1, 3, 1, **blocks)


# Each takes 2 channels and gives 3: its maker, whether it strides, and how many layers change.
NETWORKS = {
    "BasicUNet": (lambda: nets.BasicUNet(3, 2, 3, (4,) * 6), False, 4),
    "VoxelMorphUNet": (lambda: nets.VoxelMorphUNet(3, 2, 6, (6, 6, 6, 6), (6,)), False, 2),
    "SegNet": (SegNet, False, 2),
    "UNet": (lambda: nets.UNet(3, 2, 3, WIDTHS, (2, 2), num_res_units=2), True, 2),
    "DynUNet": (
        lambda: nets.DynUNet(3, 2, 3, [3] * 3, STRIDES, STRIDES[1:], WIDTHS, res_block=True),
        True,
        4,
    ),
    "SegResNet": (lambda: nets.SegResNet(3, 8, 2, 3, blocks_down=(1, 1), blocks_up=(1,)), True, 1),
    "AttentionUnet": (lambda: nets.AttentionUnet(3, 2, 3, WIDTHS, (2, 2)), True, 2),
    "PlainConvUNet": (nnunet, True, 2),
}
each_network = pytest.mark.parametrize("name", NETWORKS)


def swapped(name, **options):
    make, strided, _ = NETWORKS[name]
    model = make()
    hpkern.swap_pooling(model, strided, **options)
    return model


def window_of(name):
    return (16, 16, 32) if name == "BasicUNet" else (8, 8, 8)


def scans(size, batch=2):
    return F.avg_pool3d(torch.randn(batch, 2, *size), 3, 1, 1) * 5


def losses_of_training(model, x, dtype=None, steps=4):
    target, losses = (x[:, 0] > 0).long(), []
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = F.cross_entropy(model(x), target)
        optimizer.zero_grad()
        loss.backward()
        assert next(model.parameters()).grad.any()
        assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
        optimizer.step()
        losses.append(loss.item())
    return losses


@each_network
def test_keeps_checkpoints_and_shapes(name):
    make, strided, count = NETWORKS[name]
    original, x = make(), scans(window_of(name))
    model = copy.deepcopy(original)
    if strided:
        with pytest.raises(ValueError, match="strided=True"):
            hpkern.swap_pooling(model)
    assert len(hpkern.swap_pooling(model, strided)) == count
    model.load_state_dict(original.state_dict())
    with pytest.raises(RuntimeError, match="uses_bpca"):
        original.load_state_dict(model.state_dict())
    before, after = original(x), model(x)
    assert after.shape == before.shape and not torch.equal(after, before)


def test_a_v_net_s_even_kernels_are_converted():
    model, x = nets.VNet(2, 2, 3).eval(), torch.randn(1, 2, 16, 32)
    names = hpkern.swap_pooling(model, strided=True)
    assert names == [f"down_tr{width}.down_conv" for width in (32, 64, 128, 256)]
    model(x).square().mean().backward()
    assert model(x).shape == (1, 3, 16, 32)
    assert model.down_tr256.down_conv.weight.grad.any()


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nets.SwinUNETR(1, 2, feature_size=12, spatial_dims=2),
        lambda: nets.UNETR(1, 2, 32, 4, 12, 12, 2, spatial_dims=2),
        lambda: nets.UNETR(1, 2, 32, 4, 12, 12, 2, "perceptron", spatial_dims=2),
    ],
    ids=["SwinUNETR", "UNETR", "UNETR, perceptron"],
)
def test_a_transformer_is_told_what_to_use_instead(make, strided):
    with pytest.raises(ValueError, match=r"embedding and merging patches.*DynUNet") as raised:
        hpkern.swap_pooling(make(), strided)
    assert "only=" not in str(raised.value)


@each_network
@pytest.mark.parametrize(
    ("dtype", "running"), [(None, False), (torch.bfloat16, False), (None, True)], ids=str
)
def test_trains(name, dtype, running):
    model = swapped(name, track_running_stats=running)
    losses = losses_of_training(model, scans(window_of(name)), dtype)
    assert losses[-1] < losses[1]


@pytest.mark.native
@pytest.mark.parametrize(
    "name",
    [name if name == "UNet" else pytest.param(name, marks=pytest.mark.slow) for name in NETWORKS],
)
def test_trains_the_same_when_compiled(name):
    model, x = swapped(name), scans(window_of(name))
    expected = losses_of_training(copy.deepcopy(model), x)
    torch.compiler.reset()
    one_graph = name != "BasicUNet"  # which calls torch.jit.isinstance, swapped or not
    found = losses_of_training(torch.compile(model, fullgraph=one_graph), x)
    assert found == pytest.approx(expected, rel=1e-3)


@each_network
@pytest.mark.parametrize("running", [False, True])
def test_sliding_windows_do_not_depend_on_their_batch(name, running):
    model, window = swapped(name, track_running_stats=running).double(), window_of(name)
    x = scans([size + 3 for size in window], batch=1).double()
    model(scans(window).double())
    with torch.inference_mode():
        alone, together = (sliding_window_inference(x, window, n, model.eval()) for n in (1, 3))
    torch.testing.assert_close(alone, together)
