"""The Triton passes for windows of up to 8 values (csrc/bpca/kernels.h says what each computes).

Each reads its inputs and writes its outputs once, in strips (strips.py). A thread adds at
most 256 blocks in float32; the program adds its threads in float64. `basis` is (1 if each sample
has its own basis or else 0, components per basis, component).
"""

import triton
import triton.language as tl

from hpkern.ops.bpca.triton.strips import (
    THREADS,
    chunk_of,
    coefficients,
    decode,
    locate,
    read,
    read_blocks,
    store_sums,
    sweep_of,
    widen,
    write,
    write_blocks,
)


@triton.jit
def _dot(block, mean, vector):
    score = (widen(block[0]) - mean[0]) * vector[0]
    for tap in tl.static_range(1, len(block)):
        score += (widen(block[tap]) - mean[tap]) * vector[tap]
    return score


@triton.jit
def _basis_of(mean_ptr, components_ptr, basis, sample, K: tl.constexpr):
    per_sample, rank, component = decode(basis)
    group = sample * per_sample
    return coefficients(mean_ptr, group, K), coefficients(
        components_ptr, group * rank + component, K
    )


@triton.jit
def _project(blocks, y_ptr, y_layout, sample, position, live, mean, vector):
    if y_ptr is not None:
        scores = [_dot(block, mean, vector) for block in blocks]
        write(y_ptr, decode(y_layout), sample, position, scores, live)


@triton.jit
def _zeros(like, COUNT: tl.constexpr):
    values = ()
    for _ in tl.static_range(COUNT):
        values += (tl.zeros(like.shape, like.dtype),)
    return values


@triton.jit
def _times(values, factor):
    return [value * factor for value in values]


@triton.jit
def _kept(values, live):
    return [tl.where(live, value, 0.0) for value in values]


@triton.jit
def _first_block(x_ptr, layout, extent, sample, first, V: tl.constexpr, PAIR: tl.constexpr):
    position = locate(first + tl.arange(0, THREADS), extent)
    return [widen(value) for value in read_blocks(x_ptr, layout, sample, position, V, PAIR)[0]]


