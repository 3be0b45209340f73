"""The torch operators: which primitives run in what order, and their derivatives.

Shapes are those of reference.py, and `kernel` is an encoded `Sampling` (see window.py). The
primitives handle one component, so several components are several passes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime import torch_compat
from hpkern._runtime.dtypes import widest_dtype
from hpkern._runtime.memory import new_empty, with_huge_pages
from hpkern._runtime.operators import operator
from hpkern._runtime.validation import check_tensor
from hpkern.ops.bpca import algebra, rescaling
from hpkern.ops.bpca.layout import BlockLayout, block_layout, layout_of
from hpkern.ops.bpca.primitives import KERNELS, Blocks, Solver
from hpkern.ops.bpca.tiling import is_channels_last

# Pooling with the input's own basis.


@operator("bpca_pool")
def pool(
    x: Tensor, kernel: Sequence[int], shared: bool, rank: int, basis_grad: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the scores, the mean, the components, and the spectrum for the backward pass."""
    backend, layout = KERNELS.resolve(backend, x), layout_of(x, kernel, rank)
    y, mean, components, spectrum = _pool_unscaled(x, layout, shared, backend)
    # The first spectrum is kept, so that the backward pass finds the same scale.
    if (scale := rescaling.scale_for(x, spectrum)) is not None:
        y, mean, components, _ = _pool_unscaled(x * scale, layout, shared, backend)
        y /= scale
        mean /= scale.view(-1, 1)
    return y, mean, components, spectrum


