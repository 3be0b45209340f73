"""BPCA's primitives one by one, to show how near each is to the memory limit."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hpkern._runtime import backends
from hpkern.bench.harness import Contender
from hpkern.ops.bpca import algebra, blocks, operators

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
    x, cut = x.detach(), blocks.blocking_of(x, kernel, 1)
    y, mean, components, spectrum = operators.pool(x, kernel, False, 1, True, backend)
    moments = cut.empty_sums(x, algebra.moment_entries(cut.taps), backend)
    sums = cut.empty_sums(x, 2 * cut.taps + 1, backend)
    y, g = cut.scores(y, 0), cut.scores(grad, 0)
    x, out = cut.blocks(x, backend), cut.blocks(cut.empty_volume(x), backend)
    twist, offset, count = torch.empty_like(mean), torch.empty_like(mean), cut.per_sample

    kernels = backends.kernels(backend, "bpca")
    solver, call = operators.solver_for(backend, cut.taps), functools.partial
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
