"""Block PCA's cases: each kind of strip, element type and window, in each mode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpkern import functional as HF
from hpkern.check.case import Case
from hpkern.nn.pooling import BPCAPool3d
from hpkern.ops.bpca.primitives import KERNELS

# Of outputs and gradients. A half type may be one unit in the last place off, at each rounding.
TOLERANCES = {
    torch.float64: (1e-12, 1e-10),
    torch.float32: (1e-5, 1e-4),
    torch.float16: (2**-10, 2**-9),
    torch.bfloat16: (2**-7, 2**-6),
}


def smooth(*shape: int, dtype: torch.dtype = torch.float32, channels_last: bool = False) -> Tensor:
    """Random (N, C, D, H, W) features, correlated in space so that eigenvalues lie well apart."""
    x = torch.randn(shape, dtype=torch.float64)
    for dim, correlation in ((2, 0.45), (3, 0.6), (4, 0.8)):
        x = x + correlation * x.roll(1, dim)
    x = x + 0.5 * torch.randn(*shape[:2], 1, 1, 1) + 1
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    return x.to(dtype).contiguous(memory_format=layout).requires_grad_()


def _pool_and_unpool(x: Tensor, kernel_size: Any = 2, **options: Any) -> tuple[Tensor, ...]:
    y, basis = HF.bpca_pool3d(x, kernel_size, return_basis=True, **options)
    window = {name: options[name] for name in ("stride", "padding") if name in options}
    return y, *basis, HF.bpca_unpool3d(y, basis, kernel_size, output_size=x.shape, **window)


def _run_twice(x: Tensor, kernel_size: Any = 2) -> tuple[Tensor, ...]:
    with x.device:
        layer = BPCAPool3d(kernel_size, track_running_stats=True)
    layer(x[:1].detach())
    return layer(x), layer.eval()(x.detach()), layer.running_mean, layer.running_cov


def _case(
    name: str,
    function: Callable[..., Any],
    shape: tuple[int, ...],
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
    tuned: bool = False,
) -> Case:
    def make_inputs() -> list[Tensor]:
        return [smooth(*shape, dtype=dtype, channels_last=channels_last)]

    name = f"bpca/{name} {str(dtype).removeprefix('torch.')}"
    if channels_last:
        name += " channels-last"
    return Case(name, make_inputs, function, *TOLERANCES[dtype], tuned, kernels=KERNELS)


_ROUND, _ODD = (2, 8, 6, 8, 24), (2, 3, 7, 9, 11)

CASES = [
    *(
        _case(name, function, _ROUND, dtype, channels_last, tuned=True)
        for name, function in (("pool and unpool", _pool_and_unpool), ("running", _run_twice))
        for dtype in (torch.float32, torch.bfloat16)
        for channels_last in (False, True)
    ),
    _case(
        "1x2x2", partial(_pool_and_unpool, kernel_size=(1, 2, 2)), _ROUND, torch.float16, tuned=True
    ),
    _case("odd sizes", _pool_and_unpool, _ODD, tuned=True),
    _case("odd sizes", _pool_and_unpool, _ODD, torch.float64),
    _case("several chunks", partial(HF.bpca_pool3d, scope="batch"), (2, 9, 12, 20, 18)),
    _case("a slice", lambda x: HF.bpca_pool3d(x[:, 1:, :, 1:, ::2]), _ROUND),
    _case("channel scope", partial(HF.bpca_pool3d, scope="channel"), (1, 3, 8, 12, 16)),
    _case("two components", partial(_pool_and_unpool, n_components=2), _ROUND),
    _case(
        "overlapping 3x3x3",
        partial(_pool_and_unpool, kernel_size=3, stride=2, padding=1),
        (1, *_ODD[1:]),
    ),
    _case(
        "overlapping 2x2x2",
        partial(HF.bpca_pool3d, stride=1, padding=1),
        (2, 24, 2, 3, 3),
        torch.bfloat16,
        channels_last=True,
    ),
    _case("running 1x3x3", partial(_run_twice, kernel_size=(1, 3, 3)), _ODD),
]
