"""The untuned Triton passes, for windows of more than 8 values.

A thread takes one block at a time and reads it value by value; sums are float64 throughout. A
layout is the eight strides of the blocks, then the window's height and width. Other arguments are
as in passes.py.
"""

import triton
import triton.language as tl

from hpkern.ops.bpca.triton.strips import (
    THREADS,
    chunk_of,
    decode,
    locate,
    start_of,
    sweep_of,
    widen,
)

SLAB = tl.constexpr(4)  # taps that one program sums


@triton.jit
def _tap_offset(layout, tap):
    row = tap // layout[9]
    depth, height, width = row // layout[8], row % layout[8], tap % layout[9]
    return (
        depth.to(tl.int64) * layout[5]
        + height.to(tl.int64) * layout[6]
        + width.to(tl.int64) * layout[7]
    )


@triton.jit
def _coefficient(ptr, row, taps, tap):
    if ptr is None:
        value = tl.zeros(tap.shape, tl.float32)
    else:
        value = tl.load(ptr + row.to(tl.int64) * taps + tap)
    return value


@triton.jit
def _read_slab(x_ptr, layout, start, tap, centre, live):
    values = widen(tl.load(x_ptr + start[:, None] + _tap_offset(layout, tap)[None, :]))
    return tl.where(live[:, None], values.to(tl.float64) - centre.to(tl.float64)[None, :], 0.0)


