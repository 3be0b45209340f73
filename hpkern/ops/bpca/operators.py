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
from hpkern.ops.bpca.blocks import Blocking, blocking, blocking_of, fill_remainder
from hpkern.ops.bpca.tiling import add_margins, is_channels_last


def solver_for(backend: str, taps: int) -> Any:
    most = 64 if backend == "cpu" else 32  # kSolverTaps of csrc/bpca/solver.h
    return backends.kernels(backend, "bpca") if taps <= most else algebra


def _by_group(sums: Tensor, shared: bool) -> Tensor:
    return sums.view(1, -1, sums.shape[2]) if shared else sums


def _sum_components(
    write: Callable[[Any, int], None], cut: Blocking, like: Tensor, backend: str, repeat_edges: bool
) -> Tensor:
    """The volume whose blocks `write` gives for each component."""
    if not cut.tiles:  # it adds to what is there, which a half type would round each time
        total = with_huge_pages(cut.empty_volume(like, algebra.real_dtype(like.dtype))).zero_()
        for component in range(cut.rank):
            write(cut.blocks(total, backend), component)
        return total.to(like.dtype)
    total = with_huge_pages(cut.empty_volume(like))
    write(cut.blocks(total, backend), 0)
    if cut.rank > 1:
        term = with_huge_pages(cut.empty_volume(like))
        for component in range(1, cut.rank):
            write(cut.blocks(term, backend), component)
            total += term
    fill_remainder(total, cut.kernel, repeat_edges)
    return total


# Pooling with the input's own basis.


