"""Reading time, memory and the machine's own figures. A GPU must be the current device."""

import os
import platform
import re
import statistics
import time
import tracemalloc
from collections.abc import Callable
from importlib import metadata
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

import hpkern
from hpkern._runtime import native, torch_compat

_GPU_CYCLES_PER_SECOND = 2e9  # about an H100's; a slower clock only lengthens the head start


def loop_seconds(
    call: Callable[[], object], calls: int, device: torch.device, head_start: float = 0.0
) -> float:
    """Seconds per call, back to back. A GPU first idles for `head_start` while launches queue."""
    if device.type != "cuda":
        begin = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - begin) / calls
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    if head_start:
        torch_compat.keep_gpu_busy(int(head_start * _GPU_CYCLES_PER_SECOND))
    start.record()
    for _ in range(calls):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / calls


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most that a call holds at once, of what torch and (on the CPU) NumPy allocate."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        call()
        _, python_peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return python_peak + max(accumulate(changes, initial=0))


def saved_bytes(call: Callable[[], object]) -> int:
    """What autograd saves for the backward pass during a call, apart from parameters."""
    sizes: dict[StorageWeakRef, int] = {}
    parameters = set()

    def count(tensor: Tensor) -> Tensor:
        storage = StorageWeakRef(tensor.untyped_storage())
        sizes[storage] = tensor.untyped_storage().nbytes()
        if isinstance(tensor, torch.nn.Parameter):
            parameters.add(storage)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        call()
    return sum(size for storage, size in sizes.items() if storage not in parameters)


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus written per second, by a copy far larger than the caches."""
    source = torch.ones(2**28 if device.type == "cuda" else 2**26, device=device)
    target = source.clone()
    times = [loop_seconds(lambda: target.copy_(source), 3, device) for _ in range(7)]
    return 2 * source.nbytes / statistics.median(times)


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def machine(device: torch.device) -> dict[str, str]:
    """The hardware, versions and settings that a figure depends on."""
    if device.type == "cuda":
        facts = {"device": torch.cuda.get_device_name(), "CUDA": str(torch.version.cuda)}
        facts |= {each.name: each.version for each in metadata.distributions(name="triton")}
    else:
        facts = {
            "device": _processor(),
            "instruction set": native.instruction_set(),
            "threads": str(torch.get_num_threads()),
            "THP_MEM_ALLOC_ENABLE": os.environ.get("THP_MEM_ALLOC_ENABLE", "0"),
        }
    return facts | {
        "torch": str(torch.__version__),
        "hpkern": hpkern.__version__,
        "Python": platform.python_version(),
    }


def _processor() -> str:
    description = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    found = re.search(r"model name\s*: (.+)", description)
    return found[1] if found else platform.machine()
