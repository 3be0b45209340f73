"""Compile the Triton kernels for real GPUs, on a machine that needs none.

    python -m tests.contract.compile_triton [name-filter] [--dump DIR] [--arch 90]

Every case goes through the real launchers, so each kernel is specialised as it is in use, but
nothing is run. Exits with 1 if a tuned case spills, or (without a filter) a kernel is not reached.
"""

import argparse
import importlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)  # Triton reads it on import

import triton
from triton.backends.compiler import GPUTarget

import hpkern
from hpkern._runtime import backends, devices, triton_launch

MULTIPROCESSORS = 132  # an H100's


def pretend_gpu(architecture):
    """Triton keeps its kernels per device, so each architecture is a device of its own."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)


def resources(compiled):
    """Registers per thread, and bytes of stack: spills and arrays that left the registers."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def module_at(path):
    return importlib.import_module(".".join(path.with_suffix("").parts).removesuffix(".__init__"))


def entry_points():
    """The @triton.jit functions that no other one calls."""
    package = Path(hpkern.__file__).parent
    functions = {
        value
        for path in package.glob("ops/*/triton/*.py")
        for value in vars(module_at(path.relative_to(package.parent))).values()
        if isinstance(value, triton.JITFunction) and value.__module__.startswith("hpkern")
    }
    called = {
        name
        for function in functions
        for name in re.findall(r"\w+", function.src)
        if name != function.__name__
    }
    return {function for function in functions if function.__name__ not in called}


def dump(compiled, stem):
    stem.parent.mkdir(parents=True, exist_ok=True)
    for language in ("ttgir", "ptx"):
        Path(f"{stem}.{language}").write_text(compiled.asm[language])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("filter", nargs="?", default="", help="part of a case's name")
    parser.add_argument("--dump", type=Path, metavar="DIR", help="write TTGIR and PTX here")
    parser.add_argument("--arch", type=int, action="append", help="default: 80 and 90")
    parser.add_argument("--tuned", action="store_true", help="only the tuned cases")
    options = parser.parse_args()
    reached, launched, usage, faults = set(), {}, {}, []

    def compile_instead(kernel, grid, *arguments, **keywords):
        passed = (kernel, *arguments, *keywords.values())
        reached.update(each for each in passed if isinstance(each, triton.JITFunction))
        compiled = kernel.warmup(*arguments, grid=grid, **keywords)
        launched[compiled.hash] = compiled

    triton_launch.launch = compile_instead
    devices.workers = lambda _: MULTIPROCESSORS
    backends.device_type = lambda _: "cpu"
    from hpkern.check.cases import CASES  # after the stand-ins, which its modules import by name

    every = [case for case in CASES if "triton" in case.kernels.backends]
    cases = [
        case for case in every if options.filter in case.name and (case.tuned or not options.tuned)
    ]
    if options.filter and not cases:
        parser.error(f"no case has {options.filter!r} in its name")
    for architecture in options.arch or (80, 90):
        pretend_gpu(architecture)
        for case in cases:
            print(f"sm_{architecture} {case.name}{' (tuned)' if case.tuned else ''}", flush=True)
            launched.clear()
            with hpkern.use_backend("triton"):
                case.evaluate(case.inputs("cpu"))
            for index, (key, compiled) in enumerate(launched.items()):
                if key not in usage:
                    usage[key] = resources(compiled)
                registers, stack = usage[key]
                print(f"    {compiled.name:32} {registers:3} registers {stack:5} bytes spilled")
                if stack and case.tuned:
                    faults.append(f"{compiled.name} spills on sm_{architecture} in {case.name}")
                if options.dump:
                    folder = options.dump / f"sm_{architecture}" / re.sub(r"\W+", "_", case.name)
                    dump(compiled, folder / f"{index}_{compiled.name}")
    if len(cases) == len(every):
        faults += [f"no case reaches {kernel}" for kernel in entry_points() - reached]
    print(f"{len(usage)} kernels compiled by Triton {triton.__version__}")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
