"""A finished audit's classifiers, for `hpkern explain`."""

from pathlib import Path

from torch import nn

from hpkern.models.backbones import Classifier, Normalize
from hpkern.recipes.cam_audit.fold import Fold
from hpkern.recipes.cam_audit.probes import ProbeEnsemble, Trunk
from hpkern.recipes.cam_audit.settings import Settings
from hpkern.recipes.classification.predictor import ClassifierResults, Predictor
from hpkern.recipes.runner import check_model, load_run

TRUNK, HEADS = "backbone", "heads"


class _Results(ClassifierResults):
    folds: list[object]
    """Data with a split of their own give one, whatever the settings say."""


def load(folder: Path, model: str | None) -> Predictor:
    """`fold1`, `fold2` and so on, as they were scored; by default `mean`, their average."""
    saved = load_run(folder, Settings)
    results = saved.results(_Results)
    settings, classes = saved.settings, results.classes
    names = [f"fold{number + 1}" for number in range(len(results.folds))]
    model = model or "mean"
    check_model(model, ["mean", *names])
    classifier = Classifier(settings.backbone, len(classes), pretrained=False)
    trunk = Trunk(classifier, settings.last_convolution)
    saved.load_weights(trunk, TRUNK)
    folds = {name: Fold(trunk, settings) for name in names}
    saved.load_weights(nn.ModuleList(folds.values()), HEADS)
    probes = [fold.for_scores.probe for name, fold in folds.items() if model in ("mean", name)]
    normalize, network = Normalize.of(settings.backbone), ProbeEnsemble(trunk, probes)
    return Predictor(
        model,
        classes,
        settings.size,
        normalize,
        network,
        results.protocol,
        ProbeEnsemble.maps,
        results.data.bits,
    )
