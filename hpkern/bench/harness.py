"""Timing several ways of doing one job, side by side.

An operation's module lists `Comparison`s, which allocate nothing until they are run:

    def comparisons(shape, device):
        yield Comparison(
            f"double {shape}",
            make_inputs=lambda: [torch.randn(shape, device=device)],
            check=lambda x: require_close(double(x), 2 * x.double(), 1e-6),
            contenders=[
                *on_each_backend(KERNELS, "double", double, device, 8 * math.prod(shape)),
                Contender("torch.mul", lambda x: 2 * x),
            ],
        )
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpkern._runtime import backends
from hpkern.bench import meters
from hpkern.check.case import error

_MIN_ROUNDS, _MAX_ROUNDS = 5, 31
_MAX_CALLS_PER_TURN = 200
_MIN_GPU_CALLS_PER_TURN = 10  # a turn starts on an idle GPU, which a loop does only once
_MAX_INPUT_COPIES = 256
# A longer call gains too little from a warm-up, or from queued launches, to be run again for it.
_SLOW_SECONDS = {"cpu": 2.0, "cuda": 0.02}


@dataclasses.dataclass(frozen=True)
class Contender:
    """
    Attributes:
        name: Its row in the table.
        function: What is timed, called with the inputs. Gradients are enabled.
        bytes_moved: The least it must read plus write, where that is known.
        prepare: Turns the comparison's inputs into its own (arrays, another layout), untimed.
        backend: The back end that hpkern's operations use inside `function`.
        may_fail: A peer that cannot do every job. It is then left out, with a warning.
    """

    name: str
    function: Callable[..., object]
    bytes_moved: float | None = None
    prepare: Callable[..., Sequence[Any]] | None = None
    backend: str | None = None
    may_fail: bool = False

    def selected(self) -> contextlib.AbstractContextManager[None]:
        return backends.use_backend(self.backend) if self.backend else contextlib.nullcontext()

    def bind(self, inputs: Sequence[Any]) -> Callable[[], object]:
        """The call to time. On a GPU it takes turns among copies that together overflow L2."""
        own = self.prepare(*inputs) if self.prepare else inputs
        copies = [own, *([_copy(each) for each in own] for _ in range(_copies_needed(own) - 1))]
        turns = itertools.cycle(copies)
        return lambda: self.function(*next(turns))


@dataclasses.dataclass(frozen=True)
class Comparison:
    """
    Attributes:
        name: The job and its sizes.
        make_inputs: The arguments, on their device, drawn from torch's seeded generators.
        check: Called with the inputs on each back end before any timing; raises if wrong.
        contenders: The others' times are given as multiples of the first one's.
        is_about_memory: Also measure what autograd saves, and plot memory beside time.
    """

    name: str
    make_inputs: Callable[[], Sequence[Any]]
    check: Callable[..., None]
    contenders: Sequence[Contender]
    is_about_memory: bool = False

    def checked_inputs(self) -> Sequence[Any]:
        torch.manual_seed(0)
        inputs = self.make_inputs()
        names = [each.backend for each in self.contenders if each.backend != "reference"]
        for name in dict.fromkeys(filter(None, names)) or ["auto"]:
            try:
                with backends.use_backend(name):
                    self.check(*inputs)
            except AssertionError as fault:
                raise RuntimeError(f"{self.name}: wrong result on {name!r}: {fault}") from fault
        return inputs


@dataclasses.dataclass(frozen=True)
class Measurement:
    """
    Attributes:
        seconds: The median time per call in a loop, host overhead included.
        quartiles: Of the same times.
        gpu_seconds: The median time per call when the GPU never waits for the host.
        peak_bytes: The most that one call allocates at a time, its result included.
        saved_bytes: What autograd saves for the backward pass, if that was measured.
    """

    name: str
    seconds: float
    quartiles: tuple[float, float]
    gpu_seconds: float | None
    peak_bytes: int
    bytes_moved: float | None
    saved_bytes: int | None = None


def on_each_backend(
    kernels: backends.Kernels[Any],
    name: str,
    function: Callable[..., object],
    device: str | torch.device,
    bytes_moved: float | None = None,
    prepare: Callable[..., Sequence[Any]] | None = None,
) -> list[Contender]:
    """One contender for each back end that can run on the device, the default first."""
    return [
        Contender(f"{name} ({backend})", function, bytes_moved, prepare, backend)
        for backend in kernels.available(torch.device(device))
        if (backend, device) != ("triton", "cpu")  # its interpreter is for tests, and takes minutes
    ]


def require_close(actual: Tensor, exact: Tensor, tolerance: float) -> None:
    """For a comparison's check; see `hpkern.check.case.error` for the measure."""
    if (found := error(actual, exact)) > tolerance:
        raise AssertionError(f"the error is {found:.1e}, and {tolerance:.1e} is allowed")


