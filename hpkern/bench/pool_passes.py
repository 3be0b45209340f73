"""BPCA's primitives one by one, to show how near each is to the memory limit."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hpkern._runtime import backends
from hpkern.bench.harness import Contender
from hpkern.ops.bpca import algebra, blocks, operators
from hpkern.ops.bpca.tiling import is_channels_last

# How many tensors of the input's size, and of the output's, each one reads or writes.
_TRAFFIC = {
    "moments": (1, 0),
    "solve": (0, 0),
    "project": (1, 1),
    "correlate": (1, 1),
    "adjoint": (0, 0),
    "expand": (2, 1),
    "moments, projecting": (1, 1),
    "expand, without x": (1, 1),
}


def contenders(kernel: Sequence[int], device: str, x_bytes: int, y_bytes: int) -> list[Contender]:
    """Each takes an input and its output's gradient."""
    return [
        Contender(
            f"{name} ({backend})",
            lambda call: call(),
            inputs * x_bytes + outputs * y_bytes or None,
            functools.partial(_prepare, name, kernel, backend),
            backend,
        )
        for backend in backends.available(torch.device(device))
        for name, (inputs, outputs) in _TRAFFIC.items()
    ]


def _prepare(
    name: str, kernel: Sequence[int], backend: str, x: Tensor, grad: Tensor
) -> list[Callable[[], None]]:
    x, taps, channels_last = x.detach(), math.prod(kernel), is_channels_last(x)
    y, mean, components, spectrum = operators.pool(x, kernel, False, 1, True, backend)
    y, g = (blocks.as_scores(each, 0, 1, channels_last) for each in (y, grad))
    out = blocks.as_blocks(torch.empty_like(x), kernel, channels_last, backend)
    x = blocks.as_blocks(x, kernel, channels_last, backend)
    moments = blocks.empty_sums(y, algebra.moment_entries(taps), backend)
    sums = blocks.empty_sums(y, 2 * taps + 1, backend)
    twist, offset, count = torch.empty_like(mean), torch.empty_like(mean), g[0].numel()

    kernels = backends.kernels(backend, "bpca")
    solver, call = operators.solver_for(kernels, taps), functools.partial
    calls = {
        "moments": call(kernels.moments, x, moments, False, None, None, None, 0),
        "solve": call(solver.solve, moments, mean, components, spectrum),
        "project": call(kernels.project, x, y, mean, components, 0),
        "correlate": call(kernels.correlate, x, g, sums, None, mean, None, 0),
        "adjoint": call(solver.adjoint, sums, spectrum, 0, count, None, None, twist, offset),
        "expand": call(kernels.expand, out, g, components, 0, offset, x, mean, twist),
        "moments, projecting": call(kernels.moments, x, moments, False, y, mean, components, 0),
        "expand, without x": call(kernels.expand, out, g, components, 0, None, None, None, None),
    }
    for earlier in ("moments", "correlate", "adjoint"):  # so that every argument holds real values
        calls[earlier]()
    return [calls[name]]
