"""The public pooling and unpooling functions: their scopes and choice of back end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpkern._runtime import backends
from hpkern._runtime.devices import common_device
from hpkern.ops.bpca import arguments, operators, reference, tiling
from hpkern.ops.bpca.algebra import real_dtype
from hpkern.ops.bpca.arguments import SCOPES, Pooling, Scope, check_options
from hpkern.ops.bpca.tiling import is_channels_last
from hpkern.ops.bpca.window import Axis, Size, Window, pack, parse_window

_MOST_PASSES = 8  # each component is a pass of the kernels; past this, a matrix product is faster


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
) -> Any:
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
    window = parse_window(3, kernel_size, stride, padding, dilation)
    check_options(window, scope, n_components)
    return pool(input, 3, window, ceil_mode, scope, n_components, basis_grad, return_basis, backend)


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
) -> Any:
    """`bpca_pool3d` for images, (N, C, H, W) or (C, H, W)."""
    window = parse_window(2, kernel_size, stride, padding, dilation)
    check_options(window, scope, n_components)
    return pool(input, 2, window, ceil_mode, scope, n_components, basis_grad, return_basis, backend)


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
    window = parse_window(3, kernel_size, stride, padding, dilation)
    return unpool(input, basis, 3, window, output_size, backend)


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
    window = parse_window(2, kernel_size, stride, padding, dilation)
    return unpool(input, basis, 2, window, output_size, backend)


def pool(
    input: Tensor,
    dims: int,
    window: Window,
    ceil_mode: bool,
    scope: Scope,
    rank: int,
    basis_grad: bool,
    return_basis: bool,
    backend: str | None = None,
) -> Any:
    x = arguments.as_volumes(input, dims)
    shape = x.shape
    plan = arguments.plan_pooling(shape, dims, window, ceil_mode)
    batch, channels, counts, block = shape[0], shape[1], plan.counts, plan.kernel[-dims:]
    group_channels = (
        1 if scope == "channel" else channels if scope == "sample" else batch * channels
    )
    if group_channels * counts[0] * counts[1] * counts[2] == 1:
        raise ValueError(
            f"expected more than one block for each basis, but an input of shape "
            f"{tuple(input.shape)} has one with scope={scope!r} and kernel_size={block}"
        )

    backend, channels_last = choose_backend(x, rank, backend), is_channels_last(x)
    x, packed = for_backend(summable(x, rank), window, plan, backend)
    if scope == "channel":
        x = _channels_as_samples(x, 1)
    if backend == "reference":
        y, mean, components = reference.pool(x, packed, scope == "batch", rank, basis_grad)
    else:
        y, mean, components, _ = operators.pool(
            x, packed, scope == "batch", rank, basis_grad, backend
        )
    if scope == "channel":
        y = y.reshape(batch, channels * rank, *counts)

    y = arguments.like_input(y, input, dims, channels_last)
    if not return_basis:
        return y
    groups = (batch, channels)[: SCOPES.index(scope)]
    return y, Basis(mean.view(*groups, *block), components.view(*groups, rank, *block))


def unpool(
    input: Tensor,
    basis: Basis,
    dims: int,
    window: Window,
    output_size: Sequence[int] | None,
    backend: str | None = None,
) -> Tensor:
    y = arguments.as_volumes(input, dims)
    arguments.check_basis(basis)
    (mean, components), shape, real = basis, y.shape, real_dtype(y.dtype)
    common_device(y, mean, components)
    scope, rank, sizes, kernel, packed = arguments.plan_unpooling(
        shape, mean.shape, components.shape, dims, window, output_size, real
    )
    counts, taps = shape[2:], kernel[0] * kernel[1] * kernel[2]
    mean = _as_type(mean.reshape(-1, taps), real)
    components = _as_type(components.reshape(-1, rank, taps), real)

    backend, channels_last = choose_backend(y, rank, backend), is_channels_last(y)
    # A frozen model exports as standard operators, and jit.trace cannot pass sizes to one of ours.
    if torch.jit.is_tracing() or (scope == "batch" and is_exporting()):
        backend = "reference"
    y = _channels_as_samples(y, rank) if scope == "channel" else y
    if packed and backend != "reference" and (len(packed) == 3 or _takes_any_window(y, backend)):
        y = summable(y, rank)
        x = operators.expand(y, mean, components, packed, sizes, is_channels_last(y), backend, True)
    else:
        x = _added_windows(y, mean, components, window, kernel, backend)
        x = tiling.average_windows(x, window, counts, sizes)
    if scope == "channel":
        x = x.reshape(shape[0], shape[1] // rank, *sizes)
    return arguments.like_input(x, input, dims, channels_last)


def _added_windows(
    y: Tensor, mean: Tensor, components: Tensor, window: Window, kernel: Sequence[int], backend: str
) -> Tensor:
    """Each value's block where it lies in the padded volume, with the overlaps added."""
    abut = window[0].tiles and window[1].tiles and window[2].tiles
    y, counts = summable(y, components.shape[1]) if abut else y.to(mean.dtype), y.shape[2:]
    if backend == "reference":
        return tiling.add_windows(reference.unpool(y, mean, components, kernel), window)
    options = is_channels_last(y), backend, False
    if abut or not _takes_any_window(y, backend):
        sizes = [count * size for count, size in zip(counts, kernel, strict=True)]
        x = operators.expand(y, mean, components, kernel, sizes, *options)
        return tiling.add_windows(x, window)
    sizes = [axis.reach(count) for axis, count in zip(window, counts, strict=True)]
    unpadded = tuple([Axis(axis.kernel, axis.stride, 0, axis.dilation) for axis in window])
    return operators.expand(y, mean, components, pack(unpadded, False), sizes, *options)


def is_exporting() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def choose_backend(x: Tensor, rank: int, name: str | None = None) -> str:
    name = backends.requested(x.device, name)
    return "reference" if x.shape[0] == 0 or (name == "auto" and rank > _MOST_PASSES) else name


def for_backend(
    x: Tensor, window: Window, plan: Pooling, backend: str
) -> tuple[Tensor, tuple[int, ...]]:
    """The input and its packed window; or else a copy of its windows side by side, and theirs."""
    if len(plan.packed) == 3 or _takes_any_window(x, backend):
        return x, plan.packed
    return tiling.tile(x, window, plan.counts), plan.kernel


def _takes_any_window(x: Tensor, backend: str) -> bool:
    # An exported graph may be moved to a GPU.
    return x.is_cpu and backend in ("auto", "cpu") and not is_exporting()


def summable(x: Tensor, rank: int) -> Tensor:
    """Components are added up in memory, which a half type would round each time."""
    return x if rank == 1 else x.to(real_dtype(x.dtype))


def _as_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)  # `to` takes a microsecond to do nothing


def _channels_as_samples(x: Tensor, channels: int) -> Tensor:
    x = x.contiguous() if is_channels_last(x) else x
    return x.reshape(x.shape[0] * x.shape[1] // channels, channels, *x.shape[2:])
