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
    """Of the frozen backbone, in training and test alike. auto is bf16 if the hardware has it."""
    backbone: str = "resnet50.a1_in1k"
    """A convolutional timm model."""
    pretrained: bool = True
    """Without it the backbone is random, which is a control for what its maps can show."""
    last_convolution: bool = False
    """Also train a ResNet's last convolution. Much slower."""
    folds: Annotated[int, Field(ge=2, le=100)] = 5
    """Of the cross-validation."""
    epochs: Annotated[int, Field(ge=1, le=100_000)] = 50
    """Passes over each fold's training images."""
    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 16
    """The most images in one fold's step."""
    learning_rate: PositiveFloat = 1e-3
    """Adam's, with no schedule or decay."""
    copies: Annotated[int, Field(ge=1, le=1000)] = 8
    """With --augment, the copies of each image that the epochs cycle through. Each costs a pass."""
    relevance: Relevance = "evidence"
    """The relevance index. minmax can favour the wrong class, and is for comparison only."""
    near_tie: Annotated[float, Field(ge=0, le=1)] = 0.1
    """An image is a near tie if its two largest relevance indices differ by less."""
    gallery: Annotated[int, Field(ge=0, le=1000)] = 16
    """How many images the report shows with their maps."""

    @property
    def augmented_copies(self) -> int:
        return 0 if self.augment == "none" else min(self.copies, self.epochs)
