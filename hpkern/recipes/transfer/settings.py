"""The settings of `hpkern train transfer`."""

from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from hpkern.recipes.classification.settings import ClassifierSettings
from hpkern.recipes.settings import Distinct, Presets

Start = Literal["scratch", "pretrained"]

_RATES = {"honest": (1e-4, 1e-3, 1e-2), "paper": (1e-4,)}


class Arm(NamedTuple):
    backbone: str
    start: Start

    def __str__(self) -> str:
        return f"{self.backbone}/{self.start}"


class Settings(ClassifierSettings):
    """Compare networks trained from scratch with the same ones pretrained on ImageNet."""

    recipe: ClassVar[str] = "transfer"
    retuned: ClassVar[tuple[str, ...]] = ("backbones",)
    presets: ClassVar[Presets] = {
        "quick": {
            "backbones": "resnet18.tv_in1k",
            "size": 96,
            "epochs": 5,
            "splits": 3,
            "rates": 1e-2,
            "precision": "auto",
        },
        "paper": {"protocol": "paper"},
    }

    backbones: Distinct[str] = ("vgg16.tv_in1k", "inception_v3.tv_in1k", "resnet50.tv_in1k")
    """The names of the convolutional timm models to compare."""
    starts: Distinct[Start] = ("scratch", "pretrained")
    """The initial weights to compare. Each backbone is trained from each of them."""
    splits: Annotated[int, Field(ge=1, le=100)] = 5
    """The number of random splits. All models are trained and tested on the same ones."""
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of the images that each split holds out for the test."""
    cross_validate: bool = False
    """Make the splits the folds of a cross-validation."""
    epochs: PositiveInt = 300
    """The most passes over the training images in each training."""
    patience: PositiveInt = 30
    """Stop a training once its validation error has not improved for this many epochs."""
    batch_size: Annotated[int, Field(ge=2)] = 16
    """Images in each step, in total over all processes."""
    rates: Distinct[PositiveFloat] | None = None
    """The learning rates to choose from on validation data. By default they are 1e-4,1e-3,1e-2, or
    only 1e-4 under the paper protocol."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's momentum."""
    normalization: Literal["checkpoint", "unscaled"] = "checkpoint"
    """How inputs are scaled. checkpoint uses the mean and deviation of the backbone's published
    weights, also from scratch. unscaled only centres the values of 0-255, as Keras does."""
    examples: Annotated[NonNegativeInt, Field(le=20)] = 2
    """How many right and how many wrong predictions of each class the report shows with maps."""

    @model_validator(mode="after")
    def _can_choose_a_rate(self) -> Self:
        if self.protocol == "paper" and len(self.rate_choices) > 1:
            raise ValueError(
                f"the paper protocol has no validation data to choose a rate on; "
                f"--rates must be one value, got {self.rates}"
            )
        return self

    @property
    def rate_choices(self) -> list[float]:
        return sorted(self.rates or _RATES[self.protocol])

    @property
    def arms(self) -> list[Arm]:
        return [Arm(backbone, start) for backbone in self.backbones for start in self.starts]
