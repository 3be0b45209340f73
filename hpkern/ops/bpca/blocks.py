"""The views and scratch tensors that the kernels take (see csrc/bpca/kernels.h).

A `window` here is packed (see window.py).
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime.devices import workers
from hpkern._runtime.library import remembered
from hpkern._runtime.memory import new_empty
from hpkern.ops.bpca.tiling import is_channels_last
from hpkern.ops.bpca.window import count_windows, is_averaged, kernel_of, unpack

_CPU_SUMS_BYTES, _GPU_SUMS_BYTES = 512 << 10, 16 << 20
_CPU_BLOCKS_PER_CHUNK = 8192
_CPU_MOST_CHUNKS = 256  # bounds the serial merge, and the threads that one sample can use

# A GPU chunk is 256 threads, two of which fit on a multiprocessor. A thread adds at least 8
# blocks, to pay for its part in the reduction, and at most 256, which float32 can carry.
_GPU_FEWEST_BLOCKS, _GPU_MOST_BLOCKS, _GPU_RESIDENT_CHUNKS = 256 * 8, 256 * 256, 2

_new_empty_strided = Tensor.new_empty_strided  # unbound, like `new_empty`


class Blocking:
    """How volumes (N, C, D, H, W) of one shape are cut, into scores (N, C·rank, ...)."""

    def __init__(
        self, shape: Sequence[int], window: Sequence[int], rank: int, channels_last: bool
    ) -> None:
        (axes, ceil_mode), (batch, channels, *sizes) = unpack(window), shape
        counts = count_windows(sizes, axes, ceil_mode)
        self.kernel, self.rank, self.channels_last = kernel_of(axes), rank, channels_last
        self.tiles, self.taps = len(window) == 3, math.prod(self.kernel)
        self._averages = is_averaged(window)
        self.batch, self.per_sample = batch, channels * math.prod(counts)
        self._volume = _dense(shape, channels_last)
        self._scores = _dense((batch, channels * rank, *counts), channels_last)
        along = [(1, channels, 1, 1, 0, 1), *((2 + i, counts[i], *axes[i]) for i in range(3))]
        self._axes = (*along[1:], along[0]) if channels_last else tuple(along)

    def empty_volume(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return _new_empty_strided(like, *self._volume, dtype=dtype)

    def empty_scores(self, like: Tensor) -> Tensor:
        return _new_empty_strided(like, *self._scores)

    def empty_sums(self, like: Tensor, entries: int, backend: str) -> Tensor:
        """(N, chunks, entries): each chunk of a sample is summed by one CPU task or CUDA block."""
        batch, count = self.batch, self.per_sample
        if backend == "cpu":
            # Not a function of the thread count, so neither are the result's bits.
            chunks, budget = min(count // _CPU_BLOCKS_PER_CHUNK, _CPU_MOST_CHUNKS), _CPU_SUMS_BYTES
        else:
            wave = _GPU_RESIDENT_CHUNKS * workers(like.device)
            needed = -(-count // _GPU_MOST_BLOCKS)
            whole_waves = -(-batch * needed // wave) * wave // batch
            chunks, budget = min(whole_waves, count // _GPU_FEWEST_BLOCKS), _GPU_SUMS_BYTES
        chunks = min(chunks, budget // (8 * batch * entries)) or 1
        return new_empty(like, batch, chunks, entries, dtype=torch.float64)

    def blocks(self, x: Tensor, backend: str) -> Any:
        """View a volume as (N, four axes that count blocks in memory order, kd, kh, kw).

        The CPU's kernels take any windows, described as bindings.cpp reads them.
        """
        if backend not in ("cuda", "triton"):  # an operator given "reference" runs them too
            return x, self.tiles, self._averages, self._axes
        strides = x.stride()
        counts = [axis[1] for axis in self._axes]
        steps = [strides[dim] * step for dim, _, _, step, _, _ in self._axes]
        return x.as_strided((self.batch, *counts, *self.kernel), (strides[0], *steps, *strides[2:]))

    def scores(self, y: Tensor, component: int) -> Tensor:
        """View one component's scores with the first five axes of `blocks`."""
        y = y if self.rank == 1 else y[:, component :: self.rank]
        return y.permute(0, 2, 3, 4, 1) if self.channels_last else y


blocking = remembered(Blocking)


def blocking_of(x: Tensor, window: Sequence[int], rank: int) -> Blocking:
    return blocking(x.shape, tuple(window), rank, is_channels_last(x))


def _dense(shape: Sequence[int], channels_last: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape, and its strides."""
    _, c, d, h, w = shape = tuple(shape)
    if channels_last:
        return shape, (d * h * w * c, 1, h * w * c, w * c, c)
    return shape, (c * d * h * w, d * h * w, h * w, w, 1)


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