def _pool_unscaled(
    x: Tensor, layout: BlockLayout, shared: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    kernels, blocks = KERNELS.primitives(backend), layout.blocks(x, backend)
    y, mean, components, spectrum = _empty_pool_outputs(x, layout, shared)
    moments = layout.empty_sums(x, algebra.moment_entries(layout.taps), backend)
    kernels.moments(blocks, moments, shared, None, None, None, 0)
    solver_for(backend, layout.taps).solve(_by_group(moments, shared), mean, components, spectrum)
    with_huge_pages(y)
    for j in range(layout.rank):
        kernels.project(blocks, layout.scores(y, j), mean, components, j)
    return y, mean, components, spectrum


def _empty_pool_outputs(
    x: Tensor, layout: BlockLayout, shared: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    groups, taps = 1 if shared else layout.batch, layout.taps
    mean = new_empty(x, groups, taps, dtype=layout.real_dtype)
    spectrum = new_empty(x, groups, 1 + taps, taps, dtype=torch.float64)
    return layout.empty_scores(x), mean, mean.new_empty(groups, layout.rank, taps), spectrum


@pool.register_fake
def _(
    x: Tensor, kernel: Sequence[int], shared: bool, rank: int, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _empty_pool_outputs(x, layout_of(x, kernel, rank), shared)


def _save_for_pool(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, ctx.kernel, _, _, ctx.basis_grad, ctx.backend = inputs
    y, mean, components, spectrum = output
    ctx.set_materialize_grads(False)
    ctx.scores_shape, ctx.dtype = y.shape, y.dtype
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
        grad = components.new_zeros((), dtype=ctx.dtype).expand(ctx.scores_shape)
    if ctx.basis_grad:
        x, mean, spectrum = saved
        grad_x = pool_backward(
            grad, grad_mean, grad_components, components, x, mean, spectrum, ctx.kernel, ctx.backend
        )
    else:
        groups, rank = components.shape[:2]
        totals = grad.sum((2, 3, 4), dtype=components.dtype).reshape(groups, -1, rank).sum(1)
        offset = -(totals[..., None] * components).sum(1)
        offset = offset if grad_mean is None else offset + grad_mean
        offset = offset / (grad.numel() // (groups * rank))
        grad_x = expand(
            grad, offset, components, ctx.kernel, ctx.sizes, ctx.channels_last, ctx.backend, False
        )
    return grad_x, None, None, None, None, None


pool.register_autograd(_differentiate_pool, _save_for_pool)


@operator("bpca_pool_backward")
def pool_backward(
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
    """The input's gradient, through the scores and through the basis."""
    layout = layout_of(x, kernel, _rank(components))
    groups, taps = _check_basis(layout, mean, components), layout.taps
    check_tensor(grad, "the scores", layout.scores_shape, x.dtype)
    check_tensor(grad_mean, "grad_mean", (groups, taps), layout.real_dtype)
    check_tensor(grad_components, "grad_components", (groups, layout.rank, taps), layout.real_dtype)
    check_tensor(spectrum, "spectrum", (groups, 1 + taps, taps), torch.float64)
    backend = KERNELS.resolve(
        backend, x, grad, components, mean, spectrum, grad_mean, grad_components
    )

    shared, count = groups < layout.batch, layout.batch * layout.blocks_per_sample // groups
    mean, components, spectrum = mean.contiguous(), components.contiguous(), spectrum.contiguous()
    if (scale := rescaling.scale_for(x, spectrum)) is not None:
        x = x * scale
        _, mean, components, spectrum = _pool_unscaled(x, layout, shared, backend)
        if grad_components is not None:
            grad_components = grad_components * scale.view(-1, 1, 1)
    kernels, blocks = KERNELS.primitives(backend), layout.blocks(x, backend)
    eigvec_grad, offset = torch.empty_like(mean), torch.empty_like(mean)
    sums = layout.empty_sums(x, 2 * taps + 1, backend)

    def write(target: Blocks, j: int) -> None:
        scores = layout.scores(grad, j)
        kernels.correlate(blocks, scores, sums, None, mean, None, 0)
        solver_for(backend, taps).solve_backward(
            _by_group(sums, shared),
            spectrum,
            j,
            count,
            grad_mean.contiguous() if grad_mean is not None and j == 0 else None,
            None if grad_components is None else grad_components[:, j].contiguous(),
            eigvec_grad,
            offset,
        )
        kernels.expand(target, scores, components, j, offset, blocks, mean, eigvec_grad)

    return _sum_components(write, layout, x, backend, repeat_edges=False)


@pool_backward.register_fake
def _(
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
    return layout_of(x, kernel, _rank(components)).empty_volume(x)


# Pooling with a given basis, for running statistics.


@operator("bpca_project")
def project(
    x: Tensor,
    mean: Tensor | None,
    components: Tensor,
    kernel: Sequence[int],
    measure: bool,
    backend: str,
    add_remainder: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return the scores on a constant basis, and if `measure`, the moments from the same pass."""
    layout = layout_of(x, kernel, _rank(components))
    _check_basis(layout, mean, components)
    backend = KERNELS.resolve(backend, x, mean, components)
    if add_remainder and measure:
        raise ValueError("the moments cannot be measured with the remainder added")
    kernels, blocks = KERNELS.primitives(backend), layout.blocks(x, backend, add_remainder)
    y = with_huge_pages(layout.empty_scores(x))
    mean, components = None if mean is None else mean.contiguous(), components.contiguous()
    for j in range(1 if measure else 0, layout.rank):  # `moments` projects on the first component
        kernels.project(blocks, layout.scores(y, j), mean, components, j)
    if not measure:
        return y, new_empty(x, 0, dtype=torch.float64)
    moments = layout.empty_sums(x, algebra.moment_entries(layout.taps), backend)
    kernels.moments(blocks, moments, True, layout.scores(y, 0), mean, components, 0)
    return y, moments.sum((0, 1))


@project.register_fake
def _(
    x: Tensor, mean: Any, components: Tensor, kernel: Sequence[int], measure: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    layout = layout_of(x, kernel, _rank(components))
    entries = algebra.moment_entries(layout.taps) if measure else 0
    return layout.empty_scores(x), new_empty(x, entries, dtype=torch.float64)


def _save_for_project(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, _, components, ctx.kernel, _, ctx.backend, ctx.repeat_edges = inputs
    ctx.sizes, ctx.channels_last = x.shape[2:], is_channels_last(x)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(components)


def _differentiate_project(ctx: Any, grad: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    if ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
        raise RuntimeError("hpkern::bpca_project has no derivative in its basis")
    if grad is not None:
        (components,) = ctx.saved_tensors
        volume = ctx.kernel, ctx.sizes, ctx.channels_last
        grad = expand(grad, None, components, *volume, ctx.backend, ctx.repeat_edges)
    return grad, *[None] * 6


project.register_autograd(_differentiate_project, _save_for_project)


@operator("bpca_update", mutates=("mean", "components", "covariance", "steps"))
def update(
    moments: Tensor,
    mean: Tensor,
    components: Tensor,
    covariance: Tensor,
    steps: Tensor,
    momentum: float,
    backend: str,
) -> None:
    """Move running statistics towards a step's moments, unless checkpointing repeats that step."""
    if torch_compat.in_backward_pass():
        return
    state = mean, components, covariance, steps
    (rank, taps), dtype = components.shape, widest_dtype(mean.device)
    found = [(each.dtype, each.numel(), each.is_contiguous()) for each in state]
    expected = [(dtype, count * taps, True) for count in (1, rank, taps)]
    if found != [*expected, (torch.int64, 1, True)] or rank > taps:
        raise RuntimeError(
            f"running statistics must stay contiguous {dtype} with an int64 count, got "
            f"{[(each.dtype, tuple(each.shape)) for each in state]}"
        )
    check_tensor(moments, "moments", (algebra.moment_entries(taps),), dtype)
    # The reference comes here too, since only an operator can see a compiled step being repeated.
    solver: Solver = algebra
    if backend != "reference":
        solver = solver_for(KERNELS.resolve(backend, moments, *state), taps)
    solver.update(moments.contiguous(), *state, momentum)


update.register_fake(lambda *_: None)


# Blocks from their scores: unpooling, and the gradient of `project`.


@operator("bpca_expand")
def expand(
    y: Tensor,
    mean: Tensor | None,
    components: Tensor,
    kernel: Sequence[int],
    sizes: Sequence[int],
    channels_last: bool,
    backend: str,
    repeat_edges: bool = False,
) -> Tensor:
    """The volume of `sizes` with the blocks y·v + mean. Any remainder is zero, or the edge."""
    layout = _expanded_layout(y, components, kernel, sizes, channels_last)
    _check_basis(layout, mean, components)
    check_tensor(y, "y", layout.scores_shape, y.dtype)
    backend = KERNELS.resolve(backend, y, mean, components)
    kernels, components = KERNELS.primitives(backend), components.contiguous()

    def write(target: Blocks, j: int) -> None:
        offset = mean.contiguous() if mean is not None and j == 0 else None
        kernels.expand(target, layout.scores(y, j), components, j, offset, None, None, None)

    return _sum_components(write, layout, y, backend, repeat_edges)


def _expanded_layout(
    y: Tensor, components: Tensor, kernel: Sequence[int], sizes: Sequence[int], channels_last: bool
) -> BlockLayout:
    if y.ndim != 5:
        raise ValueError(f"expected scores (N, C·r, D, H, W), got {tuple(y.shape)}")
    rank = _rank(components)
    shape = y.shape[0], y.shape[1] // rank, *sizes
    return block_layout(shape, y.dtype, tuple(kernel), rank, channels_last)


@expand.register_fake
def _(
    y: Tensor,
    mean: Tensor | None,
    components: Tensor,
    kernel: Sequence[int],
    sizes: Sequence[int],
    channels_last: bool,
    *_: Any,
) -> Tensor:
    return _expanded_layout(y, components, kernel, sizes, channels_last).empty_volume(y)


def _save_for_expand(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    y, mean, components, ctx.kernel, _, _, ctx.backend, ctx.repeat_edges = inputs
    ctx.basis_grad = components.requires_grad or (mean is not None and mean.requires_grad)
    ctx.save_for_backward(components, y if ctx.basis_grad else None)


def _differentiate_expand(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    components, y = ctx.saved_tensors
    grad_mean = grad_components = None
    if ctx.basis_grad:
        grad_y, grad_mean, grad_components = expand_backward(
            grad, y, components, ctx.kernel, ctx.backend, ctx.repeat_edges
        )
    else:
        grad_y, _ = project(
            grad, None, components, ctx.kernel, False, ctx.backend, ctx.repeat_edges
        )
    return grad_y, grad_mean if ctx.needs_input_grad[1] else None, grad_components, *[None] * 5


expand.register_autograd(_differentiate_expand, _save_for_expand)


@operator("bpca_expand_backward")
def expand_backward(
    grad: Tensor,
    y: Tensor,
    components: Tensor,
    kernel: Sequence[int],
    backend: str,
    repeat_edges: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `expand`'s scores, mean and components."""
    layout = layout_of(grad, kernel, _rank(components))
    groups, taps = _check_basis(layout, None, components), layout.taps
    check_tensor(y, "the scores", layout.scores_shape, grad.dtype)
    backend = KERNELS.resolve(backend, grad, y, components)
    kernels, blocks = KERNELS.primitives(backend), layout.blocks(grad, backend, repeat_edges)
    grad_y, grad_mean, grad_components = _empty_expand_gradients(grad, components, layout)
    with_huge_pages(grad_y)
    components, sums = components.contiguous(), layout.empty_sums(grad, 2 * taps + 1, backend)
    for j in range(layout.rank):
        scores, grad_scores = layout.scores(y, j), layout.scores(grad_y, j)
        kernels.correlate(blocks, scores, sums, grad_scores, None, components, j)
        total = _by_group(sums, groups < layout.batch).sum(1)
        weighted, plain, _ = total.split_with_sizes((taps, taps, 1), 1)
        grad_components.select(1, j).copy_(weighted)
    return grad_y, grad_mean.copy_(plain), grad_components


def _empty_expand_gradients(
    grad: Tensor, components: Tensor, layout: BlockLayout
) -> tuple[Tensor, Tensor, Tensor]:
    groups, rank, taps = components.shape
    grad_mean = new_empty(components, groups, taps)
    return layout.empty_scores(grad), grad_mean, new_empty(components, groups, rank, taps)


@expand_backward.register_fake
def _(
    grad: Tensor, y: Tensor, components: Tensor, kernel: Sequence[int], *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return _empty_expand_gradients(grad, components, layout_of(grad, kernel, _rank(components)))


# Steps that the operators share.


def solver_for(backend: str, taps: int) -> Solver:
    max_taps = 64 if backend == "cpu" else 32  # kSolverTaps of csrc/bpca/solver.h
    return KERNELS.primitives(backend) if taps <= max_taps else algebra


def _rank(components: Tensor) -> int:
    shape = components.shape
    if len(shape) != 3 or shape[1] == 0:
        raise ValueError(f"components must be (groups, r, K) with r > 0, got {tuple(shape)}")
    return shape[1]


def _check_basis(layout: BlockLayout, mean: Tensor | None, components: Tensor) -> int:
    """Return the number of groups: one for each sample, or one for the batch."""
    groups = 1 if components.shape[0] == 1 else layout.batch
    check_tensor(components, "components", (groups, layout.rank, layout.taps), layout.real_dtype)
    check_tensor(mean, "mean", (groups, layout.taps), layout.real_dtype)
    return groups


def _by_group(sums: Tensor, shared: bool) -> Tensor:
    return sums.view(1, -1, sums.shape[2]) if shared else sums


def _sum_components(
    write: Callable[[Blocks, int], None],
    layout: BlockLayout,
    like: Tensor,
    backend: str,
    repeat_edges: bool,
) -> Tensor:
    """The sum of the volumes whose blocks `write` gives for each component."""
    if layout.sampling.general:
        # The kernels add such windows to what is there, which a half type would round each time.
        total = with_huge_pages(layout.empty_volume(like, layout.real_dtype)).zero_()
        for component in range(layout.rank):
            write(layout.blocks(total, backend), component)
        return total.to(like.dtype)
    total = with_huge_pages(layout.empty_volume(like))
    write(layout.blocks(total, backend), 0)
    if layout.rank > 1:
        term = with_huge_pages(layout.empty_volume(like))
        for component in range(1, layout.rank):
            write(layout.blocks(term, backend), component)
            total += term
    layout.fill_remainder(total, repeat_edges)
    return total
