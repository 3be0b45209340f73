"""The public pooling and unpooling functions: their scopes and choice of back end."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import torch
import torch.distributed as dist
from torch import Tensor

from hpkern._runtime import torch_compat
from hpkern._runtime.dtypes import real_dtype
from hpkern._runtime.validation import common_device
from hpkern.ops.bpca import algebra, checkpointing, checks, operators, reference, tiling
from hpkern.ops.bpca.checks import SCOPES, PoolingPlan, Scope
from hpkern.ops.bpca.primitives import KERNELS
from hpkern.ops.bpca.tiling import is_channels_last
from hpkern.ops.bpca.window import Sampling, Size, Window

WindowArguments = tuple[Size, Size | None, Size, Size]  # kernel_size, stride, padding, dilation

# Each component is a pass of the kernels. Past this many, the reference's matrix product is faster.
_MAX_PASSES = 8
_MAX_READS_AT_EDGES = 4


class Basis(NamedTuple):
    """What pooling projected on, and what unpooling needs, in float32 (float64 for float64 input).

    `groups` is (N,) for sample scope, (N, C) for channel scope, and () for batch scope and for
    running statistics.

    Attributes:
        mean: The mean block, (*groups, *kernel_size).
        components: Unit blocks, (*groups, n_components, *kernel_size).
    """

    mean: Tensor
    components: Tensor


class RunningStatistics(NamedTuple):
    """A layer's state: tensors (K,), (r, K) and (K, K) of the device's widest float type, an int64
    count, and the history of its recent calls (see checkpointing.py)."""

    mean: Tensor
    components: Tensor
    covariance: Tensor
    steps: Tensor
    history: Tensor


class _PoolOptions(TypedDict, total=False):
    scope: Scope
    n_components: int
    basis_grad: bool
    backend: str | None


@overload
def bpca_pool3d(
    input: Tensor, kernel_size: Size = 2, stride: Size | None = None, padding: Size = 0,
    dilation: Size = 1, return_basis: Literal[False] = False, ceil_mode: bool = False,
    **options: Unpack[_PoolOptions],
) -> Tensor: ...  # fmt: skip
@overload
def bpca_pool3d(
    input: Tensor, kernel_size: Size = 2, stride: Size | None = None, padding: Size = 0,
    dilation: Size = 1, *, return_basis: Literal[True], ceil_mode: bool = False,
    **options: Unpack[_PoolOptions],
) -> tuple[Tensor, Basis]: ...  # fmt: skip
@overload
def bpca_pool3d(
    input: Tensor, kernel_size: Size, stride: Size | None, padding: Size, dilation: Size,
    return_basis: bool, ceil_mode: bool = False, **options: Unpack[_PoolOptions],
) -> Tensor | tuple[Tensor, Basis]: ...  # fmt: skip
def bpca_pool3d(
    input: Tensor,
    kernel_size: Size = 2,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    return_basis: bool = False,
    ceil_mode: bool = False,
    *,
    scope: Scope = "sample",
    n_components: int = 1,
    basis_grad: bool = True,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Basis]:
    """Replace each block by its coordinate along the direction in which blocks vary most.

    With a group's blocks as the rows of X, y = (X - mean) v, where v is the leading eigenvector of
    their covariance, signed so that Σ v[i] / (i + 1) > 0. The output has max_pool3d's shape and the
    input's dtype and memory layout. It is differentiable once, through the mean and v as well.

    Args:
        input: (N, C, D, H, W) or (C, D, H, W), of any float type.
        kernel_size, stride, padding, dilation, ceil_mode: As for max_pool3d. Positions outside the
            volume take the nearest voxel's value.
        return_basis: Return (output, `Basis`), for `bpca_unpool3d`.
        scope: The blocks that share a basis: a sample's, the batch's, or one channel's of a sample.
        n_components: Outputs per channel; channel c·n_components + j holds component j.
        basis_grad: If False, v is a constant in the backward pass.
        backend: Overrides `hpkern.use_backend` for this call.

    Returns:
        (N, C·n_components, *pooled size), and with `return_basis` its `Basis`.
    """
    window = kernel_size, stride, padding, dilation
    return _pool(
        input, 3, window, ceil_mode, scope, n_components, basis_grad, return_basis, backend
    )


@overload
def bpca_pool2d(
    input: Tensor, kernel_size: Size = 2, stride: Size | None = None, padding: Size = 0,
    dilation: Size = 1, return_basis: Literal[False] = False, ceil_mode: bool = False,
    **options: Unpack[_PoolOptions],
) -> Tensor: ...  # fmt: skip
@overload
def bpca_pool2d(
    input: Tensor, kernel_size: Size = 2, stride: Size | None = None, padding: Size = 0,
    dilation: Size = 1, *, return_basis: Literal[True], ceil_mode: bool = False,
    **options: Unpack[_PoolOptions],
) -> tuple[Tensor, Basis]: ...  # fmt: skip
@overload
def bpca_pool2d(
    input: Tensor, kernel_size: Size, stride: Size | None, padding: Size, dilation: Size,
    return_basis: bool, ceil_mode: bool = False, **options: Unpack[_PoolOptions],
) -> Tensor | tuple[Tensor, Basis]: ...  # fmt: skip
def bpca_pool2d(
    input: Tensor,
    kernel_size: Size = 2,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    return_basis: bool = False,
    ceil_mode: bool = False,
    *,
    scope: Scope = "sample",
    n_components: int = 1,
    basis_grad: bool = True,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Basis]:
    """`bpca_pool3d` for images, (N, C, H, W) or (C, H, W)."""
    window = kernel_size, stride, padding, dilation
    return _pool(
        input, 2, window, ceil_mode, scope, n_components, basis_grad, return_basis, backend
    )


def bpca_unpool3d(
    input: Tensor,
    basis: Basis,
    kernel_size: Size = 2,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
    *,
    dilation: Size = 1,
    backend: str | None = None,
) -> Tensor:
    """Turn each value y into the block y·v + mean. Gradients reach both the input and the basis.

    Overlapping windows are averaged, and a voxel that no window covers copies the nearest covered
    one. The output has the input's dtype and memory layout.

    Args:
        input: (N, C·n_components, D, H, W), or without N. Unless the basis has channel scope, C
            need not be the channel count that was pooled.
        basis: From `bpca_pool3d(..., return_basis=True)`.
        kernel_size, stride, padding, dilation: Those of the pooling.
        output_size: The size before pooling; only its last three numbers count.
        backend: Overrides `hpkern.use_backend` for this call.
    """
    return _unpool(input, basis, 3, (kernel_size, stride, padding, dilation), output_size, backend)


def bpca_unpool2d(
    input: Tensor,
    basis: Basis,
    kernel_size: Size = 2,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
    *,
    dilation: Size = 1,
    backend: str | None = None,
) -> Tensor:
    """`bpca_unpool3d` for images, (N, C, H, W) or (C, H, W)."""
    return _unpool(input, basis, 2, (kernel_size, stride, padding, dilation), output_size, backend)


def bpca_pool_running(
    input: Tensor,
    statistics: RunningStatistics,
    dims: int,
    window: WindowArguments,
    ceil_mode: bool,
    training: bool,
    momentum: float,
    sync: bool,
    return_basis: bool,
) -> Tensor | tuple[Tensor, Basis]:
    """Project on the running basis from before this call. If `training`, also update it."""
    checks.check_is_tensor(input)
    plan = checks.plan_pooling(input.shape, input.dtype, dims, *window, ceil_mode, None, 1)
    x, block = _as_volumes(input, dims), plan.sampling.window.kernel[-dims:]
    common_device(x, statistics.mean, statistics.components)
    rank = checks.check_running_basis(statistics.mean, statistics.components, block)
    dtype = real_dtype(x.dtype)
    if training:
        mean, components = checkpointing.basis_for_training(
            x, statistics.mean, statistics.components, statistics.history, dtype
        )
    else:
        mean, components = checkpointing.copy_basis(statistics.mean, statistics.components, dtype)

    channels_last = is_channels_last(x)
    if not training and torch_compat.is_exporting():
        padded = tiling.pad_to_windows(x, plan.sampling.window, plan.counts)
        y = reference.project_by_convolution(padded, mean, components, plan.sampling.window)
        channels_last = False
    else:
        backend = _select_backend(x, rank, None)
        x, kernel = _tile_if_needed(_widen(x, rank), plan, backend)
        if backend == "reference":
            y = reference.project(x, mean, components, kernel)
        else:
            y, moments = operators.project(x, mean, components, kernel, training, backend)
        if training:
            moments = reference.moments(x, kernel) if backend == "reference" else moments
            if sync and dist.is_available() and dist.is_initialized():
                moments = _merge_over_processes(moments, plan.sampling.window.taps)
            operators.update(moments, *statistics[:4], momentum, backend)
    y = _like_input(y, input, dims, channels_last)
    return (y, Basis(mean.view(block), components.view(rank, *block))) if return_basis else y


def _pool(
    input: Tensor,
    dims: int,
    window: WindowArguments,
    ceil_mode: bool,
    scope: Scope,
    rank: int,
    basis_grad: bool,
    return_basis: bool,
    backend: str | None,
) -> Tensor | tuple[Tensor, Basis]:
    checks.check_is_tensor(input)
    plan = checks.plan_pooling(input.shape, input.dtype, dims, *window, ceil_mode, scope, rank)
    if torch_compat.is_tracing() and _in_onnx_export():
        raise RuntimeError(
            "ONNX has no eigen-solve, so it cannot find each input's basis. Train the BPCA layers "
            "with track_running_stats=True and export in eval mode: they are then convolutions"
        )
    x = _as_volumes(input, dims)
    backend, channels_last = _select_backend(x, rank, backend), is_channels_last(x)
    x, kernel = _tile_if_needed(_widen(x, rank), plan, backend)
    if scope == "channel":
        x = _channels_as_samples(x, 1)
    shared = scope == "batch"
    if backend == "reference":
        y, mean, components = reference.pool(x, kernel, shared, rank, basis_grad)
    else:
        y, mean, components, _ = operators.pool(x, kernel, shared, rank, basis_grad, backend)
    if scope == "channel":
        y = y.reshape(plan.batch, plan.channels * rank, *plan.counts)

    y = _like_input(y, input, dims, channels_last)
    if not return_basis:
        return y
    groups = (plan.batch, plan.channels)[: SCOPES.index(scope)]
    block = plan.sampling.window.kernel[-dims:]
    return y, Basis(mean.view(*groups, *block), components.view(*groups, rank, *block))


def _unpool(
    input: Tensor,
    basis: Basis,
    dims: int,
    window_arguments: WindowArguments,
    output_size: Sequence[int] | None,
    backend: str | None,
) -> Tensor:
    checks.check_is_tensor(input)
    checks.check_is_basis(basis)
    mean, components = basis
    common_device(input, mean, components)
    scope, rank, sizes, window, sampling = checks.plan_unpooling(
        input.shape, input.dtype, mean.shape, components.shape, dims, *window_arguments, output_size
    )
    y, dtype = _as_volumes(input, dims), real_dtype(input.dtype)
    (batch, channels, *counts), channels_last = y.shape, is_channels_last(y)
    mean = _as_type(mean.reshape(-1, window.taps), dtype)
    components = _as_type(components.reshape(-1, rank, window.taps), dtype)

    backend = _select_backend(y, rank, backend)
    # A frozen model exports as standard operators, and jit.trace cannot pass sizes to one of ours.
    if torch.jit.is_tracing() or (scope == "batch" and torch_compat.is_exporting()):
        backend = "reference"
    y = _channels_as_samples(y, rank) if scope == "channel" else y
    if backend != "reference" and sampling is not None and _reads_in_place(y, sampling, backend):
        y = _widen(y, rank)
        kernel = sampling.encode()
        x = operators.expand(y, mean, components, kernel, sizes, is_channels_last(y), backend, True)
    else:
        x = _add_windows(y, mean, components, window, backend)
        x = tiling.average_windows(x, window, counts, sizes)
    if scope == "channel":
        x = x.reshape(batch, channels // rank, *sizes)
    return _like_input(x, input, dims, channels_last)


def _add_windows(
    y: Tensor, mean: Tensor, components: Tensor, window: Window, backend: str
) -> Tensor:
    """Each value's block where it lies in the padded volume, with the overlaps added."""
    y = _widen(y, components.shape[1]) if window.tiles else y.to(mean.dtype)
    if backend == "reference":
        return tiling.add_windows(reference.unpool(y, mean, components, window.kernel), window)
    counts, channels_last = y.shape[2:], is_channels_last(y)
    overlapping = Sampling(window.unpadded(), general=True)
    if not window.tiles and _reads_in_place(y, overlapping, backend):
        sizes = [axis.reach(count) for axis, count in zip(window, counts, strict=True)]
        kernel = overlapping.encode()
        return operators.expand(y, mean, components, kernel, sizes, channels_last, backend, False)
    sizes = [count * size for count, size in zip(counts, window.kernel, strict=True)]
    x = operators.expand(y, mean, components, window.kernel, sizes, channels_last, backend, False)
    return tiling.add_windows(x, window)


