"""The torch operators: which primitives run in what order, and their derivatives.

Shapes are those of reference.py, and `kernel` is a packed window (see window.py). The primitives
(csrc/bpca/kernels.h) handle one component, so several components are several passes.
Saved torch.export programs name the arguments, so a schema may only gain defaults at its end.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime import backends
from hpkern._runtime.library import define_operator
from hpkern._runtime.memory import new_empty, with_huge_pages
from hpkern.ops.bpca import algebra, operands, rescaling
from hpkern.ops.bpca.blocks import (
    as_blocks,
    as_scores,
    counts_of,
    empty_sums,
    empty_volume,
    fill_remainder,
    taps_of,
)
from hpkern.ops.bpca.tiling import add_margins, is_channels_last

_SOLVER_TAPS = 32  # kSolverTaps of csrc/bpca/solver.h


def solver_for(kernels: Any, taps: int) -> Any:
    return kernels if taps <= _SOLVER_TAPS else algebra


def _empty_scores(x: Tensor, kernel: Sequence[int], rank: int) -> Tensor:
    shape = x.shape
    return empty_volume(x, shape[1] * rank, counts_of(shape, kernel), is_channels_last(x))


def _by_group(sums: Tensor, groups: int) -> Tensor:
    return sums if groups == sums.shape[0] else sums.view(1, -1, sums.shape[2])


def _sum_components(
    write: Callable[[Any, int], None],
    y: Tensor,
    rank: int,
    kernel: Sequence[int],
    sizes: Sequence[int],
    channels_last: bool,
    backend: str,
    repeat_edges: bool = False,
) -> Tensor:
    """The volume whose blocks `write` gives for each component of y."""
    adds = len(kernel) > 3  # to what is there, which a half type would round each time
    dtype = algebra.real_dtype(y.dtype) if adds else None
    total = with_huge_pages(empty_volume(y, y.shape[1] // rank, sizes, channels_last, dtype))
    blocks = as_blocks(total, kernel, channels_last, backend)
    if adds:
        total.zero_()
        for component in range(rank):
            write(blocks, component)
        return total.to(y.dtype)
    write(blocks, 0)
    if rank > 1:
        term = with_huge_pages(torch.empty_like(total))
        for component in range(1, rank):
            write(as_blocks(term, kernel, channels_last, backend), component)
            total += term
    fill_remainder(total, kernel, repeat_edges)
    return total


# Pooling with the input's own basis.


def _empty_pool(
    x: Tensor, kernel: Sequence[int], shared: bool, rank: int, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    groups, taps, real = 1 if shared else x.shape[0], taps_of(kernel), algebra.real_dtype(x.dtype)
    return (
        _empty_scores(x, kernel, rank),
        new_empty(x, groups, taps, dtype=real),
        new_empty(x, groups, rank, taps, dtype=real),
        new_empty(x, groups, 1 + taps, taps, dtype=torch.float64),
    )


def _pool_unscaled(
    x: Tensor, kernel: Sequence[int], shared: bool, rank: int, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    kernels, channels_last = backends.kernels(backend, "bpca"), is_channels_last(x)
    y, mean, components, spectrum = _empty_pool(x, kernel, shared, rank)
    (groups, taps), blocks = mean.shape, as_blocks(x, kernel, channels_last, backend)
    scores = [as_scores(y, j, rank, channels_last) for j in range(rank)]
    moments = empty_sums(scores[0], algebra.moment_entries(taps), backend)
    kernels.moments(blocks, moments, shared, None, None, None, 0)
    solver_for(kernels, taps).solve(_by_group(moments, groups), mean, components, spectrum)
    with_huge_pages(y)
    for j in range(rank):
        kernels.project(blocks, scores[j], mean, components, j)
    return y, mean, components, spectrum


def _pool(
    x: Tensor, kernel: Sequence[int], shared: bool, rank: int, basis_grad: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    backend = backends.resolve(backend, x)
    y, mean, components, spectrum = _pool_unscaled(x, kernel, shared, rank, backend)
    # The first spectrum is kept, so that the backward pass finds the same scale.
    if (scale := rescaling.scale_for(x, spectrum)) is not None:
        y, mean, components, _ = _pool_unscaled(x * scale, kernel, shared, rank, backend)
        y /= scale
        mean /= scale.view(-1, 1)
    return y, mean, components, spectrum


def _save_pool(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, ctx.kernel, _, _, ctx.basis_grad, ctx.backend = inputs
    y, mean, components, spectrum = output
    ctx.set_materialize_grads(False)
    ctx.pooled = y.shape, y.dtype
    if ctx.basis_grad:
        ctx.mark_non_differentiable(spectrum)
        ctx.save_for_backward(components, x, mean, spectrum)
    else:
        ctx.mark_non_differentiable(spectrum, components)
        ctx.save_for_backward(components)
        ctx.sizes, ctx.channels_last = x.shape[2:], is_channels_last(x)


def _differentiate_pool(
    ctx: Any, grad: Tensor | None, grad_mean: Tensor | None, grad_components: Tensor | None, _: Any
) -> tuple[Tensor | None, ...]:
    components, *saved = ctx.saved_tensors
    if grad is None:
        grad = components.new_zeros((), dtype=ctx.pooled[1]).expand(ctx.pooled[0])
    if ctx.basis_grad:
        grads = grad, grad_mean, grad_components
        grad_x = pool_backward(*grads, components, *saved, ctx.kernel, ctx.backend)
    else:
        groups, rank = components.shape[:2]
        totals = grad.sum((2, 3, 4), dtype=components.dtype).reshape(groups, -1, rank).sum(1)
        offset = -(totals[..., None] * components).sum(1)
        offset = offset if grad_mean is None else offset + grad_mean
        offset = offset / (grad.numel() // (groups * rank))
        grad_x = _expand_gradient(ctx, grad, offset, components)
    return grad_x, None, None, None, None, None


def _expand_gradient(ctx: Any, grad: Tensor, offset: Tensor | None, components: Tensor) -> Tensor:
    volume = ctx.kernel, ctx.sizes, ctx.channels_last
    return expand(grad, offset, components, *volume, ctx.backend, False)


def _empty_pool_backward(
    grad: Tensor, grad_mean: Any, grad_components: Any, components: Tensor, x: Tensor, *_: Any
) -> Tensor:
    return empty_volume(x, x.shape[1], x.shape[2:], is_channels_last(x))


def _pool_backward(
    grad: Tensor,
    grad_mean: Tensor | None,
    grad_components: Tensor | None,
    components: Tensor,
    x: Tensor,
    mean: Tensor,
    spectrum: Tensor,
    kernel: Sequence[int],
    backend: str,
) -> Tensor:
    backend, channels_last = backends.resolve(backend, x, grad), is_channels_last(x)
    groups, rank, taps = components.shape
    mean, components, spectrum = mean.contiguous(), components.contiguous(), spectrum.contiguous()
    if (scale := rescaling.scale_for(x, spectrum)) is not None:
        x = x * scale
        _, mean, components, spectrum = _pool_unscaled(x, kernel, groups == 1, rank, backend)
        if grad_components is not None:
            grad_components = grad_components * scale.view(-1, 1, 1)
    kernels = backends.kernels(backend, "bpca")
    blocks = as_blocks(x, kernel, channels_last, backend)
    twist, offset = torch.empty_like(mean), torch.empty_like(mean)

    def write(target: Any, j: int) -> None:
        scores = as_scores(grad, j, rank, channels_last)
        sums = empty_sums(scores, 2 * taps + 1, backend)
        kernels.correlate(blocks, scores, sums, None, mean, None, 0)
        solver_for(kernels, taps).adjoint(
            *(_by_group(sums, groups), spectrum, j, scores.numel() // groups),
            None if grad_mean is None or j else grad_mean.contiguous(),
            None if grad_components is None else grad_components[:, j].contiguous(),
            *(twist, offset),
        )
        kernels.expand(target, scores, components, j, offset, blocks, mean, twist)

    return _sum_components(write, grad, rank, kernel, x.shape[2:], channels_last, backend)


pool = define_operator(
    "bpca_pool", _pool, _empty_pool, _differentiate_pool, _save_pool, check=operands.pool
)
pool_backward = define_operator(
    "bpca_pool_backward", _pool_backward, _empty_pool_backward, check=operands.pool_backward
)


# Pooling with a given basis, which is a constant. With `measure`, the same pass gathers moments.


def _empty_project(
    x: Tensor, mean: Any, components: Tensor, kernel: Sequence[int], measure: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    rank, taps = components.shape[1:]
    entries = algebra.moment_entries(taps) if measure else 0
    return _empty_scores(x, kernel, rank), new_empty(x, entries, dtype=torch.float64)


def _project(
    x: Tensor,
    mean: Tensor | None,
    components: Tensor,
    kernel: Sequence[int],
    measure: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    backend = backends.resolve(backend, x, mean, components)
    kernels, channels_last = backends.kernels(backend, "bpca"), is_channels_last(x)
    y, total = _empty_project(x, mean, components, kernel, measure)
    blocks, rank = as_blocks(x, kernel, channels_last, backend), components.shape[1]
    mean, components = None if mean is None else mean.contiguous(), components.contiguous()
    with_huge_pages(y)
    for j in range(rank):
        scores = as_scores(y, j, rank, channels_last)
        if measure and j == 0:
            moments = empty_sums(scores, total.shape[0], backend)
            kernels.moments(blocks, moments, True, scores, mean, components, j)
            torch.sum(moments, (0, 1), out=total)
        else:
            kernels.project(blocks, scores, mean, components, j)
    return y, total


def _save_project(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, _, components, ctx.kernel, _, ctx.backend = inputs
    ctx.sizes, ctx.channels_last = x.shape[2:], is_channels_last(x)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(components)


def _differentiate_project(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
        raise RuntimeError("hpkern::bpca_project has no derivative in its basis")
    if grad is not None:
        (components,) = ctx.saved_tensors
        grad = _expand_gradient(ctx, grad, None, components)
    return grad, None, None, None, None, None


project = define_operator(
    "bpca_project",
    _project,
    _empty_project,
    _differentiate_project,
    _save_project,
    check=operands.project,
)


# Blocks from their scores: unpooling, and the gradient of `project`.


def _empty_expand(
    y: Tensor,
    mean: Any,
    components: Tensor,
    kernel: Sequence[int],
    sizes: Sequence[int],
    channels_last: bool,
    *_: Any,
) -> Tensor:
    return empty_volume(y, y.shape[1] // components.shape[1], sizes, channels_last)


def _expand(
    y: Tensor,
    mean: Tensor | None,
    components: Tensor,
    kernel: Sequence[int],
    sizes: Sequence[int],
    channels_last: bool,
    backend: str,
    repeat_edges: bool = False,
) -> Tensor:
    backend = backends.resolve(backend, y, mean, components)
    kernels = backends.kernels(backend, "bpca")
    rank, components = components.shape[1], components.contiguous()

    def write(target: Any, j: int) -> None:
        scores = as_scores(y, j, rank, channels_last)
        offset = None if mean is None or j else mean.contiguous()
        kernels.expand(target, scores, components, j, offset, None, None, None)

    return _sum_components(write, y, rank, kernel, sizes, channels_last, backend, repeat_edges)


def _save_expand(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    y, _, components, ctx.kernel, _, _, ctx.backend, ctx.repeat_edges = inputs
    ctx.basis_grad = ctx.needs_input_grad[1] or ctx.needs_input_grad[2]
    ctx.save_for_backward(components, y if ctx.basis_grad else None)


def _differentiate_expand(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (components, y), kernel = ctx.saved_tensors, ctx.kernel
    if ctx.repeat_edges and len(kernel) == 3:
        _, _, d, h, w = grad.shape
        grad = add_margins(grad, (0, w % kernel[2], 0, h % kernel[1], 0, d % kernel[0]))
    if not ctx.basis_grad:
        return project(grad, None, components, kernel, False, ctx.backend)[0], *[None] * 7
    grad_y, grad_mean, grad_components = expand_backward(grad, y, components, kernel, ctx.backend)
    return grad_y, grad_mean if ctx.needs_input_grad[1] else None, grad_components, *[None] * 5


def _empty_expand_backward(
    grad: Tensor, y: Tensor, components: Tensor, kernel: Sequence[int], *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    groups, rank, taps = components.shape
    grad_y = _empty_scores(grad, kernel, rank)
    return (
        grad_y,
        new_empty(components, (groups, taps)),
        new_empty(components, (groups, rank, taps)),
    )


def _expand_backward(
    grad: Tensor, y: Tensor, components: Tensor, kernel: Sequence[int], backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    backend = backends.resolve(backend, grad, y, components)
    kernels, channels_last = backends.kernels(backend, "bpca"), is_channels_last(grad)
    groups, rank, taps = components.shape
    grad_y, grad_mean, grad_components = _empty_expand_backward(grad, y, components, kernel)
    blocks, components = as_blocks(grad, kernel, channels_last, backend), components.contiguous()
    with_huge_pages(grad_y)
    for j in range(rank):
        scores, target = (
            as_scores(y, j, rank, channels_last),
            as_scores(grad_y, j, rank, channels_last),
        )
        sums = empty_sums(scores, 2 * taps + 1, backend)
        kernels.correlate(blocks, scores, sums, target, None, components, j)
        weighted, plain, _ = _by_group(sums, groups).sum(1).split_with_sizes((taps, taps, 1), 1)
        grad_components.select(1, j).copy_(weighted)
    return grad_y, grad_mean.copy_(plain), grad_components


expand = define_operator(
    "bpca_expand",
    _expand,
    _empty_expand,
    _differentiate_expand,
    _save_expand,
    check=operands.expand,
)
expand_backward = define_operator(
    "bpca_expand_backward", _expand_backward, _empty_expand_backward, check=operands.expand_backward
)
