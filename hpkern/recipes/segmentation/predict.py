"""`hpkern segment`."""

from pathlib import Path

from hpkern.data.volumes import Volume
from hpkern.recipes.runner import load_run
from hpkern.recipes.segmentation.network import unet
from hpkern.recipes.segmentation.segmenter import Segmenter
from hpkern.recipes.segmentation.settings import Settings


class TrainedUNet:
    """A finished run's network: `model`, such as "bpca/seed0", or else the best on validation."""

    def __init__(self, run: Path, model: str | None = None, device: str = "cpu") -> None:
        saved = load_run(run, Settings)
        named = saved.trainings_named(model, "pool")
        training = max(named, key=lambda each: each["validation_dice"])
        self.name: str = training["name"]
        self.segmenter = Segmenter(**saved.results["segmenter"])
        classes = len(self.segmenter.label_ids)
        self.network = unet(classes, saved.settings.width, saved.settings.norm, training["pool"])
        self.network.load_state_dict(saved.weights(self.name))
        self.network.eval().to(device)

    def __call__(self, image: Volume) -> Volume:
        """Labels with the training data's ids, in the image's own grid."""
        return self.segmenter.segment(self.network, image)