@torch_compat.constant_when_compiled
def _in_onnx_export() -> bool:
    """Dynamo, which the exporter tries second, would take the bare call to be False."""
    return torch.onnx.is_in_onnx_export()


def _select_backend(x: Tensor, rank: int, name: str | None) -> str:
    name = KERNELS.select(x.device, name)
    return "reference" if x.shape[0] == 0 or (name == "auto" and rank > _MAX_PASSES) else name


def _reads_in_place(x: Tensor, sampling: Sampling, backend: str) -> bool:
    """Only the CPU's kernels take general windows, and an exported graph may move to a GPU."""
    if not sampling.general:
        return True
    return x.is_cpu and backend in ("auto", "cpu") and not torch_compat.is_exporting()


def _tile_if_needed(x: Tensor, plan: PoolingPlan, backend: str) -> tuple[Tensor, tuple[int, ...]]:
    """The operators' input and `kernel`: if need be, for a copy that suits the kernels."""
    window = plan.sampling.window
    if not _reads_in_place(x, plan.sampling, backend):
        return tiling.tile(x, window, plan.counts), window.kernel
    # Rows that are read many times over are worth a copy with no edges for the kernels to mind.
    if window.width.kernel > _MAX_READS_AT_EDGES * window.width.stride and not is_channels_last(x):
        inside = Sampling(window.unpadded(), general=True)
        return tiling.pad_to_windows(x, window, plan.counts), inside.encode()
    return x, plan.encoded


