"""One fold's probe, and the epochs of it that are kept."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpkern.data.splits import Split
from hpkern.recipes.cam_audit.probes import Probe, Trunk
from hpkern.recipes.cam_audit.settings import Settings
from hpkern.recipes.runner.convergence import Problem, diagnose, guessing_loss

CURVES = ("training_loss", "validation_loss", "test_accuracy")
_TRAINING_LOSS, _VALIDATION_LOSS, _TEST_ACCURACY = range(len(CURVES))


class BestEpoch(nn.Module):
    """A probe as it was in the epoch of the lowest error so far; the earliest, on ties."""

    error: Tensor
    epoch: Tensor

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self.probe = copy.deepcopy(probe).requires_grad_(False)
        self.register_buffer("error", torch.tensor(math.inf))
        self.register_buffer("epoch", torch.tensor(0))

    def update(self, probe: Probe, epoch: int, error: float) -> None:
        if torch.tensor(error) < self.error.cpu():
            self.probe.load_state_dict(probe.state_dict())
            self.error.fill_(error)
            self.epoch.fill_(epoch)


class Fold(nn.Module):
    """One fold's probe, the states of it behind the scores and the maps, and its curves."""

    curves: Tensor

    def __init__(self, trunk: Trunk, settings: Settings) -> None:
        super().__init__()
        self.paper = settings.protocol == "paper"
        self.probe = trunk.new_probe()
        self.for_scores = BestEpoch(self.probe)
        self.for_maps = BestEpoch(self.probe) if self.paper else self.for_scores
        self.register_buffer("curves", torch.full((settings.epochs, len(CURVES)), math.nan))

    def end_epoch(self, epoch: int, logits: Tensor, labels: Tensor, split: Split) -> None:
        """Take the logits and labels of all images. Only the paper protocol looks at the test."""
        losses, point = F.cross_entropy(logits, labels, reduction="none"), self.curves[epoch - 1]
        point[_TRAINING_LOSS] = losses[split.train].mean()
        if self.paper:
            point[_TEST_ACCURACY] = (logits.argmax(1) == labels)[split.test].float().mean()
            self.for_scores.update(self.probe, epoch, float(point[_TRAINING_LOSS]))
            self.for_maps.update(self.probe, epoch, -float(point[_TEST_ACCURACY]))
        elif split.validation:
            point[_VALIDATION_LOSS] = losses[split.validation].mean()
            self.for_scores.update(self.probe, epoch, float(point[_VALIDATION_LOSS]))
        else:
            self.for_scores.update(self.probe, epoch, -epoch)

    def problem(self, labels: Sequence[int], split: Split) -> Problem | None:
        reached = self.curves[~self.curves.isnan().all(1)]  # --max-steps may have cut it short
        losses, errors = (reached[:, each].tolist() for each in (_TRAINING_LOSS, _VALIDATION_LOSS))
        return diagnose(losses, errors, guessing_loss([labels[index] for index in split.train]))
