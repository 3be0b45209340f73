import fcntl
import functools
import os
from pathlib import Path

import hypothesis
import pytest
import torch

import hpkern
from hpkern._runtime import backends, native
from tests import native_build

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

assert Path(hpkern.__file__).is_relative_to(native_build.ROOT), "another checkout was imported"

hypothesis.settings.register_profile(
    "hpkern",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.load_profile("hpkern")

CPU_BACKENDS = [f"cpu-{name}" for name in native.instruction_sets()]


def backend_params(names=backends.KERNEL_BACKENDS):
    """Values for the `backend` fixture. Without a GPU, Triton and CUDA are emulated, slowly."""
    mark = pytest.mark.gpu if HAS_GPU else pytest.mark.native
    on_gpu = [pytest.param(name, marks=mark) for name in names if name != "cpu"]
    return [*map(pytest.param, CPU_BACKENDS), *on_gpu]


def on_backends_of(kernels):
    """A mark that limits the `backend` fixture to the back ends that an operation has."""
    return pytest.mark.parametrize("backend", backend_params(kernels.backends), indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@functools.cache
def emulated_cuda():
    folder = native_build.build("emulated", "HPKERN_EMULATE_CUDA=ON")
    return native_build.load(folder, "_cuda_emulated")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=backend_params())
def backend(request, monkeypatch):
    """Run the test on each instruction set, Triton and CUDA; without a GPU, those are emulated."""
    name, _, instruction_set = request.param.partition("-")
    caches = (native.extension.cache_clear, backends.clear_caches)
    if instruction_set:
        monkeypatch.setenv("HPKERN_CPU_ISA", instruction_set)
    if name == "cuda" and not HAS_GPU:
        built = native.extension
        monkeypatch.setattr(backends, "device_type", lambda _: "cpu")
        monkeypatch.setattr(
            native, "extension", lambda name: emulated_cuda() if name == "cuda" else built(name)
        )
    for clear in caches:
        clear()
    with hpkern.use_backend(name):
        yield name
    for clear in caches:
        clear()


@pytest.fixture
def device(backend):
    """Where the tensors of a test that uses `backend` belong."""
    return backends.device_type(backend)


@pytest.fixture
def much_memory(tmp_path_factory):
    """Tests that need gigabytes take turns across xdist's workers, and give the memory back."""
    run = tmp_path_factory.getbasetemp()
    shared = run.parent if "PYTEST_XDIST_WORKER" in os.environ else run
    with (shared / "much_memory.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


@pytest.fixture
def real_data():
    if not (folder := os.environ.get("HPKERN_TEST_DATA")):
        pytest.skip("HPKERN_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture
def blank_plots(monkeypatch):
    """Reports are built, but their plots are not drawn, which takes longer than a tiny training."""
    monkeypatch.setattr("hpkern.recipes.reporting.page._plot_address", lambda figure: "")
