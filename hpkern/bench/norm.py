"""Group norm with LeakyReLU, beside PyTorch's layers in eager mode and compiled."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern import functional as HF
from hpkern.bench.harness import Comparison, Contender, on_each_backend, require_close
from hpkern.check.norm import TOLERANCES, features
from hpkern.ops.norm.primitives import KERNELS

_SLOPE = 0.01


def comparisons(
    shape: tuple[int, ...],
    groups: int,
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
    device: str = "cpu",
) -> Iterator[Comparison]:
    """The forward pass, and forward + backward. With a group for each channel, an instance norm."""

    def make_inputs() -> list[Tensor]:
        x = features(*shape, dtype=dtype, channels_last=channels_last).detach().to(device)
        weight, bias = (torch.randn(shape[1], device=device, requires_grad=True) for _ in range(2))
        return [x.requires_grad_(), weight, bias, torch.randn_like(x)]

    def fused(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return HF.group_norm_act(x, groups, weight, bias, negative_slope=_SLOPE)

    def group_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        z = F.group_norm(x, groups, weight.to(x.dtype), bias.to(x.dtype))
        return F.leaky_relu(z, _SLOPE, inplace=True)

    def instance_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.leaky_relu(F.instance_norm(x, weight=weight, bias=bias), _SLOPE, inplace=True)

    @torch.no_grad()
    def check(x: Tensor, weight: Tensor, bias: Tensor, _: Tensor) -> None:
        exact = group_norm(x.double(), weight, bias)
        require_close(fused(x, weight, bias), exact, TOLERANCES[dtype][0])

    peers: dict[str, Callable[..., Tensor]] = {"group_norm": group_norm}
    if groups == shape[1]:
        peers["instance_norm"] = instance_norm
    peers["group_norm, compiled"] = torch.compile(group_norm, dynamic=False)

    size = f"{'×'.join(map(str, shape))}, {groups} groups, {str(dtype).removeprefix('torch.')}"
    size += ", channels-last" if channels_last else ""
    for job, run, volumes in ("forward", _forward, 2), ("forward + backward", _both_passes, 5):
        least_bytes = volumes * math.prod(shape) * dtype.itemsize
        contenders = [
            *on_each_backend(
                KERNELS, "group_norm_act", functools.partial(run, fused), device, least_bytes
            ),
            *(Contender(name, functools.partial(run, peer)) for name, peer in peers.items()),
        ]
        yield Comparison(f"Norm {job}: {size}", make_inputs, check, contenders)


@torch.no_grad()
def _forward(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return function(*inputs[:-1])


def _both_passes(function: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
    *leaves, grad = inputs
    return torch.autograd.grad(function(*leaves), leaves, grad)
