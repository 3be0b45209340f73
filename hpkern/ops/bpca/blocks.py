"""The views and scratch tensors that the kernels take (see csrc/bpca/kernels.h).

A `window` here is packed (see window.py).
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime.devices import workers
from hpkern._runtime.memory import new_empty
from hpkern.ops.bpca.window import count_windows, unpack

_CPU_SUMS_BYTES, _GPU_SUMS_BYTES = 512 << 10, 16 << 20
_CPU_BLOCKS_PER_CHUNK = 2048
_CPU_MOST_CHUNKS = 256  # bounds the serial merge, and the threads that one sample can use

# A GPU chunk is 256 threads, two of which fit on a multiprocessor. A thread adds at least 8
# blocks, to pay for its part in the reduction, and at most 256, which float32 can carry.
_GPU_FEWEST_BLOCKS, _GPU_MOST_BLOCKS, _GPU_RESIDENT_CHUNKS = 256 * 8, 256 * 256, 2


def empty_volume(
    like: Tensor,
    channels: int,
    sizes: Sequence[int],
    channels_last: bool,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if not channels_last:
        return new_empty(like, like.shape[0], channels, *sizes, dtype=dtype)
    shape, layout = (like.shape[0], channels, *sizes), torch.channels_last_3d
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=layout)


def counts_of(sizes: Sequence[int], window: Sequence[int]) -> tuple[int, ...]:
    if len(window) == 3:
        return sizes[-3] // window[0], sizes[-2] // window[1], sizes[-1] // window[2]
    return count_windows(sizes[-3:], *unpack(window))


def taps_of(window: Sequence[int]) -> int:
    return math.prod(window if len(window) == 3 else window[:12:4])


def as_blocks(x: Tensor, window: Sequence[int], channels_last: bool, backend: str) -> Any:
    """View (N, C, D, H, W) as (N, four axes that count blocks in memory order, kd, kh, kw).

    The CPU's kernels take any windows, described as bindings.cpp reads them.
    """
    if backend == "cpu":
        return x, *_described(x.shape, tuple(window), channels_last)
    n, c, d, h, w = x.shape
    (sn, sc, sd, sh, sw), (kd, kh, kw) = x.stride(), window
    d, h, w, td, th, tw = d // kd, h // kh, w // kw, sd * kd, sh * kh, sw * kw
    if channels_last:
        return x.as_strided((n, d, h, w, c, kd, kh, kw), (sn, td, th, tw, sc, sd, sh, sw))
    return x.as_strided((n, c, d, h, w, kd, kh, kw), (sn, sc, td, th, tw, sd, sh, sw))


@functools.lru_cache(maxsize=256)
def _described(shape: torch.Size, window: tuple[int, ...], channels_last: bool) -> tuple[Any, ...]:
    counts, (axes, _) = counts_of(shape, window), unpack(window)
    channels, space = (1, shape[1], 1, 1, 0, 1), [(2 + i, counts[i], *axes[i]) for i in range(3)]
    return len(window) == 3, *((*space, channels) if channels_last else (channels, *space))


def as_scores(y: Tensor, component: int, rank: int, channels_last: bool) -> Tensor:
    """View one component of (N, C·r, ...) with the first five axes of `as_blocks`."""
    y = y if rank == 1 else y[:, component::rank]
    return y.permute(0, 2, 3, 4, 1) if channels_last else y


def empty_sums(scores: Tensor, entries: int, backend: str) -> Tensor:
    """(N, chunks, entries): each chunk of a sample is summed by one CPU task or CUDA block."""
    batch = scores.shape[0]
    count = scores.numel() // batch
    if backend == "cpu":
        # Not a function of the thread count, so neither are the result's bits.
        chunks, budget = min(count // _CPU_BLOCKS_PER_CHUNK, _CPU_MOST_CHUNKS), _CPU_SUMS_BYTES
    else:
        wave = _GPU_RESIDENT_CHUNKS * workers(scores.device)
        needed = -(-count // _GPU_MOST_BLOCKS)
        whole_waves = -(-batch * needed // wave) * wave // batch
        chunks, budget = min(whole_waves, count // _GPU_FEWEST_BLOCKS), _GPU_SUMS_BYTES
    chunks = max(1, min(chunks, budget // (8 * batch * entries)))
    return new_empty(scores, batch, chunks, entries, dtype=torch.float64)


def fill_remainder(x: Tensor, kernel: Sequence[int], repeat_edges: bool) -> None:
    """The voxels beyond the last whole block, which no kernel writes, become zeros or its edge."""
    shape = x.shape
    for dim in 2, 3, 4:
        if count := shape[dim] % kernel[dim - 2]:
            remainder = x.narrow(dim, -count, count)
            if repeat_edges:
                remainder.copy_(x.narrow(dim, -count - 1, 1))
            else:
                remainder.zero_()
