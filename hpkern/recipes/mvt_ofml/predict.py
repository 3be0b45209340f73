"""A run's model, for `hpkern explain`."""

from pathlib import Path

from hpkern.models.backbones import Normalize
from hpkern.models.mvt_ofml import MvtOfml
from hpkern.recipes.classification.predictor import Predictor
from hpkern.recipes.mvt_ofml.network import create_network, create_resnet
from hpkern.recipes.mvt_ofml.settings import Settings
from hpkern.recipes.runner import check_model, load_run


def load(folder: Path, model: str | None = None) -> Predictor:
    """By default the model with the lowest validation error or, without validation, the last."""
    saved = load_run(folder, Settings)
    settings, variants = saved.settings, saved.settings.variants()
    name = model or saved.results["chosen"]
    check_model(name, saved.results["models"])
    classes = [each["name"] for each in saved.results["data"]["classes"]]
    resnet = create_resnet(settings.backbone, pretrained=False)
    network = create_network(settings, variants[name], len(classes), resnet)
    network.load_state_dict(saved.weights(name))
    normalize = Normalize.of(settings.backbone)
    return Predictor(name, classes, settings.size, normalize, network, MvtOfml.maps)
