"""A run's model, for `hpkern explain`."""

from pathlib import Path

from hpkern.models.backbones import Normalize
from hpkern.models.mvt_ofml import MvtOfml
from hpkern.recipes.classification.predictor import ClassifierResults, Predictor
from hpkern.recipes.mvt_ofml.network import create_network, create_resnet
from hpkern.recipes.mvt_ofml.settings import Settings
from hpkern.recipes.runner import check_model, load_run


class _Results(ClassifierResults):
    chosen: str
    models: dict[str, object]


def load(folder: Path, model: str | None = None) -> Predictor:
    """By default the model with the lowest validation error or, without validation, the last."""
    saved = load_run(folder, Settings)
    settings, variants = saved.settings, saved.settings.variants()
    results = saved.results(_Results)
    name, classes = model or results.chosen, results.classes
    check_model(name, [each for each in variants if each in results.models])
    resnet = create_resnet(settings.backbone, pretrained=False)
    network = create_network(settings, variants[name], len(classes), resnet)
    saved.load_weights(network, name)
    normalize = Normalize.of(settings.backbone)
    return Predictor(
        name,
        classes,
        settings.size,
        normalize,
        network,
        results.protocol,
        MvtOfml.maps,
        results.data.bits,
    )
