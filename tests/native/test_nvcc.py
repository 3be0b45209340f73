"""nvcc compiles the CUDA sources, and keeps the kernels' values in registers.

A kernel may use local memory only if it is instantiated for double or is named wide_*.
"""

import re
import shutil
import subprocess

import pytest

from tests.native_build import ROOT

pytestmark = [
    pytest.mark.native,
    pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH"),
]

SOURCES = [str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("csrc/*/cuda*.cu"))]


def stack_bytes(source, architecture, folder):
    """Each kernel's stack frame, which holds its spills and any array that left the registers."""
    command = ["nvcc", "-std=c++20", "--expt-relaxed-constexpr", "-Icsrc", "-Xptxas=-v", "-cubin"]
    command += [f"-arch=sm_{architecture}", source, "-o", folder / "kernels.cubin"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    frames = dict(re.findall(r"Function properties for (\S+)\s+(\d+) bytes stack", done.stderr))
    assert frames, done.stderr
    names = subprocess.check_output(["c++filt", "--no-params", *frames], text=True).splitlines()
    return dict(zip(names, map(int, frames.values()), strict=True))


def forbidden(frames):
    exempt = re.compile(r"\bdouble\b|\bwide_")
    return {name: size for name, size in frames.items() if size and not exempt.search(name)}


@pytest.mark.parametrize("source", SOURCES)
def test_tuned_kernels_do_not_spill_on_sm_90(source, tmp_path):
    if spills := forbidden(stack_bytes(source, 90, tmp_path)):
        pytest.fail("\n".join(f"{size} bytes in {name}" for name, size in spills.items()))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 100, 120])
@pytest.mark.parametrize("source", SOURCES)
def test_compiles_for_other_gpus(source, architecture, tmp_path):
    assert stack_bytes(source, architecture, tmp_path)


def test_local_memory_is_noticed(tmp_path):
    source = tmp_path / "planted.cu"
    source.write_text("""
        template <class T> __global__ void count(const int* keys, const double* step, T* counts) {
          T own[64] = {};
          for (int i = 0; i < keys[0]; ++i) own[keys[i]] += *step;
          counts[threadIdx.x] = own[keys[1]];
        }
        template __global__ void count(const int*, const double*, float*);
        template __global__ void count(const int*, const double*, double*);
    """)
    assert forbidden(stack_bytes(source, 90, tmp_path)) == {"count<float>": 256}
