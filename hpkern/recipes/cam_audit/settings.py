"""The settings of `hpkern train cam-audit`."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, PositiveFloat

from hpkern.recipes.classification.settings import ClassifierSettings
from hpkern.recipes.settings import Presets

Relevance = Literal["evidence", "area", "minmax"]


class Settings(ClassifierSettings):
    """Cross-validate a linear head on a frozen ResNet-50, and audit its class activation maps."""

    recipe: ClassVar[str] = "cam-audit"
    presets: ClassVar[Presets] = {
        "quick": {"backbone": "resnet18.a1_in1k", "size": 128, "folds": 3, "epochs": 20},
        "paper": {"protocol": "paper"},
    }

    precision: Literal["fp32", "bf16", "fp16", "auto"] = "fp32"
    """The precision of the frozen backbone, in training and in the test. auto means bf16 where the
    hardware has it, and fp32 otherwise."""
    backbone: str = "resnet50.a1_in1k"
    """The name of a convolutional timm model."""
    pretrained: bool = True
    """Use the backbone's published weights. Random ones are a control for what its maps can
    show."""
    last_convolution: bool = False
    """Also train a ResNet's last convolution, which is much slower."""
    folds: Annotated[int, Field(ge=2, le=100)] = 5
    """The number of cross-validation folds."""
    epochs: Annotated[int, Field(ge=1, le=100_000)] = 50
    """Passes over each fold's training images."""
    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 16
    """Images in each step of each fold, at most."""
    learning_rate: PositiveFloat = 1e-3
    """Adam's learning rate. There is no schedule and no weight decay."""
    copies: Annotated[int, Field(ge=1, le=1000)] = 8
    """With --augment, how many augmented copies of each image the epochs cycle through. Each costs
    one more pass of the backbone."""
    relevance: Relevance = "evidence"
    """How a class's share of the maps is measured. minmax can favour the wrong class, and is only
    for comparison."""
    near_tie: Annotated[float, Field(ge=0, le=1)] = 0.1
    """An image counts as a near tie if its two largest relevance indices differ by less than
    this."""
    gallery: Annotated[int, Field(ge=0, le=1000)] = 16
    """How many images the report shows with their maps."""

    @property
    def augmented_copies(self) -> int:
        return 0 if self.augment == "none" else min(self.copies, self.epochs)
