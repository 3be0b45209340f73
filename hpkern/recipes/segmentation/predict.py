"""A trained network for new scans: `hpkern segment`, and `hpkern explain` of a segmentation run."""

import math
from pathlib import Path

from pydantic import BaseModel, Field
from torch import Tensor, nn

from hpkern.data.volumes import Volume
from hpkern.data.volumes.case import Case
from hpkern.data.volumes.files import check_not_blank
from hpkern.recipes.runner import load_run, trainings_named
from hpkern.recipes.runner.folder import NamedTraining
from hpkern.recipes.segmentation.familiar import Seen, oddities
from hpkern.recipes.segmentation.network import unet
from hpkern.recipes.segmentation.segmenter import Segmenter
from hpkern.recipes.segmentation.settings import Pool, Settings

_HOW_TO_GO_ON = "Pass --force to go on all the same"


class _Training(NamedTraining):
    pool: Pool
    validation_dice: float


class _Results(BaseModel):
    segmenter: Segmenter
    labels: list[str]
    seen: Seen | None = None
    trainings: list[_Training] = Field(min_length=1)


class TrainedUNet:
    """A finished run's network: `model`, such as "bpca/seed0", or else the best on validation."""

    def __init__(self, run: Path, model: str | None = None, device: str = "cpu") -> None:
        saved = load_run(run, Settings)
        results, settings = saved.results(_Results), saved.settings
        named = trainings_named(results.trainings, model)
        training = max(named, key=lambda each: each.validation_dice)
        self.name, self.segmenter, self._seen = training.name, results.segmenter, results.seen
        self.run, self.label_names = run, results.labels
        self.channel_names = [channel.name for channel in self.segmenter.channels]
        classes, channels = len(self.segmenter.label_ids), len(self.channel_names)
        self.network = unet(
            classes, settings.width, settings.norm, training.pool, channels, settings.accelerate
        )
        saved.load_weights(self.network, self.name)
        self.network.eval().to(device)
        for last_layer in "upcat_1", "final_conv":  # the segmenter may call them apart
            self.network.get_submodule(last_layer).register_forward_hook(self._require_finite)

    def read(self, case: Case, force: bool = False) -> Volume:
        """The image of a case. One that is blank or unlike the training data needs `force`."""
        image = case.read_image()
        if len(image.channels) != len(self.channel_names):
            raise ValueError(
                f"the network takes the channels {self.channel_names}, but {case.image} gives "
                f"{len(image.channels)}. Several come as one 4D file, as files that end in _0000, "
                "_0001 and so on, or as the columns of a CSV file"
            )
        if force:
            return image
        try:
            check_not_blank(case.image, image)
        except ValueError as error:
            raise ValueError(f"{error}. {_HOW_TO_GO_ON}") from None
        if odd := "; ".join(oddities(image, self.segmenter, self._seen)):
            raise ValueError(f"{case.image} is unlike the training data: {odd}. {_HOW_TO_GO_ON}")
        return image

    def __call__(self, image: Volume) -> Volume:
        """Labels with the training data's ids, in the image's own grid."""
        return self.segmenter.segment(self.network, image)

    def _require_finite(self, layer: nn.Module, inputs: object, scores: Tensor) -> None:
        """Finite weights can still overflow, and NaN would be labelled as background."""
        if not all(map(math.isfinite, scores.detach().aminmax())):
            raise ValueError(f"the network {self.name} gave scores that are not finite")
