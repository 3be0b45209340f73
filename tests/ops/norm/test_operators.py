"""The norm under autograd, and under PyTorch's own checks and compilers."""

import pytest
import torch
from torch.testing import assert_close

from hpkern import functional as HF
from hpkern.check.norm import features
from hpkern.ops.norm import functional as steps

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias, self.slopes = (torch.nn.Parameter(torch.randn(6)) for _ in range(3))

    def forward(self, x):
        return HF.group_norm_act(x, 3, self.weight, self.bias, negative_slope=self.slopes)


def with_gradients(block, x):
    y = block(x)
    return y, torch.autograd.grad(y.square().sum(), [x, *block.parameters()])


def test_saves_only_its_input_and_small_tensors():
    x, saved = features(2, 6, 8, 8), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        Block()(x)
    assert [each.data_ptr() for each in saved if each.numel() > 6] == [x.data_ptr()]


@pytest.mark.parametrize("slope", [0.0, 0.3, "PReLU"])
def test_first_and_second_derivatives(slope):
    x = features(2, 4, 3, dtype=torch.float64)
    inputs = x, *(torch.randn(4).double().requires_grad_() for _ in range(3))

    def function(x, weight, bias, slopes):
        return HF.group_norm_act(x, 2, weight, bias, 0.1, slopes if slope == "PReLU" else slope)

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)
    grad = torch.randn_like(x)
    plain, differentiable = (
        torch.autograd.grad(function(*inputs), inputs, grad, create_graph=create, allow_unused=True)
        for create in (False, True)
    )
    assert_close(differentiable, plain)


def test_per_sample_gradients_by_torch_func():
    block, x = Block(), features(2, 6, 4, 5)
    gradients = torch.vmap(torch.func.grad(lambda sample: block(sample[None]).square().sum()))(x)
    assert_close(gradients, with_gradients(block, x)[1][0])


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_opcheck(place, channels_last):
    x = features(2, 6, 4, 5, channels_last=channels_last).detach().to(place)
    weight, bias, slopes = (torch.randn(6, device=place) for _ in range(3))
    y, mean, rstd = steps.forward(x, 3)
    leaves = [each.clone().requires_grad_() for each in (x, weight, slopes)]
    ops = torch.ops.hpkern
    for operator, *arguments in [
        (ops.norm_forward, leaves[0], 3, leaves[1], None, leaves[2], 1.0, 1e-5),
        (ops.norm_apply, x, mean, rstd, weight, bias, None, 0.0, y.clone()),
        (ops.norm_backward, y, x, mean, rstd, weight, bias, None, 0.1, [True, True, False, True]),
    ]:
        assert set(torch.library.opcheck(operator, (*arguments, "auto")).values()) == {"SUCCESS"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_to_one_graph(dynamic):
    block = Block()
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for x in features(2, 6, 4, 5), features(3, 6, 7, 3, channels_last=True):
        assert_close(with_gradients(compiled, x), with_gradients(block, x), rtol=0, atol=0)


def test_apply_compiles_in_place():
    def overwrite(x, mean, rstd):
        steps.apply(x, mean, rstd, None, None, 0.0, x)

    x = features(2, 6, 9).detach()
    y, mean, rstd = steps.forward(x, 2, negative_slope=0.0)
    torch.compile(overwrite, backend="aot_eager", fullgraph=True)(x, mean, rstd)
    assert torch.equal(x, y)


def test_exports_as_standard_operators():
    block, x = Block(), features(2, 6, 4, 5).detach()
    program = torch.export.export(block, (x,))
    assert not any("hpkern" in str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(x), block(x))


def test_meta_tensors():
    x = torch.empty(2, 6, 4, 5, device="meta").to(memory_format=torch.channels_last)
    y = Block().to("meta")(x)
    assert (y.shape, y.stride()) == (x.shape, x.stride())


def test_monai_tensors_keep_their_metadata():
    monai = pytest.importorskip("monai")
    block, x = Block(), features(2, 6, 4, 5, 3)
    images = [monai.data.MetaTensor(each, meta={"id": 7}) for each in x.detach()]
    actual = with_gradients(block, monai.data.list_data_collate(images).requires_grad_())
    assert actual[0].meta["id"].tolist() == [7, 7]
    assert_close(actual, with_gradients(block, x))
