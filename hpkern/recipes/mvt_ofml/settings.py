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
    retuned: ClassVar[tuple[str, ...]] = ("learning_rate",)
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
    """The models to train and compare. A is the ResNet, B a plain Transformer, and C both. D makes
    the Transformer multi-view. E adds the ensemble head to D, F the fusion head, and G both. full
    adds Mixup to G."""
    resnet: bool | None = None
    """Turn the convolutional branch on or off in every ablation."""
    transformer: Transformer | None = None
    """Use this kind of Transformer branch in every ablation."""
    ensemble: bool | None = None
    """Turn the head that averages the branches' logits on or off in every ablation."""
    fusion: bool | None = None
    """Turn the fusion head, and with it mutual learning, on or off in every ablation."""
    mixup: bool | None = None
    """Turn Mixup on or off in every ablation. It makes an epoch four times as long."""
    tap: Distinct[Annotated[int, Field(ge=1, le=3)]] = (3,)
    """The depth, from 1 to 3, at which the fusion head reads both branches. Give several to compare
    them."""

    backbone: str = "resnet50.a1_in1k"
    """The name of a timm ResNet."""
    pretrained: bool = True
    """Start the ResNet from its ImageNet weights, which are downloaded once."""
    patches: Several[PositiveInt] = (32, 16, 8)
    """The patch sizes of the three views, from coarse to fine. The plain Transformer has only the
    middle view."""
    widths: Several[Annotated[int, Field(ge=1, le=4096)]] = (384, 512, 256)
    """The token widths of the three views."""
    heads: Several[PositiveInt] = (6, 8, 4)
    """The numbers of attention heads of the three views."""
    depth: Annotated[int, Field(ge=4, le=64)] = 6
    """The number of Transformer blocks in each view."""

    temperature: PositiveFloat = 4
    """The temperature at which the heads distil into each other."""
    ensemble_weight: NonNegativeFloat = 0
    """The weight of the ensemble's cross-entropy in a model with a fusion head. The paper gives
    16."""
    mixup_alpha: PositiveFloat = 0.2
    """Mixup draws its mixing shares from Beta(alpha, alpha)."""
    epochs: PositiveInt = 300
    """Passes over the training images."""
    warmup_epochs: NonNegativeFloat = 5
    """Epochs of warm-up before the cosine decay, up to half of the training. The paper protocol
    keeps the rate constant."""
    batch_size: Annotated[int, Field(ge=2)] = 64
    """Images in each step, in total over all processes."""
    # The quick preset's rate was tuned. Views four times as wide get about a quarter of it.
    learning_rate: PositiveFloat = 3e-4
    """AdamW's peak learning rate. The paper protocol uses Adam, by default at 0.01."""
    weight_decay: NonNegativeFloat = 0.05
    """AdamW's weight decay. The paper protocol uses Adam's L2 term, by default 0.0005."""
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.3
    """The share of the images that is held out for the test, as nearly as whole patients allow."""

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
