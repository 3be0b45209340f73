"""BPCA's primitives one by one, to show how near each is to the memory limit."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hpkern.bench.harness import Contender
from hpkern.ops.bpca import algebra, operators
from hpkern.ops.bpca.layout import layout_of
from hpkern.ops.bpca.primitives import KERNELS

# How many tensors of the input's size, and of the output's, each one reads or writes.
_TRAFFIC = {
    "moments": (1, 0),
    "solve": (0, 0),
    "project": (1, 1),
    "correlate": (1, 1),
    "solve_backward": (0, 0),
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
        for backend in KERNELS.available(torch.device(device))
        for name, (inputs, outputs) in _TRAFFIC.items()
    ]


def _prepare(
    name: str, kernel: Sequence[int], backend: str, x: Tensor, grad: Tensor
) -> list[Callable[[], None]]:
    x, layout = x.detach(), layout_of(x, kernel, 1)
    y, mean, components, spectrum = operators.pool(x, kernel, False, 1, True, backend)
    moments = layout.empty_sums(x, algebra.moment_entries(layout.taps), backend)
    sums = layout.empty_sums(x, 2 * layout.taps + 1, backend)
    y, g = layout.scores(y, 0), layout.scores(grad, 0)
    x, out = layout.blocks(x, backend), layout.blocks(layout.empty_volume(x), backend)
    eigvec_grad, offset, count = (
        torch.empty_like(mean),
        torch.empty_like(mean),
        layout.blocks_per_sample,
    )

    kernels = KERNELS.primitives(backend)
    solver, call = operators.solver_for(backend, layout.taps), functools.partial
    calls = {
        "moments": call(kernels.moments, x, moments, False, None, None, None, 0),
        "solve": call(solver.solve, moments, mean, components, spectrum),
        "project": call(kernels.project, x, y, mean, components, 0),
        "correlate": call(kernels.correlate, x, g, sums, None, mean, None, 0),
        "solve_backward": call(
            solver.solve_backward, sums, spectrum, 0, count, None, None, eigvec_grad, offset
        ),
        "expand": call(kernels.expand, out, g, components, 0, offset, x, mean, eigvec_grad),
        "moments, projecting": call(kernels.moments, x, moments, False, y, mean, components, 0),
        "expand, without x": call(kernels.expand, out, g, components, 0, None, None, None, None),
    }
    for earlier in (
        "moments",
        "correlate",
        "solve_backward",
    ):  # so that every argument holds real values
        calls[earlier]()
    return [calls[name]]
