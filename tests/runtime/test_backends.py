"""Choosing a back end: a named one runs or says why not, and never falls back."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import hpkern
from hpkern import functional as HF
from hpkern._runtime import backends, native
from hpkern.ops.bpca.primitives import KERNELS
from tests.commands import python

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is present")


@pytest.fixture(autouse=True)
def forget_choices():
    caches = (native.extension.cache_clear, backends.clear_caches)
    for clear in caches:
        clear()
    yield
    for clear in caches:
        clear()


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
    monkeypatch.setattr(native, "unavailable_reason", lambda *_: None)
    assert KERNELS.available(torch.device("cuda")) == ["cuda"]
    with hpkern.use_backend("triton"), pytest.raises(RuntimeError, match="Triton is not installed"):
        pool()


def test_an_extension_that_was_not_built(monkeypatch):
    monkeypatch.setitem(sys.modules, "hpkern._cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert "install hpkern again with nvcc" in backends.unavailable_reason("cuda")


def test_auto_passes_over_an_extension_that_fails_to_import(monkeypatch):
    def broken(_):
        raise ImportError("undefined symbol")

    gpu = torch.device("cuda", 0)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(native, "extension", broken)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert KERNELS.available(gpu) == ["triton"]
    assert "undefined symbol" in backends.unavailable_reason("cuda", gpu)
    monkeypatch.setattr(backends, "_HAS_TRITON", False)
    backends.clear_caches()
    assert KERNELS.select(gpu) == "reference"


def test_each_gpu_is_probed_itself(monkeypatch):
    current = [0]

    @contextlib.contextmanager
    def device(gpu):
        current.append(gpu.index)
        yield
        current.pop()

    extension = SimpleNamespace(unavailable_reason=lambda: ["", "no kernel image"][current[-1]])
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(native, "extension", lambda _: extension)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", device)
    assert KERNELS.available(torch.device("cuda", 0)) == ["cuda", "triton"]
    assert KERNELS.available(torch.device("cuda", 1)) == ["triton"]


def test_a_back_end_that_an_operation_lacks():
    kernels = backends.Kernels("augment", ("cpu",))
    assert kernels.select(torch.device("cuda", 0)) == "reference"
    with pytest.raises(RuntimeError, match="augment has no 'triton' kernels"):
        kernels.select(torch.device("cuda", 0), "triton")


def test_blocks_that_overlap_in_two_threads():
    first, second = hpkern.use_backend("reference"), hpkern.use_backend("cpu")
    with ThreadPoolExecutor(1) as other, ThreadPoolExecutor(1) as bystander:

        def choices():
            others = (each.submit(backends.requested).result() for each in (other, bystander))
            return backends.requested(), *others

        first.__enter__()
        other.submit(second.__enter__).result()
        assert choices() == ("reference", "cpu", "cpu")
        first.__exit__(None, None, None)
        assert choices() == ("cpu", "cpu", "cpu")
        other.submit(second.__exit__, None, None, None).result()
        assert choices() == ("auto", "auto", "auto")


def test_a_compiled_function_follows_the_choice():
    compiled = torch.compile(HF.bpca_pool3d, backend="eager", fullgraph=True)
    x = torch.randn(1, 2, 4, 4, 4)
    assert torch.equal(compiled(x), HF.bpca_pool3d(x))
    with hpkern.use_backend("cuda"), pytest.raises(RuntimeError, match="'cuda' back end"):
        compiled(x)
    assert torch.equal(compiled(x), HF.bpca_pool3d(x))


@without_gpu
def test_the_cuda_extension_imports_without_a_driver():
    assert "driver" in pytest.importorskip("hpkern._cuda").unavailable_reason()


def test_tensors_on_two_devices():
    with pytest.raises(RuntimeError, match="one device, got cpu and meta"):
        KERNELS.resolve("auto", torch.ones(1), None, torch.ones(1, device="meta"))


@pytest.mark.gpu
def test_a_basis_left_on_the_cpu():
    y, basis = HF.bpca_pool3d(torch.randn(1, 2, 4, 4, 4), return_basis=True)
    with pytest.raises(RuntimeError, match="one device, got cuda:0 and cpu"):
        HF.bpca_unpool3d(y.cuda(), basis)


def test_use_backend_nests_and_survives_errors():
    with hpkern.use_backend("reference"):
        with pytest.raises(KeyError), hpkern.use_backend("cpu"):
            raise KeyError
        with pytest.raises(ValueError, match=r"'triton'.*got 'gpu'"), hpkern.use_backend("gpu"):
            pass
        assert backends.requested() == "reference"
    assert backends.requested() == "auto"


def test_the_environment_sets_the_default():
    code = "import hpkern._runtime.backends as b; print(b.requested())"
    assert python("-c", code, HPKERN_BACKEND="reference").stdout == "reference\n"
    assert "HPKERN_BACKEND must be" in python("-c", code, HPKERN_BACKEND="fast").stderr


def test_only_extensions_that_were_built_and_can_run_are_offered(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "fma3": False})
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    assert native.instruction_sets() == ["baseline"]
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name.endswith("avx2"))
    monkeypatch.setattr(native, "extension", native.extension.__wrapped__)
    assert "install hpkern again on this machine" in native.unavailable_reason("cpu", None)


@pytest.mark.parametrize("name", native.instruction_sets())
def test_the_environment_picks_the_instruction_set(name, monkeypatch):
    monkeypatch.setenv("HPKERN_CPU_ISA", name)
    assert native.extension("cpu").__name__ == f"hpkern._cpu_{name}"


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("HPKERN_CPU_ISA", "mmx")
    widest = native.instruction_sets()[-1]
    with pytest.raises(RuntimeError, match=rf"HPKERN_CPU_ISA.*'{widest}'.*got 'mmx'"):
        pool()


@without_gpu
def test_a_failed_launch_raises(monkeypatch):
    """With no driver, every launch of the real extension fails before it touches a pointer."""
    extension = pytest.importorskip("hpkern._cuda")
    monkeypatch.setattr(backends, "_resolve", lambda *_: "cuda")
    monkeypatch.setattr(native, "extension", lambda _: extension)
    with pytest.raises(RuntimeError, match=r"CUDA launch failed: .*driver"):
        pool()
