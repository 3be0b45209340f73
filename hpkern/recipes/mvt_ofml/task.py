"""How an MVT-OFML network is trained, and what is read from it in a test."""

import math
from typing import Any

import torch
from torch import Tensor

from hpkern.models.backbones import Normalize
from hpkern.models.mutual_learning import mutual_losses
from hpkern.models.mvt_ofml import MvtOfml
from hpkern.recipes.classification.task import ClassificationTask
from hpkern.recipes.mvt_ofml.settings import Settings


class MutualTask(ClassificationTask):
    network: MvtOfml

    def __init__(self, network: MvtOfml, settings: Settings) -> None:
        normalize = Normalize.of(settings.backbone)
        super().__init__(network, normalize, settings.augment, settings.accelerate)
        self.settings, self.judged_term = settings, network.output

    def training_step(self, batch: Any) -> Tensor:
        images, labels = batch
        logits, _ = self.network.heads(self.inputs(images))
        settings = self.settings
        terms = mutual_losses(logits, labels, settings.temperature, settings.ensemble_weight)
        self.log(**terms)
        return torch.stack(list(terms.values())).sum()

    def optimizer(self) -> torch.optim.Optimizer:
        weights, rate, decay = (
            self.network.parameters(),
            self.settings.learning_rate,
            self.settings.weight_decay,
        )
        if self.settings.protocol == "paper":
            return torch.optim.Adam(weights, rate, (0.8, 0.999), weight_decay=decay, fused=True)
        return torch.optim.AdamW(weights, rate, weight_decay=decay, fused=True)

    def lr_factor(self, step: int) -> float:
        if self.settings.protocol == "paper":
            return 1.0
        # As a share of the steps, so that a capped training runs through the whole schedule.
        warmup = int(self.steps * min(self.settings.warmup_epochs / self.settings.epochs, 0.5))
        if step < warmup:
            return (step + 1) / warmup
        return (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2

    def test_step(self, batch: Any) -> list[dict[str, Tensor]]:
        """For each image, every head's logits and the prediction's "features"."""
        logits, features = self.network.heads(self.inputs(batch[0]))
        columns = {**logits, "features": features}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def maps_step(self, batch: Any) -> Tensor:
        """(N, K, maps, h, w): the prediction's, then with a fusion head each branch's part."""
        inputs = self.inputs(batch[0])
        if self.network.output != "fusion":
            return self.network.maps(inputs)[1][:, :, None]
        _, first, second = self.network.fusion_maps(inputs, aligned=True)
        return torch.stack([first + second, first, second], 2)
