"""All folds' probes, trained side by side as one module, each keeping its own best epoch."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpkern.data.splits import Split
from hpkern.recipes.cam_audit.fold import Fold
from hpkern.recipes.cam_audit.settings import Settings
from hpkern.recipes.runner import Plan, Task


class FoldsTask(Task):
    """An item is a slot, which holds one training image for each fold.

    Folds with fewer images leave some slots empty, so that an epoch shows every fold each of its
    images once, in the same number of steps.
    """

    labels: Tensor
    slots: Tensor
    weights: Tensor

    def __init__(
        self,
        folds: Sequence[Fold],
        splits: Sequence[Split],
        labels: Sequence[int],
        inputs: Callable[[Tensor], Tensor],
        eval_batch_size: int,
        settings: Settings,
    ) -> None:
        """`inputs` gives what the probes take, for the keys of `Features`."""
        super().__init__(nn.ModuleList(folds))
        self.folds, self.splits, self.settings = list(folds), splits, settings
        self.inputs, self.eval_batch_size = inputs, eval_batch_size
        largest = max(len(split.train) for split in splits)
        self.epoch_steps = math.ceil(largest / settings.batch_size)
        count = self.epoch_steps * settings.batch_size
        slots, weights = torch.empty(len(folds), count).long(), torch.zeros(len(folds), count)
        for fold, split in enumerate(splits):
            slots[fold] = torch.tensor(split.train)[torch.arange(count) % len(split.train)]
            weights[fold, : len(split.train)] = count / len(split.train)
        for name, values in (
            ("labels", torch.tensor(labels)),
            ("slots", slots),
            ("weights", weights),
        ):
            self.register_buffer(name, values, persistent=False)

    def plan(self) -> Plan:
        settings = self.settings
        slots = range(self.slots.shape[1])
        return Plan(slots, settings.epochs * self.epoch_steps, settings.batch_size, settings.seed)

    def optimizer(self) -> torch.optim.Optimizer:
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        return torch.optim.Adam(trained, self.settings.learning_rate, fused=True)

    def training_step(self, slots: Tensor) -> Tensor:
        indices = keys = self.slots[:, slots]
        if copies := self.settings.augmented_copies:
            epoch = self.step // self.epoch_steps
            keys = indices + len(self.labels) * (1 + (epoch + indices) % copies)
        inputs = self.inputs(keys.flatten()).unflatten(0, keys.shape)
        with torch.autocast(slots.device.type, enabled=False):
            logits = [fold.probe(own) for fold, own in zip(self.folds, inputs, strict=True)]
        losses = F.cross_entropy(torch.stack(logits, 2), self.labels[indices].T, reduction="none")
        return (losses * self.weights[:, slots].T).mean()

    def after_step(self) -> None:
        if self.step % self.epoch_steps == 0 or self.step == self.steps:
            self._end_epoch(math.ceil(self.step / self.epoch_steps))

    @torch.no_grad()
    def _end_epoch(self, epoch: int) -> None:
        indices = torch.arange(len(self.labels), device=self.labels.device)
        batches = indices.split(self.eval_batch_size)
        logits = [
            torch.stack([fold.probe(inputs) for fold in self.folds])
            for inputs in map(self.inputs, batches)
        ]
        for fold, split, own in zip(self.folds, self.splits, torch.cat(logits, 1), strict=True):
            fold.end_epoch(epoch, own, self.labels, split)
