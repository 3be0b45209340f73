"""Convolution's cases: each filter and layout, on sizes that leave partial tiles and vectors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpkern.check.case import Case
from hpkern.ops.conv.functional import Options, convolution
from hpkern.ops.conv.primitives import KERNELS

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def conv_case(
    name: str,
    shape: Sequence[int],
    outputs: int,
    kernel: Sequence[int],
    stride: Sequence[int] | None = None,
    padding: Sequence[int] | None = None,
    *,
    output_padding: Sequence[int] | None = None,
    channels_last: bool = False,
    dtype: torch.dtype = torch.float32,
    offset: float = 0.0,
) -> Case:
    """With `output_padding` the convolution is transposed."""
    ones, zeros, transposed = (1,) * len(kernel), (0,) * len(kernel), output_padding is not None
    margins = tuple(padding or [(size - 1) // 2 for size in kernel])
    options = Options(
        tuple(stride or ones), margins, ones, transposed, tuple(output_padding or zeros), 1
    )
    channels = (shape[1], outputs) if transposed else (outputs, shape[1])

    def make_inputs() -> list[Tensor]:
        x = torch.randn(*shape) + offset
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
        weight = torch.randn(*channels, *kernel) / shape[1] ** 0.5
        return [each.to(dtype).requires_grad_() for each in (x, weight, torch.randn(outputs))]

    def function(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return convolution(x, weight, bias, options)

    name = f"conv/{name} channels-last" if channels_last else f"conv/{name}"
    return Case(name, make_inputs, function, TOLERANCES[dtype], TOLERANCES[dtype], kernels=KERNELS)


_VOLUME, _CUBE, _HALVING = (2, 19, 5, 6, 9), (3, 3, 3), (2, 2, 2)

CASES = [
    *(
        case
        for last in (False, True)
        for case in (
            conv_case("3x3x3", _VOLUME, 37, _CUBE, channels_last=last),
            conv_case("2D 3x3, two strips", (1, 5, 12, 84), 9, (3, 3), channels_last=last),
            conv_case("3x3x3 at stride 2", _VOLUME, 8, _CUBE, _HALVING, channels_last=last),
        )
    ),
    conv_case("3x3x3, several blocks, offset 1000", (1, 4, 17, 24, 24), 3, _CUBE, offset=1000),
    conv_case("3x3x3, many channels, no padding", (1, 70, 4, 5, 6), 20, _CUBE, padding=(0, 0, 0)),
    conv_case("3x3x3 bfloat16", _VOLUME, 8, _CUBE, dtype=torch.bfloat16),
    conv_case("1x3x3 float16", _VOLUME, 8, (1, 3, 3), dtype=torch.float16),
    conv_case("1x1x1", _VOLUME, 3, (1, 1, 1)),
    conv_case("5x5x5", (1, 3, 5, 6, 7), 9, (5, 5, 5)),
    conv_case("transposed 2x2x2", _VOLUME, 5, _HALVING, _HALVING, output_padding=(0, 0, 0)),
    conv_case("transposed 3x3x3", _VOLUME, 5, _CUBE, (1, 2, 2), output_padding=(0, 1, 1)),
]
