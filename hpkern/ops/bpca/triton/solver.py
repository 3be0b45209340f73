"""The small-matrix steps in Triton: one program for each group, in float64.

Matrices are padded to ORDER, the power of two at or above K. The method is that of
csrc/bpca/solver.h.
"""

import triton
import triton.language as tl

_MAX_SWEEPS = tl.constexpr(30)
_MERGE_VALUES = tl.constexpr(4096)  # partial sums that a program loads at once


@triton.jit
def _merge(sums_ptr, rows, ENTRIES: tl.constexpr, WIDTH: tl.constexpr):
    """Add this group's rows, giving (WIDTH,)."""
    ROWS: tl.constexpr = _MERGE_VALUES // WIDTH
    row, entry = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    source = sums_ptr + tl.program_id(0).to(tl.int64) * rows * ENTRIES + row * ENTRIES + entry
    total = tl.zeros((ROWS, WIDTH), tl.float64)
    while rows > 0:
        total += tl.load(source, (row < rows) & (entry < ENTRIES), 0.0)
        source += ROWS * ENTRIES
        rows -= ROWS
    return tl.sum(total, 0)


@triton.jit
def _pick(values, entries):
    picked = tl.gather(values, tl.ravel(entries), 0)
    return tl.reshape(picked, entries.shape)