@triton.jit
def _add_moments(terms, block, scaled_shift, scale):
    """`terms` are the K sums and then the lower triangle of products."""
    K: tl.constexpr = len(block)
    d, sums, products = (), (), ()
    for i in tl.static_range(K):
        d += (widen(block[i]) * scale - scaled_shift[i],)
        sums += (terms[i] + d[i],)
        for j in tl.static_range(i + 1):
            products += (terms[K + i * (i + 1) // 2 + j] + d[i] * d[j],)
    return sums + products


@triton.jit
def _rescaling(terms, shift):
    """The power of two that brings the squares into float32's range, as in cuda_sums.cu."""
    K: tl.constexpr = len(shift)
    largest = tl.zeros((THREADS,), tl.float32)
    for i in tl.static_range(K):
        largest = tl.maximum(largest, terms[K + i * (i + 3) // 2])
        largest = tl.maximum(largest, tl.abs(shift[i]) * 2.0**-100)
    largest = tl.max(largest)
    return tl.where(largest > 2.0**100, 2.0**-80, tl.where(largest < 2.0**-80, 2.0**70, 1.0))


@triton.jit
def _store_moments(ptr, terms, count, shift, anchor, scale):
    """Move each thread's sums from its own first block to the group's, as csrc/bpca/math.h does."""
    K: tl.constexpr = len(shift)
    count = count.to(shift[0].dtype)
    share, unscale = 1 / tl.maximum(count, 1), 1.0 / scale.to(tl.float64)
    from_anchor = ()
    for i in tl.static_range(K):
        distance = shift[i].to(tl.float64) - anchor[i].to(tl.float64)
        from_anchor += (distance * scale + terms[i] * share,)
    store_sums(ptr, _times(from_anchor, count), unscale)

    for first in tl.static_range(0, K * (K + 1) // 2, 8):
        # Always true, but it keeps ptxas from starting on every product at once, and spilling.
        if scale > -first:
            batch = ()
            for i in tl.static_range(K):
                for j in tl.static_range(i + 1):
                    if (i * (i + 1) // 2 + j) // 8 == first // 8:
                        scatter = terms[K + i * (i + 1) // 2 + j] - terms[i] * share * terms[j]
                        batch += (scatter + count * from_anchor[i] * from_anchor[j],)
            store_sums(ptr + K + first, batch, unscale * unscale)


@triton.jit(do_not_specialize=["chunks", "shared"])
def moments_kernel(
    x_ptr, x_layout, sizes, sums_ptr, chunks, shared, y_ptr, y_layout, mean_ptr, components_ptr,
    basis, V: tl.constexpr, PAIR: tl.constexpr,
):  # fmt: skip
    K: tl.constexpr = (len(x_layout) - 5) * PAIR
    TERMS: tl.constexpr = K + K * (K + 1) // 2
    layout, extent = decode(x_layout), decode(sizes)
    sample, first = chunk_of(chunks)
    mean, vector = _basis_of(mean_ptr, components_ptr, basis, sample, K)
    # The sums leave no registers for the mean, so one number stands in for it and a bias makes up
    # the rest. Half types round far more coarsely than leaving even that out does.
    HALF: tl.constexpr = x_ptr.dtype.element_ty.primitive_bitwidth == 16
    level = [tl.zeros_like(mean[0]) if HALF else mean[0] for _ in mean]
    bias = _dot(mean, level, vector)
    lane = tl.arange(0, THREADS)
    shift = _first_block(x_ptr, layout, extent, sample, first, V, PAIR)

    # The loop is repeated at another scale only if the squares left float32's range.
    terms = _zeros(shift[0], TERMS)
    scale, next_scale = tl.zeros((), tl.float32), tl.full((), 1.0, tl.float32)
    while scale != next_scale:
        scale, start = next_scale, first
        terms, scaled = _zeros(shift[0], TERMS), _times(shift, scale)
        while start < extent[3]:
            position, live = locate(start + lane, extent), start + lane < extent[3]
            blocks = read_blocks(x_ptr, layout, sample, position, V, PAIR)
            # A thread past the end stays there, and adds zeros.
            weight, scaled = tl.where(live, scale, 0.0), _kept(scaled, live)
            scores = ()
            for v in tl.static_range(V):
                scores += (_dot(blocks[v], level, vector) - bias,)
                terms = _add_moments(terms, blocks[v], scaled, weight)
            if y_ptr is not None:
                write(y_ptr, decode(y_layout), sample, position, scores, live)
            start += chunks * THREADS
        # Finding it again, from `start`, frees its registers and its address's during the loop.
        shift = _first_block(x_ptr, layout, extent, sample, start % (chunks * THREADS), V, PAIR)
        if shift[0].dtype == tl.float32:
            next_scale = tl.where(scale == 1, _rescaling(terms, shift), scale)

    count = V * tl.cdiv(tl.maximum(extent[3] - first - lane, 0), chunks * THREADS)
    leader = sample * (1 - shared)
    row_ptr = sums_ptr + tl.program_id(0).to(tl.int64) * (1 + K + TERMS)
    anchor = ()
    for tap in tl.static_range(K):
        pack = leader.to(tl.int64) * layout[0] + layout[5 + tap // PAIR]
        anchor += (widen(tl.load(x_ptr + pack * (V * PAIR) + tap % PAIR)),)
        tl.store(row_ptr + 1 + tap, tl.where((sample == leader) & (first == 0), anchor[tap], 0.0))
    tl.store(row_ptr, tl.sum(count).to(tl.float64))
    _store_moments(row_ptr + 1 + K, terms, count, shift, anchor, scale)


@triton.jit
def _add_correlation(terms, block, weight, mean, present):
    K: tl.constexpr = len(block)
    weight = widen(weight) * present
    weighted, plain = (), ()
    for tap in tl.static_range(K):
        centred = widen(block[tap]) - mean[tap]
        weighted += (terms[tap] + weight * centred,)
        plain += (terms[K + tap] + present * centred,)
    return weighted + plain + (terms[2 * K] + weight,)


@triton.jit(do_not_specialize=["chunks"])
def correlate_kernel(
    x_ptr, x_layout, sizes, g_ptr, g_layout, sums_ptr, chunks, y_ptr, y_layout, mean_ptr,
    components_ptr, basis, V: tl.constexpr, PAIR: tl.constexpr,
):  # fmt: skip
    K: tl.constexpr = (len(x_layout) - 5) * PAIR
    layout, extent = decode(x_layout), decode(sizes)
    sample, start = chunk_of(chunks)
    mean, vector = _basis_of(mean_ptr, components_ptr, basis, sample, K)
    lane = tl.arange(0, THREADS)
    terms = _zeros(widen(tl.zeros((THREADS,), x_ptr.dtype.element_ty)), 2 * K + 1)
    while start < extent[3]:
        position, live = locate(start + lane, extent), start + lane < extent[3]
        blocks = read_blocks(x_ptr, layout, sample, position, V, PAIR)
        weights = read(g_ptr, decode(g_layout), sample, position, V)
        _project(blocks, y_ptr, y_layout, sample, position, live, mean, vector)
        for v in tl.static_range(V):
            terms = _add_correlation(terms, blocks[v], weights[v], mean, live.to(tl.float32))
        start += chunks * THREADS
    store_sums(sums_ptr + tl.program_id(0).to(tl.int64) * (2 * K + 1), terms, 1.0)


@triton.jit(do_not_specialize=["samples"])
def project_kernel(
    x_ptr, x_layout, sizes, samples, y_ptr, y_layout, mean_ptr, components_ptr, basis,
    V: tl.constexpr, PAIR: tl.constexpr,
):  # fmt: skip
    extent = decode(sizes)
    sample, strip = sweep_of(samples)
    position = locate(strip, extent)
    blocks = read_blocks(x_ptr, decode(x_layout), sample, position, V, PAIR)
    mean, vector = _basis_of(mean_ptr, components_ptr, basis, sample, len(blocks[0]))
    _project(blocks, y_ptr, y_layout, sample, position, strip < extent[3], mean, vector)


@triton.jit(do_not_specialize=["samples"])
def expand_kernel(
    out_ptr, out_layout, sizes, samples, g_ptr, g_layout, components_ptr, basis, offset_ptr, x_ptr,
    x_layout, mean_ptr, eigvec_grad_ptr, V: tl.constexpr, PAIR: tl.constexpr,
):  # fmt: skip
    K: tl.constexpr = (len(out_layout) - 5) * PAIR
    extent = decode(sizes)
    sample, strip = sweep_of(samples)
    position = locate(strip, extent)
    weights = read(g_ptr, decode(g_layout), sample, position, V)
    if x_ptr is not None:
        blocks = read_blocks(x_ptr, decode(x_layout), sample, position, V, PAIR)
    mean, vector = _basis_of(mean_ptr, components_ptr, basis, sample, K)
    group = sample * decode(basis)[0]
    offset, eigvec_grad = (
        coefficients(offset_ptr, group, K),
        coefficients(eigvec_grad_ptr, group, K),
    )

    expanded = ()
    for v in tl.static_range(V):
        along, rest = widen(weights[v]), offset
        if x_ptr is not None:
            along += _dot(blocks[v], mean, eigvec_grad)
            score, rest = _dot(blocks[v], mean, vector), ()
            for tap in tl.static_range(K):
                rest += (score * eigvec_grad[tap] + offset[tap],)
        block = ()
        for tap in tl.static_range(K):
            block += (along * vector[tap] + rest[tap],)
        expanded += (block,)
    write_blocks(out_ptr, decode(out_layout), sample, position, expanded, strip < extent[3], PAIR)
