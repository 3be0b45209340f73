"""Muon (Jordan et al. 2024) for convolution kernels, in one optimiser with Adam for the rest."""

from collections.abc import Iterable

import torch
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor

_NEWTON_SCHULZ = [(3.4445, -4.775, 2.0315)]
_ITERATIONS = 5


class MuonWithAdam(torch.optim.Adam):
    """Each of `kernels` moves along its Nesterov momentum, made nearly orthogonal as a matrix.

    `timm.optim.Muon` does the same, but always in bfloat16, which many CPUs only emulate.
    """

    def __init__(
        self, kernels: Iterable[Tensor], others: Iterable[Tensor], kernel_lr: float, lr: float
    ) -> None:
        super().__init__(kernels, kernel_lr)
        self.add_param_group({"params": list(others), "lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        decay = group["betas"][0]
        for kernel in (each for each in group["params"] if each.grad is not None):
            state = self.state[kernel]
            if not state:  # Adam looks for a step count when it loads a checkpoint
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(kernel))
            direction = kernel.grad.lerp(state["momentum"].lerp_(kernel.grad, 1 - decay), decay)
            update = zeropower_via_newtonschulz(
                direction.flatten(1), _ITERATIONS, _NEWTON_SCHULZ, eps=1e-12, dtype=kernel.dtype
            )
            kernel.sub_(update.reshape_as(kernel), alpha=group["lr"])
            kernel.grad = None  # so that Adam passes over it
        super().step()
