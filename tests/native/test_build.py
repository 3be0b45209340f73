"""The package builds and works where there is no CUDA toolkit."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests import native_build

pytestmark = pytest.mark.native


def test_cuda_off_never_looks_for_nvcc():
    folder = native_build.build("without-cuda", "HPKERN_CUDA=OFF", target="help")
    assert "CMAKE_CUDA_COMPILER" not in (folder / "CMakeCache.txt").read_text()


def test_an_nvcc_without_cxx20_is_left_out_unless_cuda_was_required(tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'\n")
    nvcc.chmod(0o755)
    old = f"CMAKE_CUDA_COMPILER={nvcc}"
    folder = native_build.build("old-nvcc", old, "HPKERN_CUDA=AUTO", target="help")
    assert list(folder.glob("_cpu*_entry.cpp")) and not list(folder.glob("_cuda*"))
    with pytest.raises(AssertionError, match=r"nvcc 11\.8 has no C\+\+20"):
        native_build.build("old-nvcc", old, "HPKERN_CUDA=ON", target="help")


@pytest.mark.slow
def test_a_wheel_without_cuda_passes_its_check(tmp_path):
    command = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps"]
    command += [f"--config-settings=build-dir={tmp_path / 'build'}", native_build.ROOT]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"HPKERN_CUDA": "OFF"}, check=True)
    [path] = tmp_path.glob("hpkern-*.whl")
    with zipfile.ZipFile(path) as wheel:
        assert not [name for name in wheel.namelist() if name.startswith("hpkern/_cuda")]
        wheel.extractall(tmp_path / "site")

    # -S leaves out the import hook of an editable install, which would win over the wheel.
    libraries = [each for each in sys.path if each.endswith("-packages")]
    check = [sys.executable, "-S", "-m", "hpkern", "check", "--backend", "cpu"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(libraries)}
    subprocess.run(check, cwd=tmp_path / "site", env=environment, check=True)
