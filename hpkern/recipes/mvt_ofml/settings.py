"""The settings of `hpkern train mvt-ofml`."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from hpkern.recipes.classification.settings import ClassifierSettings
from hpkern.recipes.mvt_ofml.variants import SWITCHES, Ablation, Transformer, Variant, switched
from hpkern.recipes.settings import Distinct, Presets, Several

_PAPER_OPTIMIZER = {"learning_rate": 0.01, "weight_decay": 5e-4}


class Settings(ClassifierSettings):
    """Classify images with a ResNet and a multi-view Transformer that teach each other."""

    recipe: ClassVar[str] = "mvt-ofml"
    presets: ClassVar[Presets] = {
        "quick": {
            "backbone": "resnet18.a1_in1k",
            "size": 64,
            "widths": (96, 128, 64),
            "heads": (3, 4, 2),
            "depth": 4,
            "epochs": 5,
            "warmup_epochs": 1,
            "batch_size": 16,
            "learning_rate": 1e-3,
        },
        "paper": {"protocol": "paper"},
    }

    ablation: Distinct[Ablation] = ("full",)
    """The models to train and compare: A is the ResNet, B a plain Transformer, C both; D makes it
    multi-view; E adds the ensemble head, F the fusion head, G both; full adds Mixup."""
    resnet: bool | None = None
    """Switches the convolutional branch in every ablation."""
    transformer: Transformer | None = None
    """Sets the Transformer branch in every ablation."""
    ensemble: bool | None = None
    """Switches the head that averages the branches' logits in every ablation."""
    fusion: bool | None = None
    """Switches the fusion head, and with it mutual learning, in every ablation."""
    mixup: bool | None = None
    """Switches Mixup, which makes an epoch four times as long, in every ablation."""
    tap: Distinct[Annotated[int, Field(ge=1, le=3)]] = (3,)
    """How deep the fusion head reads both branches, from 1 to 3. Several are compared."""

    backbone: str = "resnet50.a1_in1k"
    """A timm ResNet."""
    pretrained: bool = True
    """Start the ResNet from its ImageNet weights, which are downloaded once."""
    patches: Several[PositiveInt] = (32, 16, 8)
    """The three views' patch sizes, from coarse to fine. The plain Transformer is the middle."""
    widths: Several[Annotated[int, Field(ge=1, le=4096)]] = (384, 512, 256)
    """The three views' widths."""
    heads: Several[PositiveInt] = (6, 8, 4)
    """The three views' attention heads."""
    depth: Annotated[int, Field(ge=4, le=64)] = 6
    """Blocks in each view."""

    temperature: PositiveFloat = 4
    """Softens the logits that the heads teach each other."""
    ensemble_weight: NonNegativeFloat = 0
    """Of the ensemble's cross-entropy beside a fusion head. The paper prints 16."""
    mixup_alpha: PositiveFloat = 0.2
    """Mixing shares come from Beta(alpha, alpha)."""
    epochs: PositiveInt = 300
    """Passes over the training images."""
    warmup_epochs: NonNegativeFloat = 5
    """Before the cosine decay; half the training at most. The paper protocol has neither."""
    batch_size: Annotated[int, Field(ge=2)] = 64
    """Images in a step."""
    learning_rate: PositiveFloat = 1e-4
    """Of AdamW. The paper protocol has Adam, and by default 0.01."""
    weight_decay: NonNegativeFloat = 0.05
    """AdamW's. The paper protocol has Adam's L2 term, and by default 0.0005."""
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """Of the images, as nearly as the groups allow."""

    def variants(self) -> dict[str, Variant]:
        """The models of the run, by name."""
        switches = {name: to for name in SWITCHES if (to := getattr(self, name)) is not None}
        variants = {}
        for name, variant in (switched(ablation, **switches) for ablation in self.ablation):
            if not variant.fusion:
                variants[name] = variant
                continue
            for tap in self.tap:
                suffix = f"-tap{tap}" if len(self.tap) > 1 else ""
                variants[name + suffix] = variant._replace(tap=tap)
        return variants

    @model_validator(mode="before")
    @classmethod
    def _default_to_the_protocol(cls, values: dict[str, Any]) -> dict[str, Any]:
        return _PAPER_OPTIMIZER | values if values.get("protocol") == "paper" else values

    @model_validator(mode="after")
    def _check_models(self) -> Self:
        variants = self.variants().values()
        if self.tap != (3,) and not any(variant.fusion for variant in variants):
            raise ValueError(f"--tap needs a model with a fusion head, got {list(self.variants())}")
        for name in ("patches", "widths", "heads"):
            if len(values := getattr(self, name)) != 3:
                raise ValueError(f"--{name} takes three values, one for each view, got {values}")
        if list(self.patches) != sorted(self.patches, reverse=True):
            raise ValueError(f"--patches must go from coarse to fine, got {self.patches}")
        if any(width % heads for width, heads in zip(self.widths, self.heads, strict=True)):
            raise ValueError(
                f"--widths must be multiples of --heads {self.heads}, got {self.widths}"
            )
        has_patches = any(variant.transformer != "none" for variant in variants)
        if has_patches and any(self.size % patch for patch in self.patches):
            raise ValueError(
                f"--size must be a multiple of --patches {self.patches}, got {self.size}"
            )
        return self
