"""What a recipe tells the runner about training one network."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn


class Task(nn.Module):
    """A network with its loss and its optimiser. A batch is whatever the plan's data set gives."""

    step: int
    """How many optimiser steps are done. The runner keeps it up to date."""
    steps: int
    """The length of the training. The runner sets it."""
    judged_term = "loss"
    """The logged term whose curve shows whether the training has converged."""
    chance_loss: float | None = None
    """That term's value for a network that ignores its input, if it is known."""
    chance_error: float | None = None
    """That network's validation error, if it is not `chance_loss`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.logged: dict[str, list[Tensor]] = defaultdict(list)

    def training_step(self, batch: Any) -> Tensor:
        """The loss of a batch."""
        raise NotImplementedError

    def validation_step(self, batch: Any) -> list[dict[str, float]]:
        """Scores for each case of a batch. The lowest mean "error" picks the checkpoint."""
        raise NotImplementedError

    def optimizer(self) -> torch.optim.Optimizer:
        raise NotImplementedError

    def lr_factor(self, step: int) -> float:
        """What multiplies the learning rate at a step, counted from 0."""
        return 1.0

    def after_step(self) -> None:
        """Called after each optimiser step. What it changes is part of that step's checkpoint."""

    def log(self, **terms: Tensor) -> None:
        """Add this step's values to the training curves."""
        for name, value in terms.items():
            self.logged[name].append(value.detach())

    def forward(self, batch: Any) -> Tensor:
        """DistributedDataParallel only follows what happens inside `forward`."""
        return self.training_step(batch)
