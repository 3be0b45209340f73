"""The primitives of csrc/bpca/kernels.h as Triton launches."""

from torch import Tensor

from hpkern._runtime.triton_launch import launch
from hpkern.ops.bpca.triton import passes, solver, wide
from hpkern.ops.bpca.triton.strips import (
    STRIP_TAPS,
    THREADS,
    WARPS,
    Strips,
    block_layout,
    encode,
    score_layout,
    strips_of,
)

_REGISTERS = 128  # so that two programs that sum fit on a multiprocessor


def moments(
    x: Tensor,
    sums: Tensor,
    shared: bool,
    y: Tensor | None,
    mean: Tensor | None,
    components: Tensor | None,
    j: int,
) -> None:
    # Beside 44 sums, a larger strip would spill.
    strips, (samples, chunks, _) = strips_of(x, max_bytes=64), sums.shape
    if strips.taps <= STRIP_TAPS:
        launch(
            passes.moments_kernel, (samples * chunks,), x, block_layout(x, strips), strips.sizes,
            sums, chunks, int(shared), y, score_layout(y, strips), mean, components,
            _basis(components, j), strips.blocks, strips.pair, num_warps=WARPS, maxnreg=_REGISTERS,
        )  # fmt: skip
        return
    launch(
        wide.wide_moments_kernel, (samples * chunks, _slabs(strips), _slabs(strips)), x,
        _wide_layout(x), strips.sizes, strips.taps, sums, chunks, int(shared), num_warps=WARPS,
    )  # fmt: skip
    if y is not None:
        project(x, y, mean, components, j)


def project(x: Tensor, y: Tensor, mean: Tensor | None, components: Tensor | None, j: int) -> None:
    strips = strips_of(x)
    rest = x.shape[0], y, score_layout(y, strips), mean, components, _basis(components, j)
    if strips.taps <= STRIP_TAPS:
        launch(
            passes.project_kernel, _sweep(x, strips), x, block_layout(x, strips), strips.sizes,
            *rest, strips.blocks, strips.pair, num_warps=WARPS,
        )  # fmt: skip
    else:
        launch(
            wide.wide_project_kernel, _sweep(x, strips), x, _wide_layout(x), strips.sizes,
            strips.taps, *rest, num_warps=WARPS,
        )  # fmt: skip


def correlate(
    x: Tensor,
    g: Tensor,
    sums: Tensor,
    y: Tensor | None,
    mean: Tensor | None,
    components: Tensor | None,
    j: int,
) -> None:
    strips, (samples, chunks, _) = strips_of(x), sums.shape
    basis = _basis(mean if components is None else components, j)
    rest = g, score_layout(g, strips), sums, chunks
    if strips.taps <= STRIP_TAPS:
        launch(
            passes.correlate_kernel, (samples * chunks,), x, block_layout(x, strips), strips.sizes,
            *rest, y, score_layout(y, strips), mean, components, basis, strips.blocks, strips.pair,
            num_warps=WARPS, maxnreg=_REGISTERS,
        )  # fmt: skip
        return
    launch(
        wide.wide_correlate_kernel, (samples * chunks, _slabs(strips)), x, _wide_layout(x),
        strips.sizes, strips.taps, *rest, mean, basis, num_warps=WARPS,
    )  # fmt: skip
    if y is not None:
        project(x, y, mean, components, j)


def expand(
    out: Tensor,
    g: Tensor,
    components: Tensor,
    j: int,
    offset: Tensor | None,
    x: Tensor | None,
    mean: Tensor | None,
    eigvec_grad: Tensor | None,
) -> None:
    strips = strips_of(out, x)
    rest = out.shape[0], g, score_layout(g, strips), components, _basis(components, j), offset, x
    if strips.taps <= STRIP_TAPS:
        launch(
            passes.expand_kernel, _sweep(out, strips), out, block_layout(out, strips), strips.sizes,
            *rest, block_layout(x, strips), mean, eigvec_grad, strips.blocks, strips.pair,
            num_warps=WARPS,
        )  # fmt: skip
    else:
        launch(
            wide.wide_expand_kernel, _sweep(out, strips), out, _wide_layout(out), strips.sizes,
            strips.taps, *rest, _wide_layout(x), mean, eigvec_grad, num_warps=WARPS,
        )  # fmt: skip


def solve(sums: Tensor, mean: Tensor, components: Tensor, spectrum: Tensor) -> None:
    (groups, rows, entries), (_, rank, taps) = sums.shape, components.shape
    launch(
        solver.solve_kernel, (groups,), sums, rows, mean, components, rank, spectrum, taps,
        _padded(taps), _padded(entries), num_warps=WARPS,
    )  # fmt: skip


def update(
    moments: Tensor,
    mean: Tensor,
    components: Tensor,
    covariance: Tensor,
    steps: Tensor,
    momentum: float,
) -> None:
    rank, taps = components.shape
    launch(
        solver.update_kernel, (1,), moments, mean, components, rank, covariance, steps,
        float(momentum), taps, _padded(taps), _padded(len(moments)),
        num_warps=1 if taps <= 8 else WARPS,
    )  # fmt: skip


def solve_backward(
    sums: Tensor,
    spectrum: Tensor,
    j: int,
    count: int,
    grad_mean: Tensor | None,
    grad_vector: Tensor | None,
    eigvec_grad: Tensor,
    offset: Tensor,
) -> None:
    groups, taps = eigvec_grad.shape
    launch(
        solver.solve_backward_kernel, (groups,), sums, sums.shape[1], spectrum, j, count, grad_mean,
        grad_vector, eigvec_grad, offset, taps, _padded(taps), num_warps=WARPS,
    )  # fmt: skip


def _basis(coefficients: Tensor | None, j: int) -> tuple[int, ...]:
    groups, rank = (1, 1) if coefficients is None else coefficients.shape[:2]
    return encode((int(groups > 1), rank, j))


def _wide_layout(x: Tensor | None) -> tuple[int, ...] | None:
    return None if x is None else encode((*x.stride(), *x.shape[6:]))


def _sweep(x: Tensor, strips: Strips) -> tuple[int]:
    return (x.shape[0] * -(-strips.per_sample // THREADS.value),)


def _slabs(strips: Strips) -> int:
    return -(-strips.taps // wide.SLAB.value)


def _padded(count: int) -> int:
    return max(2, 1 << (count - 1).bit_length())
