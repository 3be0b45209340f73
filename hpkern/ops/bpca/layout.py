"""The views and scratch tensors that the primitives take (see csrc/bpca/kernels.h)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hpkern._runtime.caching import cached
from hpkern._runtime.devices import workers
from hpkern._runtime.dtypes import real_dtype
from hpkern._runtime.memory import new_empty
from hpkern.ops.bpca import checks
from hpkern.ops.bpca.primitives import Blocks
from hpkern.ops.bpca.tiling import add_margins, is_channels_last
from hpkern.ops.bpca.window import Sampling

_CPU_SUMS_BYTES, _GPU_SUMS_BYTES = 512 << 10, 16 << 20
_CPU_BLOCKS_PER_CHUNK = 8192
_CPU_MAX_CHUNKS = 256  # This bounds the serial merge, and the threads that one sample can use.

# A GPU chunk is 256 threads, two of which fit on a multiprocessor. A thread adds at least 8
# blocks, to pay for its part in the reduction, and at most 256, which float32 can carry.
_GPU_MIN_BLOCKS, _GPU_MAX_BLOCKS, _GPU_RESIDENT_CHUNKS = 256 * 8, 256 * 256, 2

_new_empty_strided = Tensor.new_empty_strided  # unbound, like `new_empty`


class BlockLayout:
    """How volumes (N, C, D, H, W) of one shape are cut into blocks, with scores (N, C·rank, ...).

    Making one validates an operator's shapes and window.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        kernel: Sequence[int],
        rank: int,
        channels_last: bool,
    ) -> None:
        if len(shape) != 5 or any(size < 1 for size in shape):
            raise ValueError(
                f"expected a volume (N, C, D, H, W) with no empty axis, got {tuple(shape)}"
            )
        self.sampling = Sampling.decode(kernel)
        window = self.sampling.window
        checks.check_options(window, "sample", rank)
        batch, channels, *_ = checks.volume_shape(shape, dtype, 3)
        counts = checks.count_blocks(shape, 3, window, self.sampling.ceil_mode)

        self.batch, self.rank, self.channels_last = batch, rank, channels_last
        self.kernel, self.taps, self.real_dtype = window.kernel, window.taps, real_dtype(dtype)
        self.blocks_per_sample = channels * math.prod(counts)
        self.volume_shape, self.scores_shape = tuple(shape), (batch, channels * rank, *counts)
        self._volume_strides = _dense_strides(self.volume_shape, channels_last)
        self._scores_strides = _dense_strides(self.scores_shape, channels_last)
        # Each axis as (dimension, count, kernel, stride, padding, dilation), in memory order.
        channel = (1, channels, 1, 1, 0, 1)
        spatial = [(2 + i, counts[i], *window[i]) for i in range(3)]
        self._axes = (*spatial, channel) if channels_last else (channel, *spatial)

    def empty_volume(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return _new_empty_strided(like, self.volume_shape, self._volume_strides, dtype=dtype)

    def empty_scores(self, like: Tensor) -> Tensor:
        return _new_empty_strided(like, self.scores_shape, self._scores_strides)

    def empty_sums(self, like: Tensor, entries: int, backend: str) -> Tensor:
        """(N, chunks, entries): each chunk of a sample is summed by one CPU task or CUDA block."""
        batch, count = self.batch, self.blocks_per_sample
        if backend == "cpu":
            # The chunks do not depend on the thread count, so neither do the result's bits.
            chunks, budget = min(count // _CPU_BLOCKS_PER_CHUNK, _CPU_MAX_CHUNKS), _CPU_SUMS_BYTES
        else:
            wave = _GPU_RESIDENT_CHUNKS * workers(like.device)
            needed = -(-count // _GPU_MAX_BLOCKS)
            whole_waves = -(-batch * needed // wave) * wave // batch
            chunks, budget = min(whole_waves, count // _GPU_MIN_BLOCKS), _GPU_SUMS_BYTES
        chunks = max(min(chunks, budget // (8 * batch * entries)), 1)
        return new_empty(like, batch, chunks, entries, dtype=torch.float64)

    def blocks(self, x: Tensor, backend: str, add_remainder: bool = False) -> Blocks:
        """A volume's blocks, as a back end's primitives take them.

        A GPU gets a view (N, four axes that count blocks in memory order, kd, kh, kw). The CPU gets
        the volume with its windows, as csrc/bpca/bindings.cpp reads them.

        Args:
            add_remainder: The voxels beyond the last whole block are read as added to its edge,
                which is the gradient of `fill_remainder`. A GPU gets a copy for that.
        """
        if backend == "cpu":
            return x, not self.sampling.general, self.sampling.averaged, self._axes, add_remainder
        if self.sampling.general:
            raise ValueError(f"the {backend!r} kernels take only blocks that tile the volume")
        if add_remainder:
            (_, _, d, h, w), (kd, kh, kw) = self.volume_shape, self.kernel
            x = add_margins(x, (0, w % kw, 0, h % kh, 0, d % kd))
        strides = x.stride()
        counts = [axis[1] for axis in self._axes]
        steps = [strides[dim] * step for dim, _, _, step, _, _ in self._axes]
        return x.as_strided((self.batch, *counts, *self.kernel), (strides[0], *steps, *strides[2:]))

    def scores(self, y: Tensor, component: int) -> Tensor:
        """View one component's scores with the first five axes of `blocks`."""
        y = y if self.rank == 1 else y[:, component :: self.rank]
        return y.permute(0, 2, 3, 4, 1) if self.channels_last else y

    def fill_remainder(self, x: Tensor, repeat_edges: bool) -> None:
        """No kernel writes the voxels beyond the last whole block. Make them zeros, or its edge."""
        for dim in 2, 3, 4:
            if count := self.volume_shape[dim] % self.kernel[dim - 2]:
                remainder = x.narrow(dim, -count, count)
                if repeat_edges:
                    remainder.copy_(x.narrow(dim, -count - 1, 1))
                else:
                    remainder.zero_()


@cached
def block_layout(
    shape: Sequence[int], dtype: torch.dtype, kernel: Sequence[int], rank: int, channels_last: bool
) -> BlockLayout:
    return BlockLayout(shape, dtype, kernel, rank, channels_last)


def layout_of(x: Tensor, kernel: Sequence[int], rank: int) -> BlockLayout:
    channels_last = x.ndim == 5 and is_channels_last(x)
    return block_layout(x.shape, x.dtype, tuple(kernel), rank, channels_last)


def _dense_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    _, c, d, h, w = shape
    if channels_last:
        return d * h * w * c, 1, h * w * c, w * c, c
    return c * d * h * w, d * h * w, h * w, w, 1
