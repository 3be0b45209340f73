"""A trained classifier, as `hpkern explain` gets it from a run.

A recipe takes part by having a module `predict` with
`load(folder: Path, model: str | None) -> Predictor`, which downloads nothing. `model` is the user's
choice among the run's models; `check_model` checks it.
"""

import importlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from hpkern.models.backbones import Classifier
from hpkern.recipes.runner.folder import recipe_of

RECIPES = ("cam-audit", "transfer", "mvt-ofml")


@dataclass(frozen=True)
class Predictor:
    """
    Attributes:
        model: Which of the run's models this is.
        size: The side of the images that it was trained on.
        normalize: Turns uint8 images into the network's inputs.
        protocol: The run's protocol, in a few words.
        maps: Takes the network and its inputs; gives logits (N, K) and signed maps (N, K, h, w).
        bits: The depth that its 16-bit training images were scaled from.
    """

    model: str
    classes: Sequence[str]
    size: int
    normalize: nn.Module
    network: nn.Module
    protocol: str
    maps: Callable[[Any, Tensor], tuple[Tensor, Tensor]] = Classifier.maps
    bits: int | None = None

    def __str__(self) -> str:
        return f"{self.model} ({self.protocol})"

    @torch.no_grad()
    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and maps of uint8 (N, 3, size, size), computed on the images' device."""
        network, normalize = (part.to(images.device) for part in (self.network, self.normalize))
        logits, maps = self.maps(network.eval(), normalize(images))
        return logits.cpu(), maps.cpu()


class _Class(BaseModel):
    name: str


class _Data(BaseModel):
    label: str
    classes: list[_Class]
    bits: int | None = None


class ClassifierResults(BaseModel):
    """What the results of every classifier's run say about its data."""

    data: _Data

    @property
    def classes(self) -> list[str]:
        return [each.name for each in self.data.classes]

    @property
    def protocol(self) -> str:
        return re.split("[.:]", self.data.label)[0].lower()


def load_predictor(folder: Path, model: str | None = None) -> Predictor:
    """A model of a finished run of any of the `RECIPES`; by default, the recipe's choice."""
    if (recipe := recipe_of(folder)) not in RECIPES:
        raise ValueError(f"expected a run of {', '.join(RECIPES)}; {folder} is a {recipe} run")
    package = recipe.replace("-", "_")
    return importlib.import_module(f"hpkern.recipes.{package}.predict").load(folder, model)
