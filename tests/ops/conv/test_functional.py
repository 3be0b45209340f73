"""`conv3d` and `conv2d` stand in for PyTorch's: same arguments, layouts, errors and tools."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import hpkern
from hpkern import functional as HF
from hpkern.ops.conv import operators
from hpkern.ops.conv.functional import Options, convolution_backward, select_backend

SAME = Options((1, 1, 1), (1, 1, 1), (1, 1, 1), False, (0, 0, 0), 1)


@pytest.fixture(autouse=True)
def kernels_for_small_inputs_too():
    with hpkern.use_backend("cpu"):
        yield


def tensors(dtype=torch.float32):
    shapes = (2, 4, 5, 6, 7), (6, 4, 3, 3, 3), (6,)
    return [(torch.randn(shape, dtype=dtype) / 4).requires_grad_() for shape in shapes]


def close(actual, expected):
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "same"},
        {"padding": "valid"},
        {"padding": [1, 0, 2]},
        {"stride": 2, "padding": 1},
    ],
    ids=str,
)
def test_arguments_as_in_pytorch(options):
    x, weight, bias = tensors()
    close(HF.conv3d(x, weight, bias, **options), F.conv3d(x, weight, bias, **options))
    close(HF.conv3d(x[0], weight, **options), F.conv3d(x[0], weight, **options))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "call",
    [
        lambda f, x, w: f(x, w, dilation=2, padding=2),
        lambda f, x, w: f(x, w[:, :2], groups=2),
        lambda f, x, w: f(x, w, stride=3),
        lambda f, x, w: f(x, w, stride=(2,), padding=(1,)),
        lambda f, x, w: f(x, w[..., :2], padding="same"),
        lambda f, x, w: f(x.double(), w.double()),
        lambda f, x, w: f(x[:0], w),
    ],
)
def test_other_convolutions_are_pytorchs(call):
    x, weight, _ = tensors()
    assert torch.equal(call(HF.conv3d, x, weight), call(F.conv3d, x, weight))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w, b: HF.conv3d(x[:, :3], w), "to have 4 channels"),
        (lambda x, w, b: HF.conv3d(x[:, :, :2], w), "Kernel size can't be greater"),
        (lambda x, w, b: HF.conv3d(x, w, padding=-1), "negative padding"),
        (lambda x, w, b: HF.conv3d(x, w, b[:5]), "bias"),
        (lambda x, w, b: HF.conv3d(x, w.double()), "weight|type"),
        (lambda x, w, b: HF.conv3d(x, w, backend="triton"), "conv has no 'triton' kernels"),
        (lambda x, w, b: HF.conv2d(x, w), "Expected 3D .* or 4D"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(*tensors())


@pytest.mark.parametrize("changed", [(), (0,), (1,)], ids=["contiguous", "input", "weight"])
@pytest.mark.parametrize("channels", [1, 4])
def test_the_layout_is_pytorchs(changed, channels):
    operands = [torch.randn(2, channels, 9, 8), torch.randn(6, channels, 3, 3)]
    for index in changed:
        operands[index] = operands[index].to(memory_format=torch.channels_last)
    assert HF.conv2d(*operands).stride() == F.conv2d(*operands).stride()


def test_autocast():
    x, weight, bias = tensors()
    with torch.autocast("cpu", torch.bfloat16):
        y = HF.conv3d(x, weight, bias, padding=1)
    assert y.dtype == torch.bfloat16
    assert_close(y.float(), F.conv3d(x, weight, bias, padding=1), rtol=0.02, atol=0.02)
    assert torch.autograd.grad(y.sum(), weight)[0].dtype == torch.float32


def test_second_derivatives_and_torch_func():
    x, weight, bias = tensors()
    results = []
    for convolve in HF.conv3d, F.conv3d:
        (first,) = torch.autograd.grad(convolve(x, weight, bias).sin().sum(), x, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), (x, weight, bias))
        results.append((second, torch.func.jvp(convolve, (x, weight), (x, weight))))
    assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["auto", "cpu"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=str)
def test_opcheck(name, layout):
    x, weight, bias = tensors()
    x, geometry = x.detach().to(memory_format=layout), ([1, 1, 1], [1, 1, 1], False, [0, 0, 0])
    grad = F.conv3d(x, weight, padding=1).detach()
    backward = grad, x, weight.detach(), *geometry, [True, True], name
    torch.library.opcheck(operators.backward.overload, backward)
    torch.library.opcheck(
        operators.forward.overload, (x.requires_grad_(), weight, bias, *geometry, name)
    )


def test_direct_calls_are_checked():
    x, weight, _ = tensors()
    geometry = [1, 1, 1], [1, 1, 1], False, [0, 0, 0]
    with pytest.raises(ValueError, match=r"no torch\.float32 convolution"):
        torch.ops.hpkern.conv_forward(x, weight, None, [3, 3, 3], *geometry[1:], "cpu")
    with pytest.raises(ValueError, match=r"grad must be \(2, 6, 5, 6, 7\)"):
        torch.ops.hpkern.conv_backward(x, x, weight, *geometry, [True, True], "cpu")


def test_compiles_with_dynamic_shapes_and_exports_as_pytorchs():
    class Convolves(torch.nn.Module):
        def forward(self, x, weight):
            return HF.conv3d(x, weight, padding=1)

    x, weight, _ = tensors()
    compiled = torch.compile(Convolves(), backend="aot_eager", fullgraph=True, dynamic=True)
    for each in x, torch.cat([x, x], 3):
        assert torch.equal(compiled(each, weight), Convolves()(each, weight))
    assert "hpkern" not in torch.export.export(Convolves(), (x, weight)).graph_module.code


def test_one_compilation_serves_sizes_on_both_sides_of_the_rule():
    weight = torch.randn(16, 16, 3, 3)
    compiled = torch.compile(
        lambda x: HF.conv2d(x, weight, padding=1, backend="auto"),
        backend="eager",
        fullgraph=True,
        dynamic=True,
    )
    compiled(torch.randn(2, 16, 5, 6))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = torch.randn(2, 16, 130, 150)
        assert torch.equal(compiled(x), HF.conv2d(x, weight, padding=1, backend="cpu"))


@pytest.mark.parametrize(
    ("shape", "weight", "expected"),
    [
        ((2, 32, 48, 48, 48), (32, 32, 3, 3, 3), "auto"),
        ((1, 128, 16, 16, 16), (128, 128, 3, 3, 3), "auto"),
        ((1, 2, 3, 3, 3), (2, 2, 3, 3, 3), "reference"),
        ((2, 512, 2, 2, 2), (512, 512, 3, 3, 3), "reference"),
    ],
)
def test_the_rule_keeps_the_kernels_for_where_they_win(shape, weight, expected):
    x, weight = torch.empty(shape, device="meta"), torch.empty(weight, device="meta")
    assert select_backend(x, weight, SAME, "auto") == expected


@pytest.mark.parametrize(("side", "expected"), [(32, "reference"), (48, "auto")])
def test_one_tap_goes_to_the_kernels_only_to_spare_fresh_memory(side, expected):
    x = torch.empty(2, 32, side, side, side, device="meta")
    weight, options = torch.empty(14, 32, 1, 1, 1, device="meta"), SAME._replace(padding=(0, 0, 0))
    assert select_backend(x, weight, options, "auto") == expected


def test_onednn_gets_no_bfloat16_map_that_is_thinner_than_its_kernel():
    x, weight = torch.randn(2, 4, 2, 6, 7).bfloat16(), torch.randn(6, 4, 3, 3, 3).bfloat16()
    with torch.profiler.profile(record_shapes=True) as profile:
        y = HF.conv3d(x, weight.requires_grad_(), padding=1, backend="reference")
        (expected,) = torch.autograd.grad(y, weight, y)
        with torch.no_grad():
            _, grad, _ = convolution_backward(y, x, weight, SAME, (False, True, False), "reference")
    calls = [each for each in profile.events() if each.name == "aten::convolution_backward"]
    assert [each.input_dtypes[0] for each in calls] == ["float", "float"]
    assert y.dtype == grad.dtype == torch.bfloat16 and torch.equal(grad, expected)
