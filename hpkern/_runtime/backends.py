"""Which back end runs an operation."""

import contextlib
import functools
import importlib
import importlib.util
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime import native
from hpkern._runtime.devices import common_device

BACKENDS = ("cpu", "triton", "cuda", "reference")

# What "auto" tries on each kind of device, best first. Other devices get the reference.
# On an H100 the CUDA and Triton kernels are about level, but CUDA takes half of the host's time.
_PREFERENCE = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}

_HAS_TRITON = importlib.util.find_spec("triton") is not None
_HAS_GPU_KERNELS = _HAS_TRITON or importlib.util.find_spec("hpkern._cuda") is not None


def _checked(name: str, source: str) -> str:
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"{source} must be 'auto' or one of {BACKENDS}, got {name!r}")
    return name


_requested = _checked(os.environ.get("HPKERN_BACKEND") or "auto", "HPKERN_BACKEND")


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run hpkern's operations on one back end: "cpu", "triton", "cuda", "reference" or "auto".

    A named back end never falls back: an operation that it cannot run raises a RuntimeError that
    says why. Like `torch.backends` flags, the choice holds for every thread. A backward pass uses
    the back end of its forward pass. The HPKERN_BACKEND variable sets the default.
    """
    global _requested
    previous, _requested = _requested, _checked(name, "the back end")
    try:
        yield
    finally:
        _requested = previous


def requested(device: torch.device, override: str | None = None) -> str:
    """Return "reference", or the name to pass to an operator. Traceable by torch.compile."""
    name = _requested if override is None else _checked(override, "backend")
    has_kernels = device.type in ("cpu", "meta") or (
        device.type == "cuda" and _HAS_GPU_KERNELS and torch.version.hip is None
    )
    return name if has_kernels or name != "auto" else "reference"


def device_type(backend: str) -> str:
    """The kind of tensor that a back end's kernels take."""
    interpreted = backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    return "cpu" if backend in ("cpu", "reference") or interpreted else "cuda"


def obstacle(backend: str) -> str | None:
    """Say why a back end cannot run on this machine, or return None."""
    if backend == "reference":
        return None
    if backend == "triton" and not _HAS_TRITON:
        return "Triton is not installed"
    if device_type(backend) == "cuda" and not torch.cuda.is_available():
        return "PyTorch sees no CUDA device"
    return None if backend == "triton" else native.obstacle(backend)


@functools.cache
def _resolve(name: str, device: torch.device) -> str:
    reasons = []
    for backend in _PREFERENCE.get(device.type, ("cpu",)) if name == "auto" else (name,):
        reason = obstacle(backend)
        if reason is None and device_type(backend) != device.type:
            reason = f"it takes {device_type(backend)} tensors, got one on {device}"
        if reason is None:
            return backend
        reasons.append(f"the {backend!r} back end cannot run: {reason}")
    raise RuntimeError("; ".join(reasons))


def available(device: torch.device) -> list[str]:
    """The back ends that have kernels for a device and can run here, best first, or raise."""
    _resolve("auto", device)
    return [name for name in _PREFERENCE[device.type] if obstacle(name) is None]


def resolve(name: str, first: Tensor, *others: Tensor | None) -> str:
    """Turn a requested name into a back end that can run on these tensors, or raise."""
    return _resolve(name, common_device(first, *others))


@functools.cache
def kernels(backend: str, operation: str) -> Any:
    """An operation's primitives, which have the same names and arguments in every back end."""
    if backend == "triton":
        return importlib.import_module(f"hpkern.ops.{operation}.triton_kernels")
    return native.Kernels(backend, operation)
