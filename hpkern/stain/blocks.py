"""Working through images of any size in bounded memory."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from hpkern._runtime.memory import with_huge_pages

Block = tuple[slice, slice, slice, slice]
"""An index into (N, C, H, W) images."""

# The pixels in a block. A CPU runs a sequence of PyTorch steps fastest on small blocks, whose
# temporaries stay in the cache (tuned on Zen 5). A GPU, or a single kernel, wants large ones.
SMALL_BLOCK = 1 << 17
LARGE_BLOCK = 1 << 22


def block_size_for_steps(images: Tensor) -> int:
    return SMALL_BLOCK if images.is_cpu else LARGE_BLOCK


def batch_slices(count: int, pixels_each: int, block_size: int) -> list[slice]:
    """Slices of a batch that each hold as many images as fit into a block, and at least one."""
    step = max(block_size // max(pixels_each, 1), 1)
    return [slice(first, first + step) for first in range(0, count, step)]


def blocks(images: Tensor, block_size: int) -> Iterator[Block]:
    """Indices that cover a batch. Each holds several images, or else a part of one."""
    count, _, height, width = images.shape
    columns = max(min(width, block_size), 1)
    rows = max(min(height, block_size // columns), 1)
    for batch in batch_slices(count, rows * columns, block_size):
        for top in range(0, height, rows):
            for left in range(0, width, columns):
                yield batch, slice(None), slice(top, top + rows), slice(left, left + columns)


def map_blocks(
    function: Callable[[Tensor, slice], Tensor], images: Tensor, block_size: int
) -> Tensor:
    """Apply `function(a block, its slice of the batch)`, which returns a tensor like the block."""
    if images.numel() <= 3 * block_size:
        return function(images, slice(None))
    out = with_huge_pages(torch.empty_like(images))
    for block in blocks(images, block_size):
        out[block] = function(images[block], block[0])
    return out


def subsample(images: Tensor, max_pixels: int) -> Tensor:
    """A view of an even grid of at most `max_pixels` in each image."""
    height, width = images.shape[2:]
    down = min(math.ceil(math.sqrt(height * width / max_pixels)), height)
    across = math.ceil(width / max(max_pixels // math.ceil(height / down), 1))
    if across >= width:
        down = math.ceil(height / max_pixels)
    return images[:, :, ::down, ::across]