def _pool_outputs(x: Tensor, cut: Blocking, shared: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    groups, taps, real = 1 if shared else cut.batch, cut.taps, algebra.real_dtype(x.dtype)
    mean = new_empty(x, groups, taps, dtype=real)
    spectrum = new_empty(x, groups, 1 + taps, taps, dtype=torch.float64)
    return cut.empty_scores(x), mean, mean.new_empty(groups, cut.rank, taps), spectrum


def _empty_pool(
    x: Tensor, kernel: Sequence[int], shared: bool, rank: int, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _pool_outputs(x, blocking_of(x, kernel, rank), shared)


def _pool_unscaled(
    x: Tensor, cut: Blocking, shared: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    kernels, blocks = backends.kernels(backend, "bpca"), cut.blocks(x, backend)
    y, mean, components, spectrum = _pool_outputs(x, cut, shared)
    moments = cut.empty_sums(x, algebra.moment_entries(cut.taps), backend)
    kernels.moments(blocks, moments, shared, None, None, None, 0)
    solver_for(backend, cut.taps).solve(_by_group(moments, shared), mean, components, spectrum)
    with_huge_pages(y)
    for j in range(cut.rank):
        kernels.project(blocks, cut.scores(y, j), mean, components, j)
    return y, mean, components, spectrum


def _pool(
    x: Tensor, kernel: Sequence[int], shared: bool, rank: int, basis_grad: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    backend, cut = backends.resolve(backend, x), blocking_of(x, kernel, rank)
    y, mean, components, spectrum = _pool_unscaled(x, cut, shared, backend)
    # The first spectrum is kept, so that the backward pass finds the same scale.
    if (scale := rescaling.scale_for(x, spectrum)) is not None:
        y, mean, components, _ = _pool_unscaled(x * scale, cut, shared, backend)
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
    grad: Tensor,
    grad_mean: Any,
    grad_components: Any,
    components: Tensor,
    x: Tensor,
    mean: Any,
    spectrum: Any,
    kernel: Sequence[int],
    *_: Any,
) -> Tensor:
    return blocking_of(x, kernel, components.shape[1]).empty_volume(x)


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
    groups, rank, taps = components.shape
    backend, cut = backends.resolve(backend, x, grad), blocking_of(x, kernel, rank)
    shared, count = groups < cut.batch, cut.batch * cut.per_sample // groups
    mean, components, spectrum = mean.contiguous(), components.contiguous(), spectrum.contiguous()
    if (scale := rescaling.scale_for(x, spectrum)) is not None:
        x = x * scale
        _, mean, components, spectrum = _pool_unscaled(x, cut, shared, backend)
        if grad_components is not None:
            grad_components = grad_components * scale.view(-1, 1, 1)
    kernels, blocks = backends.kernels(backend, "bpca"), cut.blocks(x, backend)
    twist, offset = torch.empty_like(mean), torch.empty_like(mean)
    sums = cut.empty_sums(x, 2 * taps + 1, backend)

    def write(target: Any, j: int) -> None:
        scores = cut.scores(grad, j)
        kernels.correlate(blocks, scores, sums, None, mean, None, 0)
        solver_for(backend, taps).adjoint(
            *(_by_group(sums, shared), spectrum, j, count),
            None if grad_mean is None or j else grad_mean.contiguous(),
            None if grad_components is None else grad_components[:, j].contiguous(),
            *(twist, offset),
        )
        kernels.expand(target, scores, components, j, offset, blocks, mean, twist)

    return _sum_components(write, cut, x, backend, False)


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
    cut = blocking_of(x, kernel, components.shape[1])
    entries = algebra.moment_entries(cut.taps) if measure else 0
    return cut.empty_scores(x), new_empty(x, entries, dtype=torch.float64)


def _project(
    x: Tensor,
    mean: Tensor | None,
    components: Tensor,
    kernel: Sequence[int],
    measure: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    backend = backends.resolve(backend, x, mean, components)
    kernels, cut = backends.kernels(backend, "bpca"), blocking_of(x, kernel, components.shape[1])
    y, blocks = with_huge_pages(cut.empty_scores(x)), cut.blocks(x, backend)
    mean, components = None if mean is None else mean.contiguous(), components.contiguous()
    for j in range(1 if measure else 0, cut.rank):  # `moments` projects on the first
        kernels.project(blocks, cut.scores(y, j), mean, components, j)
    if not measure:
        return y, new_empty(x, 0, dtype=torch.float64)
    moments = cut.empty_sums(x, algebra.moment_entries(cut.taps), backend)
    kernels.moments(blocks, moments, True, cut.scores(y, 0), mean, components, 0)
    return y, moments.sum((0, 1))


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


def _blocking_for(
    y: Tensor, components: Tensor, kernel: Sequence[int], sizes: Sequence[int], channels_last: bool
) -> Blocking:
    shape, rank = y.shape, components.shape[1]
    return blocking((shape[0], shape[1] // rank, *sizes), tuple(kernel), rank, channels_last)


def _empty_expand(
    y: Tensor,
    mean: Any,
    components: Tensor,
    kernel: Sequence[int],
    sizes: Sequence[int],
    channels_last: bool,
    *_: Any,
) -> Tensor:
    return _blocking_for(y, components, kernel, sizes, channels_last).empty_volume(y)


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
    cut = _blocking_for(y, components, kernel, sizes, channels_last)

    def write(target: Any, j: int) -> None:
        offset = None if mean is None or j else mean.contiguous()
        kernels.expand(
            target, cut.scores(y, j), components.contiguous(), j, offset, None, None, None
        )

    return _sum_components(write, cut, y, backend, repeat_edges)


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
    grad_y = blocking_of(grad, kernel, rank).empty_scores(grad)
    return grad_y, new_empty(components, groups, taps), new_empty(components, groups, rank, taps)


def _expand_backward(
    grad: Tensor, y: Tensor, components: Tensor, kernel: Sequence[int], backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    (groups, rank, taps), components = components.shape, components.contiguous()
    backend, cut = backends.resolve(backend, grad, y, components), blocking_of(grad, kernel, rank)
    kernels, blocks = backends.kernels(backend, "bpca"), cut.blocks(grad, backend)
    grad_y = with_huge_pages(cut.empty_scores(grad))
    grad_mean, grad_components = (
        new_empty(components, groups, taps),
        new_empty(components, groups, rank, taps),
    )
    sums = cut.empty_sums(grad, 2 * taps + 1, backend)
    for j in range(rank):
        kernels.correlate(
            blocks, cut.scores(y, j), sums, cut.scores(grad_y, j), None, components, j
        )
        total = _by_group(sums, groups < cut.batch).sum(1)
        weighted, plain, _ = total.split_with_sizes((taps, taps, 1), 1)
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