def _merge_over_processes(moments: Tensor, taps: int) -> Tensor:
    of_each = moments.new_zeros(dist.get_world_size(), moments.shape[0])
    of_each[dist.get_rank()] = moments
    dist.all_reduce(of_each)
    return algebra.merge_moments(of_each, taps)


def _as_volumes(input: Tensor, dims: int) -> Tensor:
    x = input.unsqueeze(0) if input.ndim == dims + 1 else input
    return x.unsqueeze(2) if dims == 2 else x


def _like_input(y: Tensor, input: Tensor, dims: int, channels_last: bool) -> Tensor:
    """Undo `_as_volumes`, and restore the dtype and layout."""
    y = tiling.with_layout(_as_type(y, input.dtype), channels_last)
    y = y.squeeze(2) if dims == 2 else y
    return y.squeeze(0) if input.ndim == dims + 1 else y


def _widen(x: Tensor, rank: int) -> Tensor:
    """Several components are added up in memory, where a half type would round each time."""
    return x if rank == 1 else x.to(real_dtype(x.dtype))


def _as_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # `to` takes a microsecond to do nothing


def _channels_as_samples(x: Tensor, channels: int) -> Tensor:
    x = x.contiguous() if is_channels_last(x) else x
    return x.reshape(x.shape[0] * x.shape[1] // channels, channels, *x.shape[2:])
