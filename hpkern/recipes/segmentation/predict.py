"""`hpkern segment`."""

import math
from pathlib import Path

from pydantic import BaseModel, Field
from torch import Tensor, nn

from hpkern.data.volumes import Volume
from hpkern.recipes.runner import load_run, trainings_named
from hpkern.recipes.runner.folder import NamedTraining
from hpkern.recipes.segmentation.network import unet
from hpkern.recipes.segmentation.segmenter import Segmenter
from hpkern.recipes.segmentation.settings import Pool, Settings


class _Training(NamedTraining):
    pool: Pool
    validation_dice: float


class _Results(BaseModel):
    segmenter: Segmenter
    trainings: list[_Training] = Field(min_length=1)


class TrainedUNet:
    """A finished run's network: `model`, such as "bpca/seed0", or else the best on validation."""

    def __init__(self, run: Path, model: str | None = None, device: str = "cpu") -> None:
        saved = load_run(run, Settings)
        results = saved.results(_Results)
        named = trainings_named(results.trainings, model)
        training = max(named, key=lambda each: each.validation_dice)
        self.name, self.segmenter = training.name, results.segmenter
        classes = len(self.segmenter.label_ids)
        self.network = unet(classes, saved.settings.width, saved.settings.norm, training.pool)
        saved.load_weights(self.network, self.name)
        self.network.eval().to(device).register_forward_hook(self._require_finite)

    def _require_finite(self, network: nn.Module, inputs: object, scores: Tensor) -> None:
        """Finite weights can still overflow, and NaN would be labelled as background."""
        if not all(map(math.isfinite, scores.aminmax())):
            raise ValueError(f"the network {self.name} gave scores that are not finite")

    def __call__(self, image: Volume) -> Volume:
        """Labels with the training data's ids, in the image's own grid."""
        return self.segmenter.segment(self.network, image)
