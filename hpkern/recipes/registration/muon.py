"""Muon (Jordan et al. 2024) for convolution kernels, in one optimiser with Adam for the rest."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5


class MuonWithAdam(torch.optim.Adam):
    """`torch.optim.Muon` takes only matrices, and needs a second optimiser beside it.

    Each of `kernels`, as a matrix of one row per output channel, moves along its Nesterov momentum
    with every singular value brought close to `kernel_lr`.
    """

    def __init__(
        self, kernels: Iterable[Tensor], others: Iterable[Tensor], kernel_lr: float, lr: float
    ) -> None:
        super().__init__(kernels, kernel_lr)
        self.add_param_group({"params": list(others), "lr": lr})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        group = self.param_groups[0]
        decay = group["betas"][0]
        with torch.no_grad():
            for kernel in group["params"]:
                if kernel.grad is None:
                    continue
                state = self.state[kernel]
                if not state:  # Adam looks for a step count when it loads a checkpoint
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(kernel))
                direction = kernel.grad.lerp(state["momentum"].lerp_(kernel.grad, 1 - decay), decay)
                kernel.sub_(
                    _orthogonalised(direction.flatten(1)).view_as(kernel), alpha=group["lr"]
                )
                kernel.grad = None  # so that Adam passes over it
        super().step()
        return loss


def _orthogonalised(matrix: Tensor) -> Tensor:
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(
            gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix
