"""The plumbing of `make gpu-check`, without a GPU."""

import json
import os

import pytest

from tests import gpu_check


def run(folder, line):
    status = gpu_check.main([*line.split(), "--device", "cpu", "--out", str(folder)])
    return status, {
        each["step"]: each for each in json.loads((folder / "summary.json").read_text())
    }


@pytest.fixture
def sanitizer(tmp_path, monkeypatch):
    """Put a shell script in place of compute-sanitizer."""

    def install(script):
        (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "compute-sanitizer").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    return install


def test_a_failed_stage_does_not_stop_the_others(tmp_path, sanitizer, monkeypatch):
    sanitizer('echo "uncached=$PYTORCH_NO_CUDA_MEMORY_CACHING"; [ "$2" = memcheck ]')
    [file] = [path for path in gpu_check.files_with_gpu_tests() if path.stem == "test_backends"]
    monkeypatch.setattr(gpu_check, "files_with_gpu_tests", lambda: [file])
    monkeypatch.setitem(gpu_check.BENCHMARKS, "pool", "pool --shape 2x8x8x8")
    stages = "--stage sanitizer --stage tests --stage bench"
    status, steps = run(tmp_path, f"{stages} --bench pool --seconds 1e-6 -k two_devices")
    assert status == 1
    assert [name for name in steps if steps[name]["status"]] == [
        "racecheck-triton",
        "racecheck-cuda",
    ]
    assert steps["memcheck-cuda"]["output"] == ["uncached=1"]
    assert any(word.startswith("kne=") for word in steps["memcheck-triton"]["command"])
    assert "1 passed" in steps["tests"]["output"][-1]
    assert json.loads((tmp_path / "bench-pool.json").read_text())["comparisons"]


def test_a_step_that_hangs_is_ended_and_its_results_are_kept(tmp_path, sanitizer):
    sanitizer("echo begun; exec sleep 60")
    status, steps = run(tmp_path, "--stage sanitizer --limit 1")
    assert status == 1 and steps["memcheck-cuda"]["status"] == 124
    assert steps["memcheck-cuda"]["output"][0] == "begun"
    with pytest.raises(SystemExit):
        run(tmp_path, "--stage sanitizer")
