"""How the Triton kernels see a volume.

A program is THREADS threads. Each takes a strip of V blocks that are neighbours along the innermost
axis, moved in packs of up to 16 bytes. Every value is its own (THREADS,) tensor in a tuple, so all
arithmetic stays inside a thread. A pack holds PAIR taps of each block of the strip.
"""

import functools
import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

THREADS = tl.constexpr(256)
WARPS = 8
STRIP_TAPS = 8  # wider windows take the kernels of wide.py


class Strips(NamedTuple):
    sizes: tuple[int, ...]  # encoded: along the three inner axes, then in a whole sample
    per_sample: int
    taps: int
    blocks: int  # V
    pair: int


def encode(numbers: tuple[int, ...]) -> tuple[int, ...]:
    """Hide ones and multiples of 16: Triton compiles anew for each pattern of them in a tuple."""
    return tuple([-2 * number - 1 for number in numbers])


@triton.jit
def decode(numbers):
    return [(-1 - number) >> 1 for number in numbers]


def strips_of(x: Tensor, other: Tensor | None = None, max_bytes: int = 128) -> Strips:
    """The widest strips that suit x and, if given, another tensor of its shape."""
    other = x if other is None else other
    aligned = (x.data_ptr() | other.data_ptr()) % 16 == 0
    return _strips(x.shape, x.stride(), other.stride(), x.element_size(), aligned, max_bytes)


