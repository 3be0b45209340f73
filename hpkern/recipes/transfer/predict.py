"""A finished run's models, for `hpkern explain`."""

from pathlib import Path

from pydantic import BaseModel

from hpkern.models.backbones import Classifier, Normalize
from hpkern.nn.acceleration.accelerate import accelerate
from hpkern.recipes.classification.predictor import ClassifierResults, Predictor
from hpkern.recipes.runner import check_model, load_run
from hpkern.recipes.transfer.settings import Settings

_KERAS_MEAN = (123.68, 116.779, 103.939)


def normalizer(settings: Settings, backbone: str) -> Normalize:
    if settings.normalization == "unscaled":
        return Normalize([level / 255 for level in _KERAS_MEAN], [1 / 255] * 3)
    return Normalize.of(backbone)


class _Trial(BaseModel):
    model: str
    training: str


class _Arm(BaseModel):
    backbone: str
    splits: list[_Trial]


class _Results(ClassifierResults):
    arms: dict[str, _Arm]
    featured: str


def load(folder: Path, model: str | None) -> Predictor:
    """`model` is BACKBONE/START/splitN; by default, the first split of the arm in the gallery."""
    run = load_run(folder, Settings)
    results = run.results(_Results)
    trials = {each.model: (arm, each) for arm in results.arms.values() for each in arm.splits}
    model = model or f"{results.featured}/split1"
    check_model(model, trials)
    arm, trial = trials[model]
    network = Classifier(arm.backbone, len(results.classes), pretrained=False)
    run.load_weights(network, trial.training)
    if run.settings.accelerate:
        accelerate(network)
    normalize = normalizer(run.settings, arm.backbone)
    return Predictor(
        model,
        results.classes,
        run.settings.size,
        normalize,
        network,
        results.protocol,
        bits=results.data.bits,
    )
