"""Training and testing a classifier on batches of (uint8 images, labels)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpkern.data.images.image_set import ImageSet
from hpkern.nn.acceleration.accelerate import accelerate
from hpkern.recipes.classification.settings import Augment
from hpkern.recipes.runner import Plan, Run, Task
from hpkern.stain.groups import augmentation


class ClassificationTask(Task):
    """Cross-entropy, whose mean on the validation images picks the checkpoint.

    Subclasses give `optimizer`. Batches stay uint8 until they are on the device.
    """

    def __init__(
        self, network: nn.Module, normalize: nn.Module, augment: Augment, accelerated: bool
    ) -> None:
        super().__init__(network)
        if accelerated:
            accelerate(network)
        self.normalize = normalize
        self.augment = nn.Identity() if augment == "none" else augmentation(augment)

    def inputs(self, images: Tensor) -> Tensor:
        """What the network takes: augmented in training mode, then normalised."""
        with torch.autocast(images.device.type, enabled=False):
            return self.normalize(self.augment(images) if self.training else images)

    def training_step(self, batch: Any) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self.network(self.inputs(images)), labels)

    def validation_step(self, batch: Any) -> list[dict[str, float]]:
        logits, labels = self.logits(batch), batch[1]
        errors = F.cross_entropy(logits, labels, reduction="none").tolist()
        right = (logits.argmax(1) == labels).float().tolist()
        return [{"error": e, "accuracy": r} for e, r in zip(errors, right, strict=True)]

    def logits(self, batch: Any) -> Tensor:
        """A row for each image."""
        return self.network(self.inputs(batch[0])).float()


def epoch_plan(
    dataset: Any,
    validation: Any,
    epochs: int,
    batch_size: int,
    seed: int,
    patience: int | None = None,
) -> Plan:
    """Whole epochs, each followed by a validation unless that data set is empty."""
    epoch = math.ceil(len(dataset) / batch_size)
    return Plan(
        dataset, epochs * epoch, batch_size, seed, validation or None, epoch, patience=patience
    )


def predict(
    run: Run, task: ClassificationTask, images: ImageSet, indices: Sequence[int], batch_size: int
) -> Tensor:
    """The logits of these images, in order."""
    return torch.stack(run.evaluate(task, images.dataset(indices), task.logits, batch_size))
