"""The kernels against PyTorch in float64, on any geometry, layout and number of threads."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from hpkern import functional as HF
from hpkern.check.case import error
from hpkern.check.conv import conv_case
from hpkern.ops.conv.primitives import KERNELS
from tests.conftest import on_backends_of

pytestmark = on_backends_of(KERNELS)

FILTERS = [(1, 1, 0), (3, 1, 0), (3, 1, 1), (3, 1, 2), (5, 1, 2), (5, 1, 4), (2, 2, 0), (3, 2, 1)]
CHANNELS = st.sampled_from([1, 2, 3, 8, 9, 16, 17, 33, 40])


@settings(max_examples=60)
@given(
    depth=st.sampled_from([None, *FILTERS]),
    plane=st.sampled_from(FILTERS),
    sizes=st.tuples(st.integers(1, 9), st.integers(1, 14), st.sampled_from([1, 2, 5, 8, 13, 83])),
    channels=st.tuples(CHANNELS, CHANNELS),
    batch=st.integers(1, 3),
    transposed=st.booleans(),
    channels_last=st.booleans(),
)
def test_any_geometry(backend, depth, plane, sizes, channels, batch, transposed, channels_last):
    axes = [plane, plane] if depth is None else [depth, plane, plane]
    sizes = sizes[-len(axes) :]
    for size, (taps, stride, padding) in zip(sizes, axes, strict=True):
        assume(size * stride + taps - 1 > 2 * padding if transposed else size + 2 * padding >= taps)
    kernel, stride, padding = zip(*axes, strict=True)
    case = conv_case(
        "any",
        (batch, channels[0], *sizes),
        channels[1],
        kernel,
        stride,
        padding,
        output_padding=[step - 1 for step in stride] if transposed else None,
        channels_last=channels_last,
    )
    errors = case.errors(backend, "cpu")
    assert errors.output.error < 1e-5 and errors.gradient.error < 1e-5, errors


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize(
    ("shape", "outputs"), [((1, 512, 4, 4, 4), 16), ((1, 2, 40, 40, 40), 2), ((1, 256, 24, 24), 16)]
)
def test_accuracy_with_many_terms_and_a_large_offset(backend, shape, outputs, offset):
    case = conv_case("long sums", shape, outputs, (3,) * (len(shape) - 2), offset=offset)
    errors = case.errors(backend, "cpu")
    assert errors.output.error < 1e-5 and errors.gradient.error < 1e-5, errors


@pytest.mark.parametrize("shape", [(1, 6, 20, 24, 24), (1, 70, 4, 8, 8)], ids=["chunks", "slices"])
def test_the_bits_do_not_depend_on_the_threads(backend, shape):
    case, threads, results = conv_case("threads", shape, 70, (3, 3, 3)), torch.get_num_threads(), []
    try:
        for count in 1, 2, 5:
            torch.set_num_threads(count)
            (y,), (grad_x, grad_weight, _) = case.evaluate(case.inputs("cpu"))
            results.append((y, grad_x, grad_weight))
    finally:
        torch.set_num_threads(threads)
    assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 2:7],
        lambda x: x[:, :5, 1:, :, 3:],
        lambda x: x[:, :5, :, :, ::2],
        lambda x: x[:, :5].transpose(2, 4),
        lambda x: x[:1, :1].expand(2, 5, -1, -1, -1),
        lambda x: x.contiguous(memory_format=torch.channels_last_3d)[:, 2:7, :, 1:],
    ],
)
def test_any_strides(backend, view):
    x = torch.randn(2, 9, 6, 7, 12, requires_grad=True)
    weight = torch.randn(5, 3, 3, 3, 4).movedim(-1, 0).requires_grad_()
    results = []
    for convolve in HF.conv3d, F.conv3d:
        y = convolve(view(x), weight, padding=1)
        results.append((y, *torch.autograd.grad(y.sum(), (x, weight))))  # a gradient of stride 0
    for actual, expected in zip(*results, strict=True):
        assert error(actual, expected) < 1e-5


@pytest.mark.parametrize(
    "needs", [(True, False, False), (False, True, False), (False, False, True)]
)
def test_one_gradient_alone(backend, needs):
    tensors = torch.randn(1, 3, 5, 6, 7), torch.randn(4, 3, 3, 3, 3), torch.randn(4)
    for tensor, need in zip(tensors, needs, strict=True):
        tensor.requires_grad_(need)
    leaf = tensors[needs.index(True)]
    actual, expected = (
        torch.autograd.grad(convolve(*tensors, padding=1).square().sum(), leaf)[0]
        for convolve in (HF.conv3d, F.conv3d)
    )
    assert error(actual, expected) < 1e-5


def test_a_nan_spreads_no_further_than_its_tiles(backend):
    x, weight = torch.randn(2, 3, 20, 20, 20), torch.randn(4, 3, 3, 3, 3)
    x[0, 1, 9, 9, 9] = torch.nan
    y, expected = HF.conv3d(x, weight, padding=1), F.conv3d(x, weight, padding=1)
    assert y[expected.isnan()].isnan().all()
    y[0, :, 8:12, 8:12, 8:12] = 0
    assert y.isfinite().all()