@functools.lru_cache(maxsize=1024)
def _strips(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    others: tuple[int, ...],
    itemsize: int,
    aligned: bool,
    max_bytes: int,
) -> Strips:
    taps, blocks, pair = math.prod(shape[5:]), 1, 1
    for width in (2, 1) if aligned and taps <= STRIP_TAPS else ():
        wanted = min(16 // width, max_bytes // triton.next_power_of_2(taps)) // itemsize
        if all(_is_packed(shape, each, wanted, width) for each in (strides, others)):
            blocks, pair = wanted, width
            break
    count = math.prod(shape[1:5]) // blocks
    return Strips(encode((*shape[2:4], shape[4] // blocks, count)), count, taps, blocks, pair)


def _is_packed(shape: tuple[int, ...], strides: tuple[int, ...], blocks: int, pair: int) -> bool:
    if shape[4] % blocks or strides[4] != pair or (pair == 2 and (shape[7], strides[7]) != (2, 1)):
        return False
    outer = [axis for axis in range(len(shape) - pair + 1) if axis != 4 and shape[axis] > 1]
    return all(strides[axis] % (blocks * pair) == 0 for axis in outer)


def block_layout(x: Tensor | None, strips: Strips) -> tuple[int, ...] | None:
    """In packs: the strides of samples and strips, then where each of a strip's packs lies."""
    return None if x is None else _block_layout(x.shape[5:], x.stride(), strips.blocks, strips.pair)


@functools.lru_cache(maxsize=1024)
def _block_layout(
    window: tuple[int, ...], strides: tuple[int, ...], blocks: int, pair: int
) -> tuple[int, ...]:
    packs = [
        d * strides[5] + h * strides[6] + w * strides[7]
        for d in range(window[0])
        for h in range(window[1])
        for w in range(0, window[2], pair)
    ]
    elements = (*strides[:4], strides[4] * blocks, *packs)
    return encode(tuple(each // (blocks * pair) for each in elements))


def score_layout(y: Tensor | None, strips: Strips) -> tuple[int, ...] | None:
    """Like `block_layout`: a strip's scores are one pack, or else one pack each."""
    if y is None:
        return None
    return _score_layout(y.shape, y.stride(), strips.blocks, y.data_ptr() % 16 == 0)


@functools.lru_cache(maxsize=1024)
def _score_layout(
    shape: tuple[int, ...], strides: tuple[int, ...], blocks: int, aligned: bool
) -> tuple[int, ...]:
    lanes = blocks if aligned and _is_packed(shape, strides, blocks, 1) else 1
    packs = [block * strides[4] for block in range(0, blocks, lanes)]
    return encode(tuple(each // lanes for each in (*strides[:4], strides[4] * blocks, *packs)))


@triton.jit
def locate(strip, sizes):
    """Indices along the four axes. Strips past the end repeat the last, so loads need no mask."""
    strip = tl.minimum(strip, sizes[3] - 1).to(tl.uint32)
    row = strip // sizes[2].to(tl.uint32)
    plane = row // sizes[1].to(tl.uint32)
    outer = plane // sizes[0].to(tl.uint32)
    return outer, plane - outer * sizes[0], row - plane * sizes[1], strip - row * sizes[2]


@triton.jit
def start_of(layout, sample, position):
    start = sample.to(tl.int64) * layout[0]
    for axis in tl.static_range(4):
        start += position[axis].to(tl.int64) * layout[1 + axis]
    return start


@triton.jit
def widen(value):
    if value.dtype != tl.float64:
        value = value.to(tl.float32)
    return value


@triton.jit
def unstack(pack):
    """From (THREADS, n) to a tuple of n tensors."""
    if pack.shape[1] == 2:
        first, second = tl.split(pack)
        values = (first, second)
    else:
        halves = tl.reshape(pack, (pack.shape[0], 2, pack.shape[1] // 2))
        first, second = tl.split(tl.permute(halves, (0, 2, 1)))
        values = unstack(first) + unstack(second)
    return values


@triton.jit
def stack(values, FIRST: tl.constexpr, COUNT: tl.constexpr):
    """From COUNT tensors of a tuple to (THREADS, COUNT)."""
    if COUNT == 2:
        pack = tl.join(values[FIRST], values[FIRST + 1])
    else:
        halves = tl.join(
            stack(values, FIRST, COUNT // 2), stack(values, FIRST + COUNT // 2, COUNT // 2)
        )
        pack = tl.reshape(tl.permute(halves, (0, 2, 1)), (halves.shape[0], COUNT))
    return pack


@triton.jit
def read(ptr, layout, sample, position, COUNT: tl.constexpr):
    """A strip's COUNT values in memory order. Widening them only on use saves registers."""
    LANES: tl.constexpr = COUNT // (len(layout) - 5)
    start = start_of(layout, sample, position)
    values = ()
    for pack in tl.static_range(5, len(layout)):
        source = ptr + (start + layout[pack]) * LANES
        if LANES == 1:
            values += (tl.load(source),)
        else:
            values += unstack(tl.load(source[:, None] + tl.arange(0, LANES)[None, :]))
    return values


@triton.jit
def write(ptr, layout, sample, position, values, live):
    LANES: tl.constexpr = len(values) // (len(layout) - 5)
    start = start_of(layout, sample, position)
    for pack in tl.static_range(len(layout) - 5):
        target = ptr + (start + layout[5 + pack]) * LANES
        if LANES == 1:
            tl.store(target, values[pack], live)
        else:
            targets = target[:, None] + tl.arange(0, LANES)[None, :]
            tl.store(targets, stack(values, pack * LANES, LANES), live[:, None])


@triton.jit
def read_blocks(ptr, layout, sample, position, V: tl.constexpr, PAIR: tl.constexpr):
    """A tuple of V blocks, each a tuple of its taps."""
    K: tl.constexpr = (len(layout) - 5) * PAIR
    values = read(ptr, layout, sample, position, K * V)
    blocks = ()
    for v in tl.static_range(V):
        block = ()
        for tap in tl.static_range(K):
            block += (values[(tap // PAIR * V + v) * PAIR + tap % PAIR],)
        blocks += (block,)
    return blocks


@triton.jit
def write_blocks(ptr, layout, sample, position, blocks, live, PAIR: tl.constexpr):
    values = ()
    for pack in tl.static_range(len(layout) - 5):
        for v in tl.static_range(len(blocks)):
            for tap in tl.static_range(PAIR):
                values += (blocks[v][pack * PAIR + tap],)
    write(ptr, layout, sample, position, values, live)


@triton.jit
def coefficients(ptr, row, K: tl.constexpr):
    """Row `row` of a (rows, K) tensor as a tuple of scalars; zeros without the tensor."""
    values = ()
    for tap in tl.static_range(K):
        if ptr is None:
            values += (tl.zeros((), tl.float32),)
        else:
            values += (tl.load(ptr + row.to(tl.int64) * K + tap),)
    return values


@triton.jit
def store_sums(ptr, terms, factor):
    """Add each of `terms` over the threads in float64, eight at a time, and store them in a row."""
    for first in tl.static_range(0, len(terms), 8):
        batch = ()
        for entry in tl.static_range(first, first + 8):
            batch += (terms[entry % len(terms)].to(tl.float64),)
        entries = first + tl.arange(0, 8)
        tl.store(ptr + entries, tl.sum(stack(batch, 0, 8), 0) * factor, entries < len(terms))


@triton.jit
def chunk_of(chunks):
    """This program's sample, and its first strip. It goes on with every chunks-th run of strips."""
    return tl.program_id(0) // chunks, tl.program_id(0) % chunks * THREADS


@triton.jit
def sweep_of(samples):
    """This program's sample and strips. Going backwards begins with what is still in L2."""
    run = (tl.num_programs(0) - 1 - tl.program_id(0)) // samples
    return tl.program_id(0) % samples, run * THREADS + tl.arange(0, THREADS)
