"""Loading the extensions and calling into them."""

import contextlib
import functools
import importlib.util
import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch  # before any extension, which then shares its OpenMP runtime
from torch import Tensor

from hpkern._runtime import torch_compat
from hpkern._runtime.devices import multiprocessors

# Each has an extension of its own, which needs these features of the processor.
_INSTRUCTION_SETS = {
    "baseline": (),
    "avx2": ("avx2", "fma3", "bmi2", "f16c"),
    "avx512": ("avx512_f", "avx512_bw", "avx512_cd", "avx512_dq", "avx512_vl"),
}


def instruction_sets() -> list[str]:
    """Those that were built and that this processor can run, narrowest first."""
    has = torch.cpu.get_capabilities()
    return [
        name
        for name, features in _INSTRUCTION_SETS.items()
        if all(map(has.get, features)) and importlib.util.find_spec(f"hpkern._cpu_{name}")
    ]


def instruction_set() -> str:
    """The widest one, unless HPKERN_CPU_ISA names another."""
    if not (available := instruction_sets()):
        raise ModuleNotFoundError("hpkern has no CPU kernels that this processor can run")
    name = os.environ.get("HPKERN_CPU_ISA") or available[-1]
    if name not in available:
        raise RuntimeError(f"HPKERN_CPU_ISA must be one of {available} here, got {name!r}")
    return name


@functools.cache
def extension(backend: str) -> ModuleType:
    name = "_cuda" if backend == "cuda" else f"_cpu_{instruction_set()}"
    return importlib.import_module(f"hpkern.{name}")


def unavailable_reason(backend: str, device: torch.device | None) -> str | None:
    """Why an extension's kernels cannot run on a device, or None if they can."""
    try:
        module = extension(backend)
    except ModuleNotFoundError:
        needs = " with nvcc on the PATH" if backend == "cuda" else " on this machine"
        return f"its extension was not built; install hpkern again{needs}"
    except ImportError as error:
        return f"its extension cannot be loaded: {error}"
    # A machine's GPUs may differ, and the extension asks about the current one.
    is_gpu = device is not None and device.type == "cuda"
    with torch.cuda.device(device) if is_gpu else contextlib.nullcontext():
        return module.unavailable_reason() or None


class Primitives:
    """The functions that csrc/<operation>/bindings.cpp exports, as methods that take tensors."""

    def __init__(self, backend: str, operation: str) -> None:
        launch = _launch_on_gpu if backend == "cuda" else _launch_on_cpu
        for name, function in vars(getattr(extension(backend), operation)).items():
            if inspect.isbuiltin(function):
                setattr(self, name, functools.partial(launch, function))


# Every native function first takes a Launch (csrc/common/tensor.h): its workers and its stream.


def _launch_on_cpu(function: Callable[..., Any], *arguments: Any) -> Any:
    return function((torch.get_num_threads(), 0), *arguments)


def _launch_on_gpu(function: Callable[..., Any], first: Tensor, *others: Any) -> Any:
    """Run on the device of the first argument, in that device's current stream."""
    index = first.get_device()
    if index < 0:  # The tests' emulator runs the CUDA sources on CPU tensors.
        return _launch_on_cpu(function, first, *others)
    launch = multiprocessors(index), torch_compat.current_cuda_stream(index)
    if index == torch_compat.current_cuda_device():
        return function(launch, first, *others)
    with torch.cuda.device(index):
        return function(launch, first, *others)
