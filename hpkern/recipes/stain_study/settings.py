"""The settings of the stain study."""

import itertools
from pathlib import Path
from typing import Annotated, ClassVar, Literal, NamedTuple, Self, get_args

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from hpkern.recipes.classification.settings import Augment
from hpkern.recipes.settings import Distinct, Presets, RecipeSettings

Normalization = Literal["identity", "grayscale", "macenko", "reinhard", "lut", "network"]
WITHOUT_COLOUR_JITTER = ("none", "basic", "morphology", "bc")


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

    model_config = ConfigDict(coerce_numbers_to_str=True)  # YAML reads the site 21 as a number
    recipe: ClassVar[str] = "stain-study"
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
    """Each is paired with each normaliser; grayscale, only with those up to bc."""
    normalizers: Distinct[Normalization] = ("identity", "macenko")
    """They are fitted on the training sites alone."""
    pairs: Distinct[Annotated[str, AfterValidator(_known_pair)]] | None = None
    """Only these pairs, such as bc+identity,hed-light+macenko, in place of the two lists."""
    repeats: Annotated[int, Field(ge=1, le=100)] = 3
    """Trainings of each pair, with different seeds."""
    sites: Literal["auto", "group", "outer-folder", "inner-folder"] = "auto"
    """auto is a CSV's site column, a TCGA site code or a Kather slide; group makes each patient or
    slide a site; the others read SITE/CLASS/ and CLASS/SITE/ folders."""
    train_sites: Distinct[str] | None = None
    """All other sites are tested. By default, the one with the most classes, then images."""
    other_tasks: Distinct[Annotated[Path, AfterValidator(Path.resolve)]] | None = None
    """Finished studies of the same pairs on other data, for a ranking over all the tasks."""
    model: str | None = None
    """A timm model, in place of the paper's classifier."""
    pretrained: bool = False
    """Start the timm model from its published weights, which are downloaded."""
    width: Annotated[int, Field(ge=1, le=256)] = 32
    """The channels of the first convolution of the paper's classifier."""
    patch_size: Annotated[int, Field(ge=16, le=1024)] = 128
    """The side of a patch. Patches are cut from the images, which are not resized."""
    steps: PositiveInt = 2000
    """Batches in each training of the classifier."""
    batch_size: Annotated[int, Field(ge=2, le=4096)] = 64
    """Patches in a batch, drawn so that all classes are equally likely."""
    learning_rate: PositiveFloat | None = None
    """The first rate, which falls to a thousandth. By default 0.01, or 0.001 for a timm model."""
    test_patches: Annotated[int, Field(ge=2, le=100_000)] = 256
    """The most patches of one test image."""
    network_width: Annotated[int, Field(ge=1, le=128)] = 8
    """The channels of the first level of the network normaliser."""
    network_steps: PositiveInt = 1000
    """Batches in the training of the network normaliser."""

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
