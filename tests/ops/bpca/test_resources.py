"""Memory, launches, threads and very large tensors."""

import pytest
import torch
from torch.testing import assert_close

import hpkern
from hpkern import functional as HF
from hpkern import reference
from hpkern.bench import meters
from hpkern.check.bpca import smooth
from hpkern.check.case import error

GPU_BACKENDS = ["triton", "cuda"]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("tracks", [False, True])
def test_memory_is_the_output_and_the_gradient(channels_last, tracks):
    x = smooth(1, 16, 64, 64, 65, channels_last=channels_last)
    layer = hpkern.BPCAPool3d(track_running_stats=tracks)
    peak = meters.peak_bytes(lambda: torch.autograd.grad(layer(x).sum(), x), x.device)
    assert x.nbytes <= peak <= x.nbytes * 9 // 8 + 2**20


@pytest.mark.parametrize(
    ("options", "saves_input"),
    [({}, True), ({"basis_grad": False}, False), ({"track_running_stats": True}, False)],
)
def test_what_is_saved_for_backward(options, saves_input):
    x, saved = smooth(1, 4, 16, 16, 16), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        hpkern.BPCAPool3d(**options)(x)
    assert [each.data_ptr() for each in saved if each.numel() > 100] == [x.data_ptr()] * saves_input


def test_overlapping_windows_are_not_copied():
    x, layer = smooth(1, 16, 32, 32, 33), hpkern.BPCAPool3d(3, 2, 1)
    peak = meters.peak_bytes(lambda: torch.autograd.grad(layer(x).sum(), x), x.device)
    assert peak <= x.nbytes * 5 // 4 + 2**20


@pytest.mark.parametrize("basis_grad", [False, True])
def test_unpooling_to_an_odd_size_does_not_copy_the_gradient(basis_grad):
    x = smooth(1, 16, 33, 33, 33).requires_grad_(basis_grad)
    y, basis = HF.bpca_pool3d(x, return_basis=True)
    restored = HF.bpca_unpool3d(y.requires_grad_(), basis, output_size=x.shape)
    peak = meters.peak_bytes(lambda: torch.autograd.grad(restored, y, x.detach()), x.device)
    assert peak <= x.nbytes // 4


@pytest.mark.parametrize("window", [(2,), (3, 1, 1)], ids=str)
@pytest.mark.parametrize("channels_last", [False, True])
def test_bits_do_not_depend_on_the_thread_count(window, channels_last):
    x = smooth(1, 8, 32, 32, 34, channels_last=channels_last)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            y = HF.bpca_pool3d(x, *window)
            results.append((y, torch.autograd.grad(y, x, y.detach().flip(1))))
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_three_launches_in_each_direction(name):
    x = smooth(2, 8, 16, 16, 16).detach().cuda().requires_grad_()
    upstream = torch.randn(2, 8, 8, 8, 8, device="cuda")
    with torch.profiler.profile() as profile:
        torch.autograd.grad(HF.bpca_pool3d(x, backend=name), x, upstream)
        torch.cuda.synchronize()
    launched = [each.name for each in profile.events() if each.device_type.name == "CUDA"]
    assert len(launched) == 6, launched


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_BACKENDS)
@pytest.mark.parametrize("shape", [(70_000, 4, 4, 4, 8), (1, 32, 80, 96, 112)], ids=str)
def test_many_groups_and_many_chunks(name, shape):
    x = torch.randn(shape, device="cuda")
    x = (x + 3 * torch.randn(*shape[:4], 1, device="cuda").cumsum(3) + 50).requires_grad_()
    y = HF.bpca_pool3d(x, backend=name)
    upstream = torch.randn_like(y)
    (gradient,) = torch.autograd.grad(y, x, upstream)
    exact = reference.bpca_pool3d(last := x[-20:].double())
    assert error(y[-20:], exact) <= 1e-5
    assert (
        error(gradient[-20:], torch.autograd.grad(exact, last, upstream[-20:].double())[0]) <= 1e-4
    )


@pytest.mark.parametrize(
    ("place", "name"),
    [
        pytest.param("cpu", "cpu", marks=pytest.mark.slow),
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in GPU_BACKENDS),
    ],
)
def test_more_than_two_to_the_31_elements(place, name, much_memory):
    """Repeating channels changes neither the basis nor the gradient."""
    small = smooth(1, 1, 128, 128, 128, dtype=torch.bfloat16).detach().to(place).requires_grad_()
    x = small.detach().repeat(1, 1030, 1, 1, 1).requires_grad_()
    y, exact = HF.bpca_pool3d(x, backend=name), reference.bpca_pool3d(small.double())
    upstream = torch.randn_like(y[:, :1])
    (gradient,) = torch.autograd.grad(y, x, upstream.expand_as(y))
    assert x.numel() > 2**31
    assert error(y[:, -1:], exact) <= 2**-8
    assert error(gradient[:, -1:], torch.autograd.grad(exact, small, upstream.double())[0]) <= 2**-7
