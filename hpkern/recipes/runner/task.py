"""What a recipe tells the runner about training one network."""

from collections import defaultdict
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR


class Task(lightning.LightningModule):
    """Subclasses give `training_step`, which returns the loss, and `optimizer`."""

    steps: int
    """The length of the training, set by the runner."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.recorded: dict[str, list[Tensor]] = defaultdict(list)

    def optimizer(self) -> torch.optim.Optimizer:
        raise NotImplementedError

    def rate_factor(self, step: int) -> float:
        """What multiplies the learning rate at a step, counted from 0."""
        return 1.0

    def validation_cases(self, batch: Any) -> list[dict[str, float]]:
        """Scores for each case of a batch. The lowest mean "error" picks the checkpoint."""
        raise NotImplementedError

    def record(self, **terms: Tensor) -> None:
        """Add this step's values to the training curves."""
        for name, value in terms.items():
            self.recorded[name].append(value.detach())

    def configure_optimizers(self) -> Any:
        optimizer = self.optimizer()
        schedule = LambdaLR(optimizer, lambda step: self.rate_factor(step))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]
