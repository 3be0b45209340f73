"""Loading the extensions and calling into them."""

import functools
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch  # before any extension, which then shares its OpenMP runtime
from torch import Tensor

from hpkern._runtime.devices import multiprocessors


def instruction_sets() -> list[str]:
    """The instruction sets that this processor has kernels for, narrowest first."""
    return importlib.import_module("hpkern._cpu_baseline").instruction_sets()


def instruction_set() -> str:
    """The widest one, unless HPKERN_CPU_ISA names another."""
    available = instruction_sets()
    name = os.environ.get("HPKERN_CPU_ISA") or available[-1]
    if name not in available:
        raise RuntimeError(f"HPKERN_CPU_ISA must be one of {available} here, got {name!r}")
    return name


@functools.cache
def extension(backend: str) -> ModuleType:
    name = "_cuda" if backend == "cuda" else f"_cpu_{instruction_set()}"
    return importlib.import_module(f"hpkern.{name}")


def obstacle(backend: str) -> str | None:
    try:
        return extension(backend).obstacle() or None
    except ModuleNotFoundError:
        needs = " with nvcc on the PATH" if backend == "cuda" else ""
        return f"its extension was not built; install hpkern again{needs}"


class Kernels:
    """An operation's native functions, taking tensors.

    The first argument sets the device. Only the CPU's take a tuple there.
    """

    def __init__(self, backend: str, operation: str) -> None:
        self._functions = getattr(extension(backend), operation)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = functools.partial(_call, getattr(self._functions, name))
        setattr(self, name, function)
        return function


def _call(function: Callable[..., Any], first: Tensor | tuple, *others: Any) -> Any:
    index = -1 if isinstance(first, tuple) else first.get_device()
    if index < 0:
        return function((torch.get_num_threads(), 0), first, *others)
    launch = (multiprocessors(index), torch._C._cuda_getCurrentRawStream(index))  # as Inductor does
    if index == torch._C._cuda_getDevice():
        return function(launch, first, *others)
    with torch.cuda.device(index):
        return function(launch, first, *others)
