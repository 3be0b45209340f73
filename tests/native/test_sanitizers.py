"""The native code runs every case, and random calls, clean under AddressSanitizer and UBSan."""

import subprocess
import sys

import pytest

from hpkern._runtime import native
from tests import native_build
from tests.native import run_cases

pytestmark = [
    pytest.mark.native,
    pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's libasan"),
]

*NARROWER, WIDEST = (f"_cpu_{name}" for name in native.instruction_sets())


def library(name):
    return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.parametrize(
    "extension",
    [
        WIDEST,
        *(pytest.param(name, marks=pytest.mark.slow) for name in (*NARROWER, "_cuda_emulated")),
    ],
)
def test_cases_run_clean(extension):
    run_sanitized(extension)


@pytest.mark.parametrize(
    ("extension", "calls"),
    [
        (WIDEST, 300),
        *(pytest.param(name, 2000, marks=pytest.mark.slow) for name in (WIDEST, *NARROWER)),
    ],
)
def test_random_calls_run_clean(extension, calls):
    run_sanitized(extension, f"fuzz={calls}")


def run_sanitized(extension, only=""):
    emulated = extension == "_cuda_emulated"
    folder = native_build.build(
        "sanitized-emulated" if emulated else "sanitized",
        "HPKERN_SANITIZE=ON",
        "HPKERN_EMULATE_CUDA=ON" if emulated else "HPKERN_CUDA=OFF",
        target=extension,
    )
    status, output = run_cases.in_subprocess(
        folder,
        extension,
        only,
        # Python links neither, and libasan must find libstdc++ to follow exceptions.
        LD_PRELOAD=f"{library('libasan.so')} {library('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0",  # Python and PyTorch keep their memory to the end
    )
    assert status == 0, output[-10_000:]
