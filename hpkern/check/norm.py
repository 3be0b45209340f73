"""The norm's cases: each layout, element type and activation, and volumes of several chunks."""

import torch
from torch import Tensor

from hpkern import functional as HF
from hpkern.check.case import Case
from hpkern.ops.norm import functional as steps
from hpkern.ops.norm.primitives import KERNELS

# Of outputs and gradients. A half type is rounded once.
TOLERANCES = {
    torch.float64: (1e-13, 1e-12),
    torch.float32: (1e-6, 1e-5),
    torch.float16: (2**-11, 2**-11),
    torch.bfloat16: (2**-8, 2**-8),
}


def features(
    *shape: int, dtype: torch.dtype = torch.float32, channels_last: bool = False, offset: float = 0
) -> Tensor:
    """Random (N, C, ...) values, with another mean and spread in each channel."""
    per_channel = *shape[:2], *[1] * (len(shape) - 2)
    x = torch.randn(shape) * (0.5 + torch.rand(per_channel)) + torch.randn(per_channel) + offset
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    return x.to(dtype).requires_grad_()


def _case(
    name: str,
    shape: tuple[int, ...],
    groups: int,
    slope: float | tuple[int],
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
    offset: float = 0,
    tuned: bool = False,
) -> Case:
    """`slope` is a number, or the shape of PReLU's weight."""

    def make_inputs() -> list[Tensor]:
        x = features(*shape, dtype=dtype, channels_last=channels_last, offset=offset)
        sizes = [shape[1], shape[1], *slope] if isinstance(slope, tuple) else [shape[1]] * 2
        return [x, *(torch.randn(size, dtype=dtype, requires_grad=True) for size in sizes)]

    def normalize(x: Tensor, weight: Tensor, bias: Tensor, *slopes: Tensor) -> Tensor:
        activation = slopes[0] if isinstance(slope, tuple) else slope
        return HF.group_norm_act(x, groups, weight, bias, negative_slope=activation)

    name = f"norm/{name} {str(dtype).removeprefix('torch.')}"
    if channels_last:
        name += " channels-last"
    return Case(name, make_inputs, normalize, *TOLERANCES[dtype], tuned, kernels=KERNELS)


def _slices(x: Tensor) -> tuple[Tensor, Tensor]:
    """Without parameters; the input, the gradient and `apply`'s output are slices of channels."""
    y, mean, rstd = steps.forward(x[:, 1:], 2, negative_slope=0.2)
    again = torch.zeros_like(x)
    steps.apply(x[:, 1:], mean, rstd, None, None, 0.2, again[:, :-1])
    return torch.cat([x, y], 1), again


def _slices_case(name: str, channels_last: bool) -> Case:
    def make_inputs() -> list[Tensor]:
        return [features(2, 7, 5, 6, channels_last=channels_last)]

    return Case(f"norm/{name}", make_inputs, _slices, *TOLERANCES[torch.float32], kernels=KERNELS)


_ROUND, _ODD = (2, 16, 4, 8, 8), (2, 15, 3, 5, 7)

CASES = [
    *(
        case
        for last in (False, True)
        for case in (
            _case("instance, leaky", _ROUND, 16, 0.01, torch.float32, last, tuned=True),
            _case("groups, ReLU", _ROUND, 4, 0.0, torch.bfloat16, last, tuned=True),
            _case("odd sizes, PReLU", _ODD, 3, (15,), torch.float16, last),
            _case("one group, one PReLU slope", _ODD[:3], 1, (1,), torch.float64, last),
            _case("several chunks, offset", (1, 3, 131, 133), 1, 1.0, torch.float32, last, 1e4),
        )
    ),
    _slices_case("slices", False),
    _slices_case("slices channels-last", True),
]