@triton.jit
def _unpack(total, K: tl.constexpr, ORDER: tl.constexpr):
    """The count, mean and zero-padded covariance of a row of moments."""
    index = tl.arange(0, ORDER)
    tap = tl.minimum(index, K - 1)
    count = _pick(total, index * 0)
    shift = _pick(total, 1 + K + tap) / count
    row, column = tl.maximum(tap[:, None], tap[None, :]), tl.minimum(tap[:, None], tap[None, :])
    squares = _pick(total, 1 + 2 * K + row * (row + 1) // 2 + column) / count[:, None]
    inside = (index[:, None] < K) & (index[None, :] < K)
    covariance = tl.where(inside, squares - shift[:, None] * shift[None, :], 0.0)
    return tl.max(count), _pick(total, 1 + tap) + shift, covariance


@triton.jit
def _diagonalise(matrix, ORDER: tl.constexpr):
    """Cyclic Jacobi. Returns the eigenvalues, and their vectors as columns."""
    index = tl.arange(0, ORDER)
    row, column = tl.broadcast(index[:, None], index[None, :])
    vectors = (row == column).to(tl.float64)
    sweep, unsettled = tl.zeros((), tl.int32), tl.full((), 1.0, tl.float64)
    while (unsettled > 1e-10) & (sweep < _MAX_SWEEPS):
        largest = tl.zeros((ORDER, ORDER), tl.float64)
        mask = tl.full((), 1, tl.int32)
        while mask < ORDER:
            # Every element works out the rotation of its column with column ^ mask.
            partner = column ^ mask
            beside = tl.gather(matrix, partner, 1)
            lower, upper = tl.minimum(column, partner), tl.maximum(column, partner)
            own = tl.gather(matrix, column, 0)
            off = 2 * tl.gather(tl.gather(beside, column, 0), lower, 1)
            spread = tl.gather(own, upper, 1) - tl.gather(own, lower, 1)
            rotates = tl.abs(off) > 1e-30
            inverse = tl.rsqrt(tl.where(rotates, spread * spread + off * off, 1.0))
            squared = tl.where(rotates, 0.5 + 0.5 * tl.abs(spread) * inverse, 1.0)
            secant = tl.rsqrt(squared)
            cosine = squared * secant
            sine = tl.where((spread < 0) == (column == lower), 0.5, -0.5) * off * inverse * secant

            vectors = cosine * vectors + sine * tl.gather(vectors, partner, 1)
            matrix = tl.trans(cosine * matrix + sine * beside)
            matrix = cosine * matrix + sine * tl.gather(matrix, partner, 1)
            largest = tl.maximum(largest, tl.abs(off))
            mask += 1
        unsettled = tl.max(largest)
        sweep += 1
    return tl.sum(tl.where(row == column, matrix, 0.0), 0), vectors


@triton.jit
def _decompose(
    covariance, components_ptr, rank, spectrum_ptr, K: tl.constexpr, ORDER: tl.constexpr
):
    index = tl.arange(0, ORDER)
    row, column = index[:, None], index[None, :]
    trace = tl.sum(tl.where(row == column, covariance, 0.0))
    finite = trace - trace == 0
    varies = finite & (trace > 0)
    values, vectors = _diagonalise(tl.where(varies, covariance / trace, 0.0), ORDER)

    weighted_sum = tl.sum(vectors / (row + 1).to(tl.float64), 0)
    first = tl.min(tl.where(tl.abs(vectors) > 1e-3, row, ORDER), 0)
    first_large = tl.sum(tl.where(row == first[None, :], vectors, 0.0), 0)
    flips = tl.where(tl.abs(weighted_sum) > 1e-6, weighted_sum, first_large) < 0
    uniform = 1.0 / tl.sqrt(tl.full((), K, tl.float64)) + (trace - trace)  # NaN unless finite
    vectors = tl.where(varies, tl.where(flips[None, :], -vectors, vectors), uniform)

    other, value = values[:, None], values[None, :]
    ahead = (row < K) & ((other > value) | ((other == value) & (row < column)))
    place = tl.sum(ahead.to(tl.int32), 0)
    entries, inside = place[None, :] * K + row, (row < K) & (column < K)
    tl.store(components_ptr + entries, vectors, inside & (place[None, :] < rank))
    if spectrum_ptr is not None:
        tl.store(spectrum_ptr + place, values * trace, index < K)
        tl.store(spectrum_ptr + K + entries, vectors, inside)


@triton.jit(do_not_specialize=["rows", "rank"])
def solve_kernel(
    sums_ptr, rows, mean_ptr, components_ptr, rank, spectrum_ptr,
    K: tl.constexpr, ORDER: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    group, index = tl.program_id(0).to(tl.int64), tl.arange(0, ORDER)
    total = _merge(sums_ptr, rows, 1 + 2 * K + K * (K + 1) // 2, WIDTH)
    _, mean, covariance = _unpack(total, K, ORDER)
    tl.store(mean_ptr + group * K + index, mean, index < K)
    spectrum_ptr += group * (1 + K) * K
    _decompose(covariance, components_ptr + group * rank * K, rank, spectrum_ptr, K, ORDER)


@triton.jit(do_not_specialize=["rank"])
def update_kernel(
    moments_ptr, mean_ptr, components_ptr, rank, covariance_ptr, steps_ptr, momentum: tl.float64,
    K: tl.constexpr, ORDER: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    entry, index = tl.arange(0, WIDTH), tl.arange(0, ORDER)
    total = tl.load(moments_ptr + entry, entry < 1 + 2 * K + K * (K + 1) // 2, 0.0)
    count, mean, covariance = _unpack(total, K, ORDER)
    if (count > 0) & (tl.sum(total - total) == 0):
        steps = tl.load(steps_ptr)
        entries = index[:, None] * K + index[None, :]
        inside = (index[:, None] < K) & (index[None, :] < K)
        old_mean = tl.load(mean_ptr + index, index < K, 0.0)
        old = tl.load(covariance_ptr + entries, inside, 0.0)
        mean = tl.where(steps == 0, mean, old_mean + (mean - old_mean) * momentum)
        covariance = tl.where(steps == 0, covariance, old + (covariance - old) * momentum)
        tl.debug_barrier()  # several warps read each of these, and one of them writes it
        tl.store(steps_ptr, steps + 1)
        tl.store(mean_ptr + index, mean, index < K)
        tl.store(covariance_ptr + entries, covariance, inside)
        _decompose(covariance, components_ptr, rank, None, K, ORDER)


@triton.jit(do_not_specialize=["rows", "component", "count"])
def solve_backward_kernel(
    sums_ptr, rows, spectrum_ptr, component, count, grad_mean_ptr, grad_vector_ptr, eigvec_grad_ptr,
    offset_ptr, K: tl.constexpr, ORDER: tl.constexpr,
):  # fmt: skip
    group, index = tl.program_id(0).to(tl.int64), tl.arange(0, ORDER)
    live, own = index < K, group * K + index
    spectrum_ptr += group * (1 + K) * K
    values = tl.load(spectrum_ptr + index, live, 0.0)
    top, value = tl.load(spectrum_ptr), tl.load(spectrum_ptr + component)
    entries = (1 + index[:, None]) * K + index[None, :]
    vectors = tl.load(spectrum_ptr + entries, live[:, None] & live[None, :], 0.0)
    vector = tl.load(spectrum_ptr + (1 + component) * K + index, live, 0.0)

    total = _merge(sums_ptr, rows, 2 * K + 1, 4 * ORDER)
    grad, shift = _pick(total, index), -_pick(total, index * 0 + 2 * K) * vector
    if grad_vector_ptr is not None:
        grad += tl.load(grad_vector_ptr + own, live, 0.0)
    if grad_mean_ptr is not None:
        shift += tl.load(grad_mean_ptr + own, live, 0.0)

    NOISE: tl.constexpr = 1e-6 if eigvec_grad_ptr.dtype.element_ty == tl.float64 else 1e-4
    top = tl.where(top != 0, top, 1.0)
    gap = (value - values) / top
    weights = tl.sum(vectors * grad[None, :], 1) * gap / (gap * gap + NOISE * NOISE) / top
    eigvec_grad = tl.sum(weights[:, None] * vectors, 0) / count.to(tl.float64)
    if (
        eigvec_grad_ptr.dtype.element_ty != tl.float64
    ):  # it can overflow where the gradient does not
        eigvec_grad = tl.where(
            tl.abs(eigvec_grad) > 3e38, tl.where(eigvec_grad < 0, -3e38, 3e38), eigvec_grad
        )
    tl.store(eigvec_grad_ptr + own, eigvec_grad, live)
    tl.store(offset_ptr + own, shift / count.to(tl.float64), live)
