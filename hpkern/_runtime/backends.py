"""Which back ends an operation has, and which of them runs a call."""

import contextlib
import functools
import importlib
import importlib.util
import os
import threading
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from hpkern._runtime import native, torch_compat
from hpkern._runtime.validation import common_device

Primitives = TypeVar("Primitives")

# Best first. On an H100 the CUDA and Triton kernels are level, but CUDA takes half the host time.
KERNEL_BACKENDS = ("cpu", "cuda", "triton")
BACKENDS = (*KERNEL_BACKENDS, "reference")

_HAS_TRITON = importlib.util.find_spec("triton") is not None


def _check_name(name: str, source: str) -> str:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"{source} must be 'auto' or one of {BACKENDS}, got {name!r}")
    return name


_DEFAULT = _check_name(os.environ.get("HPKERN_BACKEND") or "auto", "HPKERN_BACKEND")

# The `use_backend` blocks that are open, oldest first, each with its thread and its back end.
_open_blocks: dict[object, tuple[int, str]] = {}
_lock = threading.Lock()
# What they come to, in plain attributes that torch.compile can guard on.
_process_choice = _DEFAULT
_thread_choice = threading.local()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run hpkern's operations on one back end: "cpu", "cuda", "triton", "reference" or "auto".

    A named back end never falls back: an operation that it cannot run raises a RuntimeError that
    says why. The choice holds for every thread that is not inside a block of its own, and a
    backward pass uses the back end of its forward pass. HPKERN_BACKEND sets the default.
    """
    block = object()
    with _lock:
        _open_blocks[block] = threading.get_ident(), _check_name(name, "the back end")
        _update_choices()
    try:
        yield
    finally:
        with _lock:
            del _open_blocks[block]
            _update_choices()


def _update_choices() -> None:
    global _process_choice
    everyones = [name for _, name in _open_blocks.values()]
    own = [name for thread, name in _open_blocks.values() if thread == threading.get_ident()]
    _process_choice = everyones[-1] if everyones else _DEFAULT
    _thread_choice.name = own[-1] if own else None


def requested() -> str:
    """The back end that `use_backend` or the environment asks for, which may be "auto"."""
    return getattr(_thread_choice, "name", None) or _process_choice


class Kernels(Generic[Primitives]):
    """Declares which back ends have an operation's primitives, and hands those out.

    Args:
        operation: The name of its folders in hpkern/ops and csrc.
        backends: Those of `KERNEL_BACKENDS` that it has.
        name: For messages and `hpkern check`, where an operation declares several sets of kernels.
    """

    def __init__(self, operation: str, backends: tuple[str, ...], name: str | None = None) -> None:
        self.operation = operation
        self.backends = tuple(each for each in KERNEL_BACKENDS if each in backends)
        self.name = name or operation

    def select(self, device: torch.device, backend: str | None = None) -> str:
        """For a public function: "reference", or else the name to pass to the operator.

        "auto" stays "auto", so that an exported program can move to another device.
        """
        name = requested() if backend is None else _check_name(backend, "backend")
        if name == "auto":
            return name if _has_kernels(self.backends, device) else "reference"
        if name != "reference" and name not in self.backends:
            raise RuntimeError(_lacks(self.name, self.backends, name))
        return name

    def select_float32(
        self, device: torch.device, dtype: torch.dtype, backend: str | None = None
    ) -> str:
        """`select` for kernels that compute in float32, which leave float64 to the reference."""
        name = self.select(device, backend)
        return self._fall_back(name, "float64") if dtype == torch.float64 else name

    def select_inference(
        self, *tensors: Tensor, dtype: torch.dtype | None = None, backend: str | None = None
    ) -> str:
        """`select_float32` for kernels that have no derivative either. `dtype` is the result's."""
        name = self.select(tensors[0].device, backend)
        is_differentiated = (
            not torch.compiler.is_compiling() and torch_compat.in_function_transform()
        )
        for each in tensors:
            if torch.float64 in (each.dtype, dtype):
                return self._fall_back(name, "float64")
            if is_differentiated or (each.requires_grad and torch.is_grad_enabled()):
                return self._fall_back(name, "a tensor that is being differentiated")
        # An exported program may move to a device that has none of these kernels.
        return "reference" if torch_compat.is_exporting() else name

    def _fall_back(self, name: str, cause: str) -> str:
        if name not in ("auto", "reference"):
            raise RuntimeError(
                f"got {cause}, which the {name!r} kernels of {self.name} do not take"
            )
        return "reference"

    def select_for_layer(self, x: Tensor, backend: str | None = None) -> str:
        """`select`, for an operation that stands in for PyTorch's own and must work where they do.

        The reference takes empty tensors, export, torch.func and forward-mode differentiation.
        """
        name = self.select(x.device, backend)
        if name == "auto" and (torch_compat.is_exporting() or torch_compat.in_function_transform()):
            return "reference"
        return name if x.numel() else "reference"

    def resolve(self, backend: str, first: Tensor, *others: Tensor | None) -> str:
        """For an operator: the back end that runs on these tensors. Raises if there is none."""
        return _resolve(self, backend, common_device(first, *others))

    def primitives(self, backend: str) -> Primitives:
        """The primitives of a back end that `resolve` returned."""
        return _load(self.operation, backend)

    def available(self, device: torch.device) -> list[str]:
        """The back ends that can run on a device here, best first. Raises if there are none."""
        _resolve(self, "auto", device)
        return [each for each in self.backends if not unavailable_reason(each, device)]


