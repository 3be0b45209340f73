"""What one registration network is trained on, and how its pairs are scored."""

import math
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern.metrics import jacobian, overlap
from hpkern.models.registration_losses import diffusion, label_loss
from hpkern.models.voxelmorph import VoxelMorph
from hpkern.ops.spatial.functional import local_ncc, warp
from hpkern.recipes.registration.data import Data
from hpkern.recipes.registration.muon import MuonWithAdam
from hpkern.recipes.registration.pairs import Pair
from hpkern.recipes.registration.settings import Settings
from hpkern.recipes.registration.trained import build_network
from hpkern.recipes.runner import Task

_MUON_RATE = 20  # times Adam's
_WARM_UP = 0.05  # of the steps
_MIN_WARM_UP = 20  # steps; a first one at the full rate can throw the image out of its box
_DECAY_POWER = 0.9
_PICTURED_PAIRS = 3


class Registration(Task):
    """Validation and test batches are single pairs, each with its index."""

    network: VoxelMorph

    def __init__(self, settings: Settings, data: Data, variant: str, steps_per_epoch: int) -> None:
        super().__init__(build_network(settings, variant))
        self.settings, self.steps_per_epoch = settings, steps_per_epoch
        self.classes, self.spacing = range(1, len(data.labels) + 1), data.placement.spacing

    def training_step(self, pair: Pair) -> Tensor:
        settings = self.settings
        velocity = self.network.velocity(pair.moving, pair.fixed).float()
        field = self.network.displacement(velocity, pair.fixed.shape[2:])
        image, roughness = self._dissimilarity(pair, field), diffusion(velocity)
        self.log(image=image, diffusion=roughness)
        loss = image + settings.diffusion_weight * roughness
        if not settings.label_weight:
            return loss
        labels = label_loss(pair.moving_classes, pair.fixed_classes, field)
        self.log(labels=labels)
        return loss + settings.label_weight * labels

    def optimizer(self) -> torch.optim.Optimizer:
        rate = self.settings.learning_rate
        if self.settings.optimizer == "amsgrad":
            return torch.optim.Adam(self.parameters(), rate, amsgrad=True)
        kernels = [layer.weight for layer in self.network.hidden_layers()]
        others = [each for each in self.parameters() if all(each is not k for k in kernels)]
        return MuonWithAdam(kernels, others, _MUON_RATE * rate, rate)

    def lr_factor(self, step: int) -> float:
        rate, epochs = self.settings.learning_rate, self.settings.epochs
        if epochs:  # as the thesis has it, rounding included
            done = step // self.steps_per_epoch / epochs
            factor = round(rate * (1 - done) ** _DECAY_POWER, 8) / rate
        else:
            factor = (1 - step / self.steps) ** _DECAY_POWER
        if self.settings.optimizer == "muon":
            factor *= min(1, (step + 1) / max(_MIN_WARM_UP, _WARM_UP * self.steps))
        return factor

    def validation_step(self, batch: tuple[Tensor, Pair]) -> list[dict[str, float]]:
        """1 - Dice, or the image loss if there are no labels."""
        pair = batch[1]
        field = self.network(pair.moving, pair.fixed, self.settings.passes)
        if not self.classes:
            return [{"error": self._dissimilarity(pair, field).item()}]
        warped = warp(pair.moving_classes, field, mode="nearest")
        dice = overlap.dice(warped, pair.fixed_classes, self._shared(pair))
        return [{"error": 1 - sum(dice) / max(len(dice), 1)}]

    def test_step(self, batch: tuple[Tensor, Pair]) -> list[dict[str, Any]]:
        index, pair = batch
        begin = self._clock()
        field = self.network(pair.moving, pair.fixed, self.settings.passes)
        return [{"seconds": self._clock() - begin, **self._scores(int(index), pair, field)}]

    def unregistered_step(self, batch: tuple[Tensor, Pair]) -> list[dict[str, Any]]:
        index, pair = batch
        field = pair.fixed.new_zeros(1, 3, *pair.fixed.shape[2:])
        return [{"seconds": math.nan, **self._scores(int(index), pair, field)}]

    def _scores(self, index: int, pair: Pair, field: Tensor) -> dict[str, Any]:
        """As in Learn2Reg, a label that either case lacks is skipped: its scores are NaN."""
        image = warp(pair.moving, field, self.settings.padding)
        classes, shared = warp(pair.moving_classes, field, mode="nearest"), self._shared(pair)
        maps = classes[0, 0], pair.fixed_classes[0, 0], shared
        by_label = {"dice": overlap.dice(*maps), "hd95": overlap.hd95(*maps, self.spacing)}
        for name, values in by_label.items():
            known = dict(zip(shared, values, strict=True))
            by_label[name] = [known.get(each, math.nan) for each in self.classes]
        determinants = jacobian.determinant(field[0])
        return {
            **by_label,
            "ncc": -local_ncc(image, pair.fixed, self.settings.window).item(),
            "folding": jacobian.folding(determinants),
            "sdlogj": jacobian.sd_log_jacobian(determinants),
            "slices": _slices(pair, image, classes, field) if index < _PICTURED_PAIRS else None,
        }

    def _dissimilarity(self, pair: Pair, field: Tensor) -> Tensor:
        warped = warp(pair.moving, field, self.settings.padding)
        if self.settings.similarity == "mse":
            return F.mse_loss(warped, pair.fixed)
        return local_ncc(warped, pair.fixed, self.settings.window)

    def _shared(self, pair: Pair) -> list[int]:
        counts = [
            each.flatten().bincount(minlength=len(self.classes) + 1).tolist()
            for each in (pair.moving_classes, pair.fixed_classes)
        ]
        return [each for each in self.classes if counts[0][each] and counts[1][each]]

    def _clock(self) -> float:
        if self.network.head.weight.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()


def _slices(pair: Pair, image: Tensor, classes: Tensor, field: Tensor) -> dict[str, Any]:
    """The sagittal slice with most of the fixed labels. A thin slab is cut along its face."""
    shape = pair.fixed.shape[2:]
    across = shape.index(min(shape)) if 2 * min(shape) < shape[0] else 0
    within = [axis for axis in range(3) if axis != across]
    labelled = (pair.fixed_classes[0, 0] > 0).sum(within)
    place = int(labelled.argmax()) if labelled.any() else shape[across] // 2
    volumes = {
        "fixed": pair.fixed[0, 0],
        "fixed_classes": pair.fixed_classes[0, 0],
        "warped": image[0, 0],
        "warped_classes": classes[0, 0],
        "right": field[0, within[0]],
        "up": field[0, within[1]],
    }
    slices = {name: each.select(across, place).T.clone() for name, each in volumes.items()}
    return {**slices, "axes": within}
