"""A trained classifier, as `hpkern explain` gets it from a run.

A recipe takes part by having a module `predict` with
`load(folder: Path, model: str | None) -> Predictor`, which downloads nothing. `model` is the user's
choice among the run's models; `check_model` checks it.
"""

import importlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hpkern.models.backbones import Classifier
from hpkern.recipes.runner.folder import RESULTS, read_json, recipe_of

RECIPES = ("cam-audit", "transfer", "mvt-ofml")


@dataclass(frozen=True)
class Predictor:
    """
    Attributes:
        model: Which of the run's models this is.
        size: The side of the images that it was trained on.
        normalize: Turns uint8 images into the network's inputs.
        maps: Takes the network and its inputs; gives logits (N, K) and signed maps (N, K, h, w).
        protocol: The run's, in a few words. `load_predictor` fills it in.
    """

    model: str
    classes: Sequence[str]
    size: int
    normalize: nn.Module
    network: nn.Module
    maps: Callable[[Any, Tensor], tuple[Tensor, Tensor]] = Classifier.maps
    protocol: str = ""

    def __str__(self) -> str:
        return f"{self.model} ({self.protocol})"

    @torch.no_grad()
    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and maps of uint8 (N, 3, size, size), computed on the images' device."""
        network, normalize = (part.to(images.device) for part in (self.network, self.normalize))
        logits, maps = self.maps(network.eval(), normalize(images))
        return logits.cpu(), maps.cpu()


def load_predictor(folder: Path, model: str | None = None) -> Predictor:
    """A model of a finished run of any of the `RECIPES`; by default, the recipe's choice."""
    if (recipe := recipe_of(folder)) not in RECIPES:
        raise ValueError(f"expected a run of {', '.join(RECIPES)}; {folder} is a {recipe} run")
    package = recipe.replace("-", "_")
    predictor = importlib.import_module(f"hpkern.recipes.{package}.predict").load(folder, model)
    label = read_json(folder / RESULTS)["data"]["label"]
    return replace(predictor, protocol=re.split("[.:]", label)[0].lower())