def measure(comparison: Comparison, device: torch.device, seconds: float) -> list[Measurement]:
    """Check the result, then time the contenders in turns, for about `seconds` each."""
    inputs = comparison.checked_inputs()
    timers = []
    for each in comparison.contenders:
        try:
            timers.append(_Timer(each, inputs, device, seconds))
        except Exception as fault:
            if not each.may_fail:
                raise
            cause = str(fault).partition("\n")[0]
            warnings.warn(f"{each.name!r} fails, and is left out: {cause}", stacklevel=2)
    for round_index in range(_MAX_ROUNDS):
        for timer in timers:
            # A slow contender has fewer turns, spread over the same stretch of time.
            if len(timer.times) * _MAX_ROUNDS <= round_index * timer.turns:
                timer.take_turn()
    return [timer.measurement(comparison.is_about_memory) for timer in timers]


class _Timer:
    def __init__(
        self, contender: Contender, inputs: Sequence[Any], device: torch.device, seconds: float
    ) -> None:
        self.contender, self.device, self.call = contender, device, contender.bind(inputs)
        self.times: list[float] = []
        self.gpu_times: list[float] = []
        with contender.selected():
            self.call()  # compiles, and fills caches
            self.peak_bytes = meters.peak_bytes(self.call, device)
            estimate = meters.loop_seconds(self.call, 1, device)
            self.is_quick = estimate < _SLOW_SECONDS[device.type]
            if self.is_quick:
                estimate = min(estimate, meters.loop_seconds(self.call, 1, device))
        self.calls = min(math.ceil(seconds / _MAX_ROUNDS / estimate), _MAX_CALLS_PER_TURN)
        if device.type == "cuda" and self.is_quick:
            self.calls = max(self.calls, _MIN_GPU_CALLS_PER_TURN)
        self.turns = max(_MIN_ROUNDS, min(round(seconds / estimate), _MAX_ROUNDS))

    def take_turn(self) -> None:
        time = functools.partial(meters.loop_seconds, self.call, device=self.device)
        with self.contender.selected():
            if self.is_quick:
                self.call()  # the previous contender has left the caches and allocator cold
            self.times.append(time(self.calls))
            if self.device.type == "cuda" and self.is_quick:
                calls = min(self.calls, 8)  # few enough launches for the driver's queue
                host_seconds = min(self.times[-1], 1e-3)  # longer calls wait for the GPU anyway
                self.gpu_times.append(time(calls, head_start=2 * calls * host_seconds))

    def measurement(self, with_saved_bytes: bool) -> Measurement:
        low, median, high = np.percentile(self.times, [25, 50, 75]).tolist()
        on_gpu = self.device.type == "cuda"
        gpu_seconds = float(np.median(self.gpu_times or self.times)) if on_gpu else None
        name, bytes_moved = self.contender.name, self.contender.bytes_moved
        with self.contender.selected():
            saved = meters.saved_bytes(self.call) if with_saved_bytes else None
        return Measurement(
            name, median, (low, high), gpu_seconds, self.peak_bytes, bytes_moved, saved
        )


def _copies_needed(inputs: Sequence[Any]) -> int:
    on_gpu = [each for each in inputs if isinstance(each, Tensor) and each.is_cuda]
    if not on_gpu:
        return 1
    cache = torch.cuda.get_device_properties(on_gpu[0].device).L2_cache_size
    return min(math.ceil(3 * cache / sum(each.nbytes for each in on_gpu)), _MAX_INPUT_COPIES)


def _copy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)
