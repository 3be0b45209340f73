"""The norm's values and gradients, against PyTorch's own layers."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import hpkern
from hpkern import functional as HF
from hpkern.check.case import error
from hpkern.check.norm import features
from hpkern.ops.norm import functional as steps
from hpkern.ops.norm.primitives import KERNELS
from tests.conftest import backend_params, on_backends_of

each_backend = on_backends_of(KERNELS)
each_layout = pytest.mark.parametrize("channels_last", [False, True])


def pytorch(x, groups, weight, bias, eps, slope):
    z = torch.group_norm(x.contiguous(), groups, weight, bias, eps)
    if isinstance(slope, torch.Tensor):
        return F.prelu(z, slope)
    return z.relu() if slope == 0 else F.leaky_relu(z, slope)


def with_gradients(function, grad, *arguments):
    leaves = [each for each in arguments if isinstance(each, torch.Tensor)]
    y = function(*arguments)
    return y, *torch.autograd.grad(y, leaves, grad)


def parameter(size, device="cpu", dtype=torch.float32):
    return torch.randn(size, dtype=dtype).to(device).requires_grad_()


def assert_same_bits(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["cpu", "reference"])
@given(
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    groups=st.integers(1, 5),
    group_size=st.integers(1, 7),
    channels_last=st.booleans(),
    affine=st.booleans(),
    activation=st.sampled_from([0.0, 0.01, 1.0, -2.0, "shared", "per channel"]),
)
def test_equals_pytorch(name, sizes, groups, group_size, channels_last, affine, activation):
    channels, double = groups * group_size, torch.float64
    x = features(2, channels, *sizes, dtype=double, channels_last=channels_last)
    weight, bias = [parameter(channels, dtype=double) if affine else None for _ in range(2)]
    if isinstance(activation, str):
        activation = parameter(1 if activation == "shared" else channels, dtype=double)
    if group_size * math.prod(sizes) == 1:
        activation = 1.0  # PyTorch rounds its zeros to either side of the activation's corner
    arguments = torch.randn(x.shape, dtype=double), x, groups, weight, bias, 1e-3, activation
    with hpkern.use_backend(name):
        actual = with_gradients(HF.group_norm_act, *arguments)
    assert_close(actual, with_gradients(pytorch, *arguments), rtol=1e-9, atol=1e-9)


@each_backend
@each_layout
def test_keeps_the_layout_whatever_the_gradient_has(channels_last, device):
    x = features(2, 6, 3, 4, 5, channels_last=channels_last).to(device)
    wider = torch.randn(2, 9, 3, 4, 7, device=device)
    last = wider.contiguous(memory_format=torch.channels_last_3d)
    for grad in wider[:, :6, ..., 2:], last[:, 3:, ..., :5], wider[0, 0, 0, 0, 0].expand(x.shape):
        arguments = grad, x, 3, None, None, 1e-5, 0.1
        actual = with_gradients(HF.group_norm_act, *arguments)
        assert_close(actual, with_gradients(pytorch, *arguments))
        assert [each.stride() for each in actual] == [x.stride()] * 2


@each_layout
def test_slices_of_channels_are_not_copied(channels_last):
    x, grad = features(2, 12, 16, 16, channels_last=channels_last).detach().split(6, 1)
    _, mean, rstd = steps.forward(x, 3)
    with torch.no_grad(), torch.profiler.profile() as profile:
        steps.forward(x, 3)
        steps.backward(grad, x, mean, rstd, None, None, 0.0)
        steps.apply(x, mean, rstd, None, None, 0.0, grad)
    assert "aten::copy_" not in {event.name for event in profile.events()}


@each_backend
@each_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_steps_give_the_same_bits(channels_last, dtype, device):
    x = features(2, 21, 5, 9, dtype=dtype, channels_last=channels_last, offset=3).to(device)
    weight, bias, slopes = (parameter(21, device) for _ in range(3))
    y, mean, rstd = steps.forward(x, 7, weight, bias, negative_slope=slopes)
    known, grad = (mean, rstd, weight, bias, slopes), torch.randn_like(y)
    expected = torch.autograd.grad(y, (x, weight, bias, slopes), grad)
    with torch.no_grad():
        assert_same_bits(steps.backward(grad, x, *known), expected)
        found = steps.backward(grad, x, *known, needs=(False, False, True, False))
        assert_same_bits(found, (None, None, expected[2], None))

    for wider in torch.zeros(2, 30, 5, 9), torch.zeros(2, 5, 9, 30).movedim(-1, 1):
        wider = wider.to(x)
        steps.apply(x, *known, wider[:, 4:25])
        assert_same_bits(wider, F.pad(y, (0, 0, 0, 0, 4, 5)))
    assert_same_bits(steps.apply(x, *known, x.new_empty(2, 21, 9, 5).mT), y)
    own = x.detach().clone()
    assert_same_bits(steps.apply(own, *known, own), y)


def test_autograd_notices_a_saved_tensor_that_apply_overwrote():
    x = features(1, 2, 5) + 0
    y, mean, rstd = steps.forward(x, 2)
    steps.apply(x, mean, rstd, None, None, 1.0, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@each_backend
@each_layout
@pytest.mark.parametrize("first", [1e5, 0.0], ids=["offset", "offset and an outlier"])
def test_a_large_offset_costs_no_accuracy(channels_last, first, device):
    x = features(1, 2, 100, 100, channels_last=channels_last, offset=1e5).detach()
    x[..., 0, 0] = first
    grad, rest = torch.randn(x.shape), (2, None, None, 1e-5, 1.0)
    exact = with_gradients(pytorch, grad.double(), x.double().requires_grad_(), *rest)
    actual = with_gradients(
        HF.group_norm_act, grad.to(device), x.to(device).requires_grad_(), *rest
    )
    assert max(map(error, actual, exact)) < 1e-6


@each_backend
def test_a_constant_group_gives_its_bias(device):
    x, bias = torch.full((1, 3, 50), 12345.678, device=device), parameter(3, device)
    assert_same_bits(HF.group_norm_act(x, 3, bias=bias), bias.view(1, 3, 1).expand(x.shape))


@each_backend
@pytest.mark.parametrize("slope", [0.0, 0.1])
def test_a_scale_of_zero(slope, device):
    x = features(2, 4, 37).to(device)
    weight = torch.tensor([0.0, 0.0, 0.0, 1.0], device=device, requires_grad=True)
    bias = torch.tensor([1.0, -1.0, 0.0, 0.0], device=device, requires_grad=True)
    arguments = torch.randn_like(x), x, 2, weight, bias, 1e-5, slope
    assert_close(with_gradients(HF.group_norm_act, *arguments), with_gradients(pytorch, *arguments))


@each_backend
@each_layout
@pytest.mark.parametrize("activation", [0.0, 0.1, 1.0, "PReLU of 0"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
def test_values_that_are_not_finite(channels_last, activation, device):
    x = features(2, 5, 19, channels_last=channels_last).detach().to(device)
    x[1, 4, 7] = math.nan
    bias = torch.tensor([-math.inf, math.inf, math.nan, -100, 0], device=device, requires_grad=True)
    grad = torch.randn_like(x)
    grad[:, 3] = math.inf
    slope = torch.zeros(1, device=device) if isinstance(activation, str) else activation

    def run(function):
        y = function(x, 5, torch.ones_like(bias, requires_grad=True), bias, 1e-5, slope)
        return y, torch.autograd.grad(y, bias, grad)

    assert_close(run(HF.group_norm_act), run(pytorch), equal_nan=True)


@each_layout
@pytest.mark.parametrize("shape", [(1, 1, 300, 401), (2, 6, 150, 101), (5, 40, 30, 31)])
def test_the_bits_do_not_depend_on_the_threads(shape, channels_last):
    x, channels = features(*shape, channels_last=channels_last), shape[1]
    parameters = parameter(channels), parameter(channels), 1e-5, parameter(1)
    arguments, before = (torch.randn_like(x), x, (channels + 1) // 2), torch.get_num_threads()
    results = []
    try:
        for threads in 1, 2, 3:
            torch.set_num_threads(threads)
            results.append(with_gradients(HF.group_norm_act, *arguments, *parameters))
    finally:
        torch.set_num_threads(before)
    assert_same_bits(results[1:], [results[0]] * 2)


@each_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_input_with_float32_parameters(dtype, device):
    x, weight = features(2, 6, 41, dtype=dtype).to(device), parameter(6, device)
    grad, rest = torch.randn_like(x), (3, weight, parameter(6, device), 1e-5, 0.2)
    with torch.autocast(device, dtype):
        actual = with_gradients(HF.group_norm_act, grad, x, *rest)
    y, grad_x, *others = with_gradients(pytorch, grad.float(), x.float(), *rest)
    assert_close(actual, (y.to(dtype), grad_x.to(dtype), *others))


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0, 3)])
def test_empty_input(shape):
    x, weight = torch.empty(shape, requires_grad=True), parameter(4)
    y, grad_x, grad_weight = with_gradients(HF.group_norm_act, torch.empty(shape), x, 2, weight)
    assert y.shape == grad_x.shape == shape
    assert_same_bits(grad_weight, torch.zeros(4))


@pytest.mark.parametrize("name", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"x": torch.ones(2, 4)}, ValueError, r"1 to 3 spatial axes, got \(2, 4\)"),
        ({"x": torch.ones(2, 4, 3).long()}, TypeError, "got torch.int64"),
        ({"num_groups": 3}, ValueError, "divide the 4 channels, got 3"),
        ({"num_groups": 0}, ValueError, "divide the 4 channels, got 0"),
        ({"weight": torch.ones(2)}, ValueError, r"weight must .* \(4,\), got \(2,\)"),
        ({"bias": torch.ones(4).long()}, ValueError, "bias must be a float"),
        ({"negative_slope": torch.ones(2)}, ValueError, r"negative_slope must .* got \(2,\)"),
        ({"eps": -1.0}, ValueError, "eps must not be negative"),
    ],
)
def test_bad_arguments(name, change, kind, message):
    with pytest.raises(kind, match=message):
        HF.group_norm_act(**{"x": torch.ones(2, 4, 3), "num_groups": 2} | change, backend=name)


@pytest.mark.parametrize("backend", backend_params(["triton"])[-1:], indirect=True)
@each_layout
def test_triton_programs_that_take_several_tiles(channels_last, device, monkeypatch):
    """They are meant for volumes that are too large for the interpreter."""
    monkeypatch.setattr("hpkern.ops.norm.triton._MIN_PROGRAMS", 1)
    x = features(1, 2, 187, 189, channels_last=channels_last).to(device)
    arguments = torch.randn_like(x), x, 1, parameter(2, device), parameter(2, device), 1e-5, 1.0
    actual = with_gradients(HF.group_norm_act, *arguments)
    assert max(map(error, actual, with_gradients(pytorch, *arguments))) < 1e-5
