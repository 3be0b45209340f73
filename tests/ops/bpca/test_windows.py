"""Any window, size and strides, against an oracle that loops."""

import hypothesis.strategies as st
import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from torch.testing import assert_close

from hpkern import functional as HF
from hpkern import reference
from hpkern.check.bpca import TOLERANCES, smooth
from hpkern.check.case import Case, error
from hpkern.ops.bpca.primitives import KERNELS
from tests.conftest import CPU_BACKENDS
from tests.ops.bpca import oracle


@st.composite
def axes(draw):
    kernel, stride, dilation = (draw(st.integers(1, most)) for most in (3, 4, 2))
    padding = draw(st.integers(0, kernel // 2))
    return kernel, stride, padding, dilation, dilation * (kernel - 1) + draw(st.integers(1, 5))


@settings(max_examples=60)
@given(st.tuples(axes(), axes(), axes()), st.booleans(), st.booleans())
def test_any_window(per_axis, ceil_mode, channels_last):
    kernel, stride, padding, dilation, size = zip(*per_axis, strict=True)
    window = kernel, stride, padding, dilation
    x = smooth(1, 4, *size, dtype=torch.float64, channels_last=channels_last)
    exact, mean, (vector,), _ = oracle.pool(x[0], *window, ceil_mode)
    restored = oracle.unpool(exact, mean, vector, *window, size)
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format

    def round_trip(functions, x):
        y, basis = functions.bpca_pool3d(x, *window, True, ceil_mode)
        return y, functions.bpca_unpool3d(y, basis, *window[:3], size, dilation=dilation)

    for functions in (HF, reference):
        y, unpooled = round_trip(functions, x)
        assert_close((y[0], unpooled[0]), (exact, restored))
        assert y.is_contiguous(memory_format=layout)
    assert torch.autograd.gradcheck(lambda x: round_trip(HF, x), x, fast_mode=True)


@given(st.data())
@settings(max_examples=6)
def test_any_strides_and_type(backend, device, data):
    """Slices and permutations, of the input and so of its gradient."""
    kernel = data.draw(st.sampled_from([(2, 2, 2), (1, 2, 2), (2, 2, 1), (1, 1, 3), (1, 2, 4)]))
    dtype = data.draw(st.sampled_from(list(TOLERANCES)))
    shape = [1, *(data.draw(st.sampled_from(sizes)) for sizes in ([3, 8], [6], [7, 8], [16, 37]))]
    order = data.draw(st.sampled_from([(0, 1, 2, 3, 4), (0, 2, 3, 4, 1), (4, 3, 2, 1, 0)]))
    start, step = data.draw(st.sampled_from([(0, 1), (1, 1), (8, 1), (0, 2)]))

    def pool(x):
        stored = x.permute(order).contiguous().permute(*np.argsort(order))
        return HF.bpca_pool3d(stored[..., start::step], kernel)

    case = Case(
        "strides", lambda: [smooth(*shape, dtype=dtype)], pool, *TOLERANCES[dtype], kernels=KERNELS
    )
    errors = case.errors(backend, device)
    assert errors.passes, errors


@pytest.mark.parametrize("kernel", [1, (2, 4, 4), (3, 4, 3), 4, (5, 4, 4)], ids=str)
def test_windows_at_the_limits_of_the_solver(kernel, backend, device):
    def pool(x):
        y, basis = HF.bpca_pool3d(x, kernel, return_basis=True)
        return y, *basis

    case = Case("wide", lambda: [smooth(1, 6, 6, 8, 12)], pool, 1e-5, 1e-4, kernels=KERNELS)
    errors = case.errors(backend, device)
    assert errors.passes, errors


@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "window",
    [(3,), ((1, 1, 4),), (3, 2, 1), (2, 1), (2, 2, 0, 1, False, True), (2, 3, 1, 2)],
    ids=str,
)
def test_rows_longer_than_a_vector(window, channels_last, dtype, backend):
    shape = (2, 21, 5, 4, 7) if channels_last else (2, 2, 5, 7, 75)
    x = smooth(*shape, dtype=dtype, channels_last=channels_last)
    case = Case(
        "rows",
        lambda: [x],
        lambda x: HF.bpca_pool3d(x, *window),
        *TOLERANCES[dtype],
        kernels=KERNELS,
    )
    errors = case.errors(backend, "cpu")
    assert errors.passes, errors


@st.composite
def wide_axes(draw):
    kernel, dilation = (
        draw(st.sampled_from([1, 2, 2, 3, 5, 9, 17, 18])),
        draw(st.sampled_from([1, 1, 3])),
    )
    stride = draw(st.sampled_from([kernel, kernel, 1, 2, 20]))
    return kernel, stride, draw(st.sampled_from([0, kernel // 2])), dilation


@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
@given(
    wide_axes(),
    st.sampled_from([(2, 2, 0, 1), (3, 2, 1, 1)]),
    st.sampled_from([(70, 6, 53), (2, 5, 1301), (3, 150, 52)]),
    st.sampled_from([torch.float32, torch.float64]),
    st.booleans(),
    st.booleans(),
)
def test_wide_windows_over_many_tiles(
    backend, width, height, shape, dtype, channels_last, ceil_mode
):
    x = smooth(2, shape[0], 1, *shape[1:], dtype=dtype, channels_last=channels_last)[:, :, 0]
    window = tuple(zip(height, width, strict=True))

    def round_trip(x):
        y, basis = HF.bpca_pool2d(x, *window, True, ceil_mode)
        return y, HF.bpca_unpool2d(y, basis, *window[:3], x.shape, dilation=window[3])

    case = Case("wide", lambda: [x], round_trip, *TOLERANCES[dtype], kernels=KERNELS)
    errors = case.errors(backend, "cpu")
    assert errors.passes, errors


@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
@settings(max_examples=40)
@given(
    st.sampled_from([(2, 2, 2), (3, 1, 3), (1, 4, 4), (2, 1, 18)]),
    st.sampled_from(
        [(3, 5, 7, 19), (19, 3, 11, 35), (2, 4, 4, 33), (1, 3, 5, 1301), (2, 3, 99, 20)]
    ),
    st.sampled_from(list(TOLERANCES)),
    st.sampled_from([(0, 1, 2, 3, 4), (0, 2, 3, 4, 1), (4, 3, 2, 1, 0)]),
    st.booleans(),
)
def test_unpooling_to_a_size_with_a_remainder(backend, kernel, shape, dtype, order, basis_grad):
    """The gradient arrives with its axes in any order."""
    y, basis = HF.bpca_pool3d(smooth(2, *shape, dtype=dtype), kernel, return_basis=True)
    inputs = [y, *(each.detach().requires_grad_(basis_grad) for each in basis)]

    def unpool(y, *basis):
        return HF.bpca_unpool3d(y, basis, kernel, output_size=shape).permute(order).flatten()

    case = Case("remainder", lambda: inputs, unpool, *TOLERANCES[dtype], kernels=KERNELS)
    errors = case.errors(backend, "cpu")
    assert errors.passes, errors


@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
@given(
    st.sampled_from([2, 3, 8, 27, 64]),
    st.lists(st.sampled_from([0, 1e-30, 1e-9, 0.3, 1.0]), min_size=1),
)
def test_any_spectrum(backend, taps, deviations):
    """Tied, vanishing and widely spread eigenvalues."""
    deviations = torch.tensor([1.0, *deviations] * taps, dtype=torch.float64)[:taps]
    axes = torch.linalg.qr(torch.randn(taps, taps, dtype=torch.float64)).Q
    rows = torch.cat([deviations[:, None] * axes, -deviations[:, None] * axes])
    y, basis = HF.bpca_pool2d(rows[None], (1, taps), return_basis=True, n_components=taps)
    vectors, scores = basis.components.view(taps, taps), y.view(taps, -1)
    close = {"rtol": 0, "atol": 1e-12}
    assert_close(vectors @ vectors.T, torch.eye(taps, dtype=torch.float64), **close)
    assert_close(
        scores @ scores.T / 2, deviations.sort(descending=True).values.square().diag(), **close
    )


@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
@pytest.mark.parametrize("variances", [(0.4, 0.28, 0.28, 0.04), (0.4, 0.27, 0.27, 0.03, 0, 0, 0)])
def test_a_later_tie_leaves_the_first_component_exact(backend, variances):
    """Whether a tie stalls a solver is a matter of rounding, so many orientations are tried."""
    taps, deviations = len(variances), torch.tensor(variances, dtype=torch.float64).sqrt()
    axes = torch.linalg.qr(torch.randn(2000, 1, taps, taps, dtype=torch.float64)).Q
    rows = deviations[:, None] * axes
    y = HF.bpca_pool2d(torch.cat([rows, -rows], 2), (1, taps))
    assert_close(y[:, 0, 0, 0].abs(), deviations[0].expand(len(y)), rtol=0, atol=1e-12)


def test_broadcast_gradients(device):
    x = smooth(1, 2, 4, 6, 16)

    def gradient(functions, x):
        y, basis = functions.bpca_pool3d(x, return_basis=True)
        loss = y.square().sum() + functions.bpca_unpool3d(y.sin(), basis).sum()
        return torch.autograd.grad(
            loss + functions.bpca_pool3d(x.cos(), n_components=2)[:, :1].sum(), x
        )[0]

    assert error(gradient(HF, x.to(device)), gradient(reference, x.double())) <= 1e-4


@given(st.integers(1, 8))
def test_later_components(rank):
    x = smooth(1, 6, 8, 8, 8, dtype=torch.float64)
    exact, *_, singular = oracle.pool(x[0], (2,) * 3, (2,) * 3, (0,) * 3, (1,) * 3, False, rank)
    assume(min(-np.diff(singular**2)) > 1e-3 * singular[0] ** 2)
    assert_close(HF.bpca_pool3d(x, n_components=rank)[0], exact)
    assert torch.autograd.gradcheck(
        lambda x: HF.bpca_pool3d(x, n_components=rank), x, fast_mode=True
    )


def test_images_are_volumes_one_voxel_deep():
    x = smooth(2, 4, 1, 9, 12, channels_last=True)
    y = HF.bpca_pool2d(x[:, :, 0], 3, 2, 1)
    assert torch.equal(y, HF.bpca_pool3d(x, (1, 3, 3), (1, 2, 2), (0, 1, 1))[:, :, 0])
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("scope", ["sample", "batch", "channel"])
def test_unbatched_and_empty(scope):
    x = smooth(1, 3, 4, 6, 5)
    y, basis = HF.bpca_pool3d(x[0], return_basis=True, scope=scope)
    assert torch.equal(y, HF.bpca_pool3d(x, scope=scope)[0])
    assert HF.bpca_unpool3d(y, basis, output_size=x[0].shape).shape == x[0].shape

    y, basis = HF.bpca_pool3d(x[:0], return_basis=True, scope=scope)
    restored = HF.bpca_unpool3d(y, basis, output_size=x.shape)
    assert (y.shape, restored.shape) == ((0, 3, 2, 3, 2), (0, 3, 4, 6, 5))
    assert not torch.autograd.grad(restored.sum(), x)[0].any()