@triton.jit(do_not_specialize=["taps", "chunks", "shared"])
def wide_moments_kernel(x_ptr, x_layout, sizes, taps, sums_ptr, chunks, shared):
    """Grid axes 1 and 2 pick the slabs of one piece of the products."""
    if tl.program_id(2) <= tl.program_id(1):
        layout, extent = decode(x_layout), decode(sizes)
        sample, first = chunk_of(chunks)
        i = tl.program_id(1) * SLAB + tl.arange(0, SLAB)
        j = tl.program_id(2) * SLAB + tl.arange(0, SLAB)
        left_taps, right_taps = tl.minimum(i, taps - 1), tl.minimum(j, taps - 1)
        leader = sample * (1 - shared)
        anchor_ptr = x_ptr + leader.to(tl.int64) * layout[0]
        left_anchor = widen(tl.load(anchor_ptr + _tap_offset(layout, left_taps)))
        right_anchor = widen(tl.load(anchor_ptr + _tap_offset(layout, right_taps)))

        products = tl.zeros((THREADS, SLAB, SLAB), tl.float64)
        sums, count = tl.zeros((THREADS, SLAB), tl.float64), tl.zeros((), tl.int32)
        strip = first
        while strip < extent[3]:
            strips = strip + tl.arange(0, THREADS)
            start, live = start_of(layout, sample, locate(strips, extent)), strips < extent[3]
            left = _read_slab(x_ptr, layout, start, left_taps, left_anchor, live)
            right = _read_slab(x_ptr, layout, start, right_taps, right_anchor, live)
            products += left[:, :, None] * right[:, None, :]
            sums += left
            count += tl.minimum(extent[3] - strip, THREADS).to(tl.int32)
            strip += chunks * THREADS

        row_ptr = sums_ptr + tl.program_id(0).to(tl.int64) * (1 + 2 * taps + taps * (taps + 1) // 2)
        triangle = (i * (i + 1) // 2)[:, None] + j[None, :]
        inside = (i < taps)[:, None] & (j[None, :] <= i[:, None])
        tl.store(row_ptr + 1 + 2 * taps + triangle, tl.sum(products, 0), inside)
        leads = (i < taps) & (tl.program_id(2) == 0)
        tl.store(row_ptr + 1 + taps + i, tl.sum(sums, 0), leads)
        tl.store(
            row_ptr + 1 + i, tl.where((sample == leader) & (first == 0), left_anchor, 0.0), leads
        )
        tl.store(row_ptr, count.to(tl.float64), tl.program_id(1) == 0)


@triton.jit(do_not_specialize=["taps", "chunks"])
def wide_correlate_kernel(
    x_ptr, x_layout, sizes, taps, g_ptr, g_layout, sums_ptr, chunks, mean_ptr, basis
):
    """Grid axis 1 picks the slab."""
    layout, extent = decode(x_layout), decode(sizes)
    sample, strip = chunk_of(chunks)
    i = tl.program_id(1) * SLAB + tl.arange(0, SLAB)
    tap = tl.minimum(i, taps - 1)
    mean = _coefficient(mean_ptr, sample * decode(basis)[0], taps, tap)

    weighted, plain = tl.zeros((THREADS, SLAB), tl.float64), tl.zeros((THREADS, SLAB), tl.float64)
    weights = tl.zeros((THREADS,), tl.float64)
    while strip < extent[3]:
        strips = strip + tl.arange(0, THREADS)
        position, live = locate(strips, extent), strips < extent[3]
        centred = _read_slab(x_ptr, layout, start_of(layout, sample, position), tap, mean, live)
        weight = tl.load(g_ptr + start_of(decode(g_layout), sample, position), live, 0.0)
        weight = widen(weight).to(tl.float64)
        weighted += weight[:, None] * centred
        plain += centred
        weights += weight
        strip += chunks * THREADS

    row_ptr = sums_ptr + tl.program_id(0).to(tl.int64) * (2 * taps + 1)
    tl.store(row_ptr + i, tl.sum(weighted, 0), i < taps)
    tl.store(row_ptr + taps + i, tl.sum(plain, 0), i < taps)
    tl.store(row_ptr + 2 * taps, tl.sum(weights), tl.program_id(1) == 0)


@triton.jit
def _dot(block_ptr, layout, taps, mean_ptr, group, vector_ptr, row):
    score = tl.zeros((THREADS,), vector_ptr.dtype.element_ty)
    tap = tl.zeros((), tl.int32)
    while tap < taps:
        value = widen(tl.load(block_ptr + _tap_offset(layout, tap)))
        centred = value - _coefficient(mean_ptr, group, taps, tap)
        score += centred * _coefficient(vector_ptr, row, taps, tap)
        tap += 1
    return score


@triton.jit(do_not_specialize=["taps", "samples"])
def wide_project_kernel(
    x_ptr, x_layout, sizes, taps, samples, y_ptr, y_layout, mean_ptr, components_ptr, basis
):
    layout, extent = decode(x_layout), decode(sizes)
    per_sample, rank, component = decode(basis)
    sample, strip = sweep_of(samples)
    position, group = locate(strip, extent), sample * per_sample
    block_ptr = x_ptr + start_of(layout, sample, position)
    score = _dot(block_ptr, layout, taps, mean_ptr, group, components_ptr, group * rank + component)
    tl.store(y_ptr + start_of(decode(y_layout), sample, position), score, strip < extent[3])


@triton.jit(do_not_specialize=["taps", "samples"])
def wide_expand_kernel(
    out_ptr, out_layout, sizes, taps, samples, g_ptr, g_layout, components_ptr, basis, offset_ptr,
    x_ptr, x_layout, mean_ptr, eigvec_grad_ptr,
):  # fmt: skip
    layout, extent = decode(out_layout), decode(sizes)
    per_sample, rank, component = decode(basis)
    sample, strip = sweep_of(samples)
    position, group = locate(strip, extent), sample * per_sample
    row = group * rank + component
    along = widen(tl.load(g_ptr + start_of(decode(g_layout), sample, position)))
    if x_ptr is not None:
        source = decode(x_layout)
        block_ptr = x_ptr + start_of(source, sample, position)
        along += _dot(block_ptr, source, taps, mean_ptr, group, eigvec_grad_ptr, group)
        score = _dot(block_ptr, source, taps, mean_ptr, group, components_ptr, row)

    target_ptr = out_ptr + start_of(layout, sample, position)
    tap = tl.zeros((), tl.int32)
    while tap < taps:
        value = along * _coefficient(components_ptr, row, taps, tap)
        value += _coefficient(offset_ptr, group, taps, tap)
        if x_ptr is not None:
            value += score * _coefficient(eigvec_grad_ptr, group, taps, tap)
        tl.store(target_ptr + _tap_offset(layout, tap), value, strip < extent[3])
        tap += 1