def device_type(backend: str) -> str:
    """The kind of tensor that a back end's kernels take."""
    interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    return "cpu" if backend in ("cpu", "reference") or interpreted else "cuda"


def unavailable_reason(backend: str, device: torch.device | None = None) -> str | None:
    """Why a back end cannot run on a device, by default its current one; or None if it can."""
    if backend == "reference":
        return None
    if backend == "triton" and not _HAS_TRITON:
        return "Triton is not installed"
    if device_type(backend) == "cuda" and not torch.cuda.is_available():
        return "PyTorch sees no CUDA device"
    if device is not None and device.type != device_type(backend):
        return f"it takes {device_type(backend)} tensors, got one on {device}"
    return None if backend == "triton" else native.unavailable_reason(backend, device)


def clear_caches() -> None:
    """Forget what was found and loaded. For tests that stand one back end in for another."""
    for cache in _find_kernels, _resolve, _load:
        cache.cache_clear()


@torch_compat.constant_when_compiled
def _has_kernels(backends: tuple[str, ...], device: torch.device) -> bool:
    """Dynamo would look through a cache at the function inside, so the cache is one call down."""
    return _find_kernels(backends, device)


@functools.cache
def _find_kernels(backends: tuple[str, ...], device: torch.device) -> bool:
    # A CPU extension that cannot load is a broken install, which the operator will report.
    if device.type in ("cpu", "meta"):
        return "cpu" in backends
    if device.type != "cuda" or torch.version.hip is not None:
        return False
    return any(not unavailable_reason(each, device) for each in backends)


@functools.cache
def _resolve(kernels: Kernels[Any], name: str, device: torch.device) -> str:
    if name == "auto":
        candidates = [
            each for each in kernels.backends if (each == "cpu") == (device.type == "cpu")
        ]
    elif name in kernels.backends:
        candidates = [name]
    else:
        raise RuntimeError(_lacks(kernels.name, kernels.backends, name))
    reasons = []
    for backend in candidates:
        if not (reason := unavailable_reason(backend, device)):
            return backend
        reasons.append(f"the {backend!r} back end cannot run: {reason}")
    raise RuntimeError("; ".join(reasons) or f"{kernels.name} has no kernels for {device}")


def _lacks(operation: str, backends: tuple[str, ...], backend: str) -> str:
    return f"{operation} has no {backend!r} kernels; its kernels are for {', '.join(backends)}"


@functools.cache
def _load(operation: str, backend: str) -> Any:
    if backend == "triton":
        return importlib.import_module(f"hpkern.ops.{operation}.triton")
    return native.Primitives(backend, operation)
