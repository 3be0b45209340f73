"""The settings of the stain study."""

import itertools
from pathlib import Path
from typing import Annotated, ClassVar, Literal, NamedTuple, Self, get_args

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from hpkern.recipes.classification.settings import Augment
from hpkern.recipes.settings import Distinct, Presets, RecipeSettings

Normalization = Literal["identity", "grayscale", "macenko", "reinhard", "lut", "network"]
WITHOUT_COLOUR_JITTER = ("none", "basic", "morphology", "bc")
RATE = 1e-3  # at 1e-2, the paper's classifier stays near chance under strong jitter


class Pair(NamedTuple):
    augmentation: Augment
    normalizer: Normalization

    def __str__(self) -> str:
        return "+".join(self)

    @property
    def jitters_grey(self) -> bool:
        return self.normalizer == "grayscale" and self.augmentation not in WITHOUT_COLOUR_JITTER


_PAIRS = {
    str(pair): pair
    for pair in itertools.starmap(Pair, itertools.product(*map(get_args, (Augment, Normalization))))
    if not pair.jitters_grey
}
_GREY_RULE = f"grayscale goes only with {', '.join(WITHOUT_COLOUR_JITTER)}"


def _known_pair(name: str) -> str:
    if name not in _PAIRS:
        raise ValueError(
            f"expected one of {', '.join(get_args(Augment))}, then +, then one of "
            f"{', '.join(get_args(Normalization))} ({_GREY_RULE})"
        )
    return name


class Settings(RecipeSettings):
    """Compare colour augmentation and stain normalisation on sites that training never saw."""

    recipe: ClassVar[str] = "stain-study"
    retuned: ClassVar[tuple[str, ...]] = ("learning_rate",)
    presets: ClassVar[Presets] = {
        "quick": {
            "augmentations": ("bc", "hed-light"),
            "normalizers": ("identity", "macenko"),
            "repeats": 2,
            "steps": 150,
            "patch_size": 32,
            "width": 8,
            "test_patches": 64,
        },
        "paper": {
            "augmentations": get_args(Augment)[1:],
            "normalizers": ("identity", "grayscale", "macenko", "lut", "network"),
            "steps": 20_000,
            "network_width": 32,
            "network_steps": 20_000,
        },
    }

    augmentations: Distinct[Augment] = ("basic", "bc", "hsv-light", "hed-light")
    """The augmentation groups to compare. Each is paired with each normaliser, except that
    grayscale skips the groups that jitter colour."""
    normalizers: Distinct[Normalization] = ("identity", "macenko")
    """The normalisers to compare. They are fitted on the training sites only."""
    pairs: Distinct[Annotated[str, AfterValidator(_known_pair)]] | None = None
    """Train only these pairs, such as bc+identity,hed-light+macenko, in place of the two lists."""
    repeats: Annotated[int, Field(ge=1, le=100)] = 3
    """How many times to train each pair, with different seeds."""
    sites: Literal["auto", "group", "outer-folder", "inner-folder"] = "auto"
    """What counts as a site. auto takes a CSV file's site column, a TCGA site code or a Kather
    slide. group makes each patient or slide a site. outer-folder reads SITE/CLASS/ folders, and
    inner-folder CLASS/SITE/."""
    train_sites: Distinct[str] | None = None
    """The sites to train on; all others are tested. By default it is the site with the most
    classes, and of those the one with the most images."""
    other_tasks: Distinct[Annotated[Path, AfterValidator(Path.resolve)]] | None = None
    """Finished studies of the same pairs on other data. The report then ranks the pairs over all of
    them."""
    model: str | None = None
    """The name of a timm model to use in place of the paper's classifier."""
    pretrained: bool = False
    """Start the timm model from its published weights, which are downloaded."""
    width: Annotated[int, Field(ge=1, le=256)] = 32
    """The number of channels in the first convolution of the paper's classifier."""
    accelerate: bool = True
    """Use hpkern.accelerate, which gives the same classifier sooner on a CPU."""
    patch_size: Annotated[int, Field(ge=16, le=1024)] = 128
    """The side of a patch, in pixels. Patches are cut from the images, which are not resized."""
    steps: PositiveInt = 2000
    """Optimiser steps for each training of the classifier."""
    batch_size: Annotated[int, Field(ge=2, le=4096)] = 64
    """Patches in each step, drawn so that all classes are equally likely."""
    learning_rate: PositiveFloat | None = RATE
    """The initial learning rate, which falls to a thousandth along a cosine."""
    test_patches: Annotated[int, Field(ge=2, le=100_000)] = 256
    """The largest number of patches that is cut from one test image."""
    network_width: Annotated[int, Field(ge=1, le=128)] = 8
    """The number of channels at the first level of the network normaliser."""
    network_steps: PositiveInt = 1000
    """Optimiser steps for training the network normaliser."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pretrained and self.model is None:
            raise ValueError("--pretrained needs a timm --model; the paper's has no such weights")
        paired = {pair.normalizer for pair in self.chosen_pairs}
        if self.pairs is None and paired != set(self.normalizers):
            raise ValueError(f"{_GREY_RULE}, got {', '.join(self.augmentations)}")
        return self

    @property
    def chosen_pairs(self) -> list[Pair]:
        names = self.pairs or (f"{a}+{n}" for n in self.normalizers for a in self.augmentations)
        return [_PAIRS[name] for name in names if name in _PAIRS]
