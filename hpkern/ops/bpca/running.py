"""Pooling with running statistics: one pass that projects on a stored basis and measures a step."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from hpkern._runtime import backends
from hpkern._runtime.devices import common_device
from hpkern._runtime.library import define_operator, require
from hpkern.ops.bpca import algebra, arguments, function, operators, recall, reference
from hpkern.ops.bpca.tiling import is_channels_last, pad_to_windows
from hpkern.ops.bpca.window import Window, kernel_of


class Statistics(NamedTuple):
    """Float64 tensors (K,), (r, K) and (K, K), and an int64 count, which `pool` updates."""

    mean: Tensor
    components: Tensor
    covariance: Tensor
    steps: Tensor


def pool(
    input: Tensor,
    dims: int,
    window: Window,
    ceil_mode: bool,
    statistics: Statistics,
    training: bool,
    momentum: float,
    sync: bool,
    return_basis: bool,
) -> Any:
    """Project on the basis from before this call; if `training`, move `statistics` as well."""
    x = arguments.as_volumes(input, dims)
    plan = arguments.plan_pooling(x.shape, dims, window, ceil_mode)
    common_device(x, statistics.mean, statistics.components)
    kernel, shapes = plan.kernel, (statistics.mean.shape, statistics.components.shape)
    taps, rank = kernel[0] * kernel[1] * kernel[2], shapes[1][0] if shapes[1] else 0
    if shapes != ((taps,), (rank, taps)) or not rank:
        raise ValueError(
            f"running statistics with mean {tuple(shapes[0])} and components {tuple(shapes[1])} "
            f"do not fit kernel_size={kernel[-dims:]}"
        )
    take_basis = recall.basis_of_step if training else recall.copy_basis
    mean, components = take_basis(
        statistics.mean, statistics.components, algebra.real_dtype(x.dtype)
    )

    if not training and function.is_exporting():
        y = _as_convolution(pad_to_windows(x, window, plan.counts), window, mean[0], components[0])
        y = arguments.like_input(y, input, dims, channels_last=False)
    else:
        backend, channels_last = function.choose_backend(x, rank), is_channels_last(x)
        x, packed = function.for_backend(function.summable(x, rank), window, plan, backend)
        if backend == "reference":
            y = reference.project(x, mean, components, packed)
            moments = reference.moments(x, packed) if training else None
        else:
            y, moments = operators.project(x, mean, components, packed, training, backend)
        if training and moments is not None:
            if sync and dist.is_available() and dist.is_initialized():
                moments = _merge_over_processes(moments, taps)
            update(moments, *statistics, momentum, backend)
        y = arguments.like_input(y, input, dims, channels_last)
    if not return_basis:
        return y
    return y, function.Basis(mean.view(kernel[-dims:]), components.view(-1, *kernel[-dims:]))


def _as_convolution(x: Tensor, window: Window, mean: Tensor, components: Tensor) -> Tensor:
    channels = int(x.shape[1])
    weight = components.view(-1, 1, *kernel_of(window)).repeat(channels, 1, 1, 1, 1)
    bias = -(components * mean).sum(1).repeat(channels)
    stride, dilation = [axis.stride for axis in window], [axis.dilation for axis in window]
    return F.conv3d(x.to(weight.dtype), weight, bias, stride, 0, dilation, channels)


def _merge_over_processes(moments: Tensor, taps: int) -> Tensor:
    of_each = moments.new_zeros(dist.get_world_size(), moments.shape[0])
    of_each[dist.get_rank()] = moments
    dist.all_reduce(of_each)
    return algebra.merge_moments(of_each, taps)


def _update(
    moments: Tensor,
    mean: Tensor,
    components: Tensor,
    covariance: Tensor,
    steps: Tensor,
    momentum: float,
    backend: str,
) -> None:
    if recall.in_backward_pass():
        return
    state = mean, components, covariance, steps
    found = [(each.dtype, each.numel(), each.is_contiguous()) for each in state]
    rank, taps = components.shape
    expected = [(torch.float64, count * taps, True) for count in (1, rank, taps)]
    if found != [*expected, (torch.int64, 1, True)]:
        raise RuntimeError(
            f"running statistics must stay contiguous float64 with an int64 count, got "
            f"{[(each.dtype, tuple(each.shape)) for each in state]}"
        )
    if backend == "reference":
        algebra.update(moments, *state, momentum)
    else:
        solver = operators.solver_for(backends.resolve(backend, moments, *state), taps)
        solver.update(moments.contiguous(), *state, momentum)


def _check_moments(moments: Tensor, mean: Tensor, *_: Any) -> None:
    require(moments, "moments", (algebra.moment_entries(mean.numel()),), torch.float64)


update = define_operator(
    "bpca_update", _update, lambda *_: None, mutates=Statistics._fields, check=_check_moments
)
