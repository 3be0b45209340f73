"""Everything that needs a real GPU, in one offline command: `make gpu-check`.

Stages run in turn, each whatever became of the one before. summary.json holds every command with
its exit status, time and output, and is brought up to date after each stage.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hpkern import _files

ROOT = Path(__file__).resolve().parents[1]
HPKERN = (sys.executable, "-m", "hpkern")

# What `hpkern bench` is given besides the device.
VOLUMES = "--shape 1x32x160x192x224 --shape 2x32x128x128x128 --dtype float32 --dtype bfloat16"
BENCHMARKS = {
    "unet": "unet BasicUNet --shape 2x1x128x128x128 --dtype bfloat16",  # needs MONAI
    "pool": f"pool {VOLUMES}",
    "pool-modes": f"pool {VOLUMES} --mode running --mode unpool --no-reference",
    "pool-passes": f"pool {VOLUMES} --mode passes --layout contiguous --layout channels-last",
    "cam": "cam",
    "warp": "warp --size 160x192x224",
    "ncc": "ncc --size 160x192x224",
    "stain": "stain",
    "stain-large": "stain --shape 1024x224x224",
}


def files_with_gpu_tests():
    """The others are not even collected: they may import extras, which GPU servers often lack."""
    sign = re.compile(r"mark\.gpu|usefixtures|def \w+\([^)]*\b(backend|device)\b")
    return [
        path for path in sorted(ROOT.glob("tests/*/**/test_*.py")) if sign.search(path.read_text())
    ]


def pytest_steps(options):
    marks = "not slow" if options.device == "cpu" else "gpu and not slow"
    workers = min(len(os.sched_getaffinity(0)), 16)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", marks]
    command += ["-k", options.keyword, *(["-n", workers] if workers > 2 else [])]
    command += ["--continue-on-collection-errors", *files_with_gpu_tests()]
    return {"tests": (command, {"OMP_NUM_THREADS": "1"})}


def sanitizer_steps(options):
    """Only our kernels are instrumented. Uncached allocations give each tensor its own bounds."""
    sources = "".join(path.read_text() for path in ROOT.glob("hpkern/ops/*/triton/*.py"))
    triton_kernels = re.findall(r"^@triton\.jit\b.*?^def (\w+)", sources, re.MULTILINE | re.DOTALL)
    filters = {"triton": [f"kne={name}" for name in triton_kernels], "cuda": ["kns=hpkern"]}
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "2"}
    steps = {}
    for tool in ("memcheck", "racecheck"):
        for backend, kernels in filters.items():
            command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
            command += ["--report-api-errors", "no", "--print-limit", "10"]
            command += [word for each in kernels for word in ("--kernel-name", each)]
            command += [*HPKERN, "check", "--backend", backend]
            steps[f"{tool}-{backend}"] = (command, environment)
    return steps


def bench_steps(options):
    steps = {}
    for name in options.bench or BENCHMARKS:
        command = [*HPKERN, "bench", *BENCHMARKS[name].split()]
        command += ["--device", options.device, "--seconds", options.seconds]
        command += ["--json", options.out / f"bench-{name}.json", "--overwrite"]
        steps[f"bench-{name}"] = (command, {})
    return steps


# Each stage's steps, and how many of them may run at once.
STAGES = {"tests": (pytest_steps, 1), "sanitizer": (sanitizer_steps, 4), "bench": (bench_steps, 1)}


def execute(name, command, environment, limit):
    command, begin = [str(word) for word in command], time.perf_counter()
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "COLUMNS": "110"} | environment
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        # timeout(1) ends the step's own children too, and reports a missing program.
        limited = ["timeout", "--verbose", "--kill-after=5", str(limit), *command]
        status = subprocess.call(limited, cwd=ROOT, env=environment, stdout=log, stderr=log)
        log.seek(0)
        lines = log.read().splitlines()
    shown = lines if name.startswith("bench") else lines[-40 if status else -3 :]
    print("\n".join([f"==== {name}", *shown]), flush=True)
    seconds = round(time.perf_counter() - begin, 1)
    return {"step": name, "status": status, "seconds": seconds, "command": command, "output": lines}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stage", choices=STAGES, action="append", help="default: all")
    parser.add_argument("--bench", choices=BENCHMARKS, action="append", help="default: all")
    parser.add_argument("--out", type=Path, default=time.strftime("results/gpu-%Y%m%d-%H%M%S"))
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu: for tests")
    parser.add_argument("--limit", type=float, default=240, help="seconds allowed for each step")
    parser.add_argument("--seconds", type=float, default=0.05, help="timing per contender")
    parser.add_argument("-k", dest="keyword", default="", help="passed to pytest")
    options = parser.parse_args(arguments)
    options.out = options.out.resolve()
    summary = options.out / "summary.json"
    try:
        _files.Outputs([summary, *options.out.glob("bench-*.json")], overwrite=options.overwrite)
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))

    results = []
    for stage in options.stage or STAGES:
        make_steps, at_once = STAGES[stage]
        with ThreadPoolExecutor(at_once) as pool:
            running = [
                pool.submit(execute, name, *step, options.limit)
                for name, step in make_steps(options).items()
            ]
        results += [each.result() for each in running]
        text = json.dumps(results, indent=1) + "\n"
        _files.replace_file(summary, lambda draft, text=text: draft.write_text(text))

    print(f"==== {summary}")
    for each in results:
        verdict = f"FAILED with status {each['status']}" if each["status"] else "passed"
        print(f"{each['step']:18} {each['seconds']:6.1f} s  {verdict}")
    return int(any(each["status"] for each in results))


if __name__ == "__main__":
    sys.exit(main())
