"""Choosing a back end: a named one runs or says why not, and never falls back."""

import sys

import pytest
import torch

import hpkern
from hpkern import functional as HF
from hpkern._runtime import backends, native
from tests.commands import python

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is present")


@pytest.fixture(autouse=True)
def forget_choices():
    caches = (native.extension, backends.kernels, backends._resolve)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def pool(device="cpu"):
    return HF.bpca_pool3d(torch.randn(1, 2, 4, 4, 4, device=device))


@without_gpu
@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_a_gpu_back_end_without_a_gpu(name, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with hpkern.use_backend(name), pytest.raises(RuntimeError, match=f"'{name}'.*no CUDA device"):
        pool()


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "where"), [("cpu", "cuda"), ("triton", "cpu"), ("cuda", "cpu")])
def test_a_back_end_given_another_device_s_tensor(name, where):
    with hpkern.use_backend(name), pytest.raises(RuntimeError, match=f"got one on {where}"):
        pool(where)


def test_without_triton_a_gpu_gets_cuda_unless_triton_was_named(monkeypatch):
    monkeypatch.setattr(backends, "_HAS_TRITON", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(native, "obstacle", lambda _: None)
    assert backends.available(torch.device("cuda")) == ["cuda"]
    with hpkern.use_backend("triton"), pytest.raises(RuntimeError, match="Triton is not installed"):
        pool()


def test_an_extension_that_was_not_built(monkeypatch):
    monkeypatch.setitem(sys.modules, "hpkern._cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with hpkern.use_backend("cuda"), pytest.raises(RuntimeError, match=r"not built.*nvcc"):
        pool()


@without_gpu
def test_the_cuda_extension_imports_without_a_driver():
    assert "driver" in pytest.importorskip("hpkern._cuda").obstacle()


def test_tensors_on_two_devices():
    with pytest.raises(RuntimeError, match="one device, got cpu and meta"):
        backends.resolve("auto", torch.ones(1), None, torch.ones(1, device="meta"))


@pytest.mark.gpu
def test_a_basis_left_on_the_cpu():
    y, basis = HF.bpca_pool3d(torch.randn(1, 2, 4, 4, 4), return_basis=True)
    with pytest.raises(RuntimeError, match="one device, got cuda:0 and cpu"):
        HF.bpca_unpool3d(y.cuda(), basis)


def test_use_backend_nests_and_survives_errors():
    cpu = torch.device("cpu")
    with hpkern.use_backend("reference"):
        with pytest.raises(KeyError), hpkern.use_backend("cpu"):
            raise KeyError
        with pytest.raises(ValueError, match=r"'triton'.*got 'gpu'"), hpkern.use_backend("gpu"):
            pass
        assert backends.requested(cpu) == "reference"
    assert backends.requested(cpu) == "auto"


def test_the_environment_sets_the_default():
    code = "import torch, hpkern._runtime.backends as b; print(b.requested(torch.device('cpu')))"
    assert python("-c", code, HPKERN_BACKEND="reference").stdout == "reference\n"
    assert "HPKERN_BACKEND must be" in python("-c", code, HPKERN_BACKEND="fast").stderr


@pytest.mark.parametrize("name", native.instruction_sets())
def test_the_environment_picks_the_instruction_set(name, monkeypatch):
    monkeypatch.setenv("HPKERN_CPU_ISA", name)
    assert native.extension("cpu").__name__ == f"hpkern._cpu_{name}"


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("HPKERN_CPU_ISA", "mmx")
    with pytest.raises(RuntimeError, match=r"HPKERN_CPU_ISA.*'baseline'.*got 'mmx'"):
        pool()


@without_gpu
def test_a_failed_launch_raises(monkeypatch):
    """With no driver, every launch of the real extension fails before it touches a pointer."""
    extension = pytest.importorskip("hpkern._cuda")
    monkeypatch.setattr(backends, "_resolve", lambda *_: "cuda")
    monkeypatch.setattr(native, "extension", lambda _: extension)
    with pytest.raises(RuntimeError, match=r"CUDA launch failed: .*driver"):
        pool()
