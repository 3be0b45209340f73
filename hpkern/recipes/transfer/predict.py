"""A finished run's models, for `hpkern explain`."""

from pathlib import Path

from hpkern.models.backbones import Classifier, Normalize
from hpkern.recipes.classification.predictor import Predictor
from hpkern.recipes.runner import check_model, load_run
from hpkern.recipes.transfer.settings import Settings

_KERAS_MEAN = (123.68, 116.779, 103.939)


def normalizer(settings: Settings, backbone: str) -> Normalize:
    if settings.normalization == "unscaled":
        return Normalize([level / 255 for level in _KERAS_MEAN], [1 / 255] * 3)
    return Normalize.of(backbone)


def load(folder: Path, model: str | None) -> Predictor:
    """`model` is BACKBONE/START/splitN; by default, the first split of the arm in the gallery."""
    run = load_run(folder, Settings)
    arms = run.results["arms"]
    trials = {each["model"]: (arm, each) for arm in arms.values() for each in arm["splits"]}
    model = model or arms[run.results["featured"]]["splits"][0]["model"]
    check_model(model, trials)
    arm, trial = trials[model]
    classes = trial["scores"]["classes"]
    network = Classifier(arm["backbone"], len(classes), pretrained=False)
    network.load_state_dict(run.weights(trial["training"]))
    normalize = normalizer(run.settings, arm["backbone"])
    return Predictor(model, classes, run.settings.size, normalize, network)
