from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from hpkern.recipes.settings import Distinct, Presets, Several, VolumeSettings

Variant = Literal["strided", "max", "bpca", "max-bpca", "bpca-max", "bpca-revert", "avg"]
Share = Annotated[float, Field(ge=0, lt=1)]
DEFAULT_STEPS = 3000


class Settings(VolumeSettings):
    """Register pairs of volumes with VoxelMorph, comparing ways of pooling.

    Without --data it learns to undo synthetic deformations of the MNI152 brain.
    """

    recipe: ClassVar[str] = "registration"
    presets: ClassVar[Presets] = {
        "quick": {"steps": 250, "validations": 2, "width": 16},
        "thesis": {
            "epochs": 500,
            "seed": 42,
            "both_directions": True,
            "mirror": "atlas",
            "align": "centres",
            "half_resolution": False,
            "standardize": False,
            "squarings": 0,
            "passes": 1,
            "padding": "zeros",
            "rescale": "if-needed",
            "similarity": "mse",
            "diffusion": 1.0,
            "optimizer": "amsgrad",
            "learning_rate": 1e-4,
        },
    }

    variant: Distinct[Variant] = ("bpca",)
    """How the network pools. Give several to compare them, with the first as the baseline."""
    repeats: PositiveInt = 1
    """How many times to train each variant, with successive seeds on the same split."""

    pairs: Literal["auto", "subject", "atlas"] = "auto"
    """What is moved onto each subject: another subject, or the atlas. auto means the atlas if the
    data have one."""
    atlas: str | None = None
    """The case to use as the atlas. By default it is the data's own atlas, or else the first
    training case."""
    align: Literal["affine", "centres"] = "affine"
    """How a pair is placed: by the affine map that `hpkern register` finds, or centre on centre."""
    both_directions: bool = False
    """Follow each training pair of subjects with its reverse."""
    mirror: Literal["never", "atlas", "always"] = "never"
    """When to flip each axis of a training pair at random. atlas means only when the moving image
    is the atlas."""
    validation_share: Share = 0.1
    """The share of the subjects that is held out for validation. With 0, the last weights are
    kept."""
    test_share: Share = 0.2
    """The share of the subjects that is held out for the test. With 0, the report scores validation
    or training pairs, and says so."""
    scored_labels: Distinct[PositiveInt] | None = None
    """The label ids that the scores and the label loss use. By default they use all."""

    spacing: Annotated[float, Field(ge=1e-4, le=100)] | None = None
    """The voxel size that the network sees, in mm. By default it is the median along each axis."""
    shape: Several[PositiveInt] | None = None
    """The size of the centred box that training sees, in voxels along R, A and S. By default it is
    about the median volume's size."""
    rescale: Literal["always", "if-needed"] = "always"
    """When to scale an image's intensities to the range 0 to 1. if-needed leaves an image that is
    in that range already."""
    padding: Literal["border", "zeros"] = "border"
    """What lies outside an image: its border repeated, or zeros."""

    width: Annotated[int, Field(ge=2, le=256)] = 32
    """The number of channels in the U-Net."""
    half_resolution: bool = True
    """Predict the field on a grid of half the size, which is quicker and smoother."""
    standardize: bool = True
    """Z-score the network's inputs, and use initial weights that keep their variance."""
    squarings: Annotated[int, Field(ge=0, le=16)] = 3
    """Steps of scaling and squaring, which keeps the field from folding. 0 turns it off."""
    passes: Annotated[int, Field(ge=1, le=16)] = 2
    """How many times the network is applied outside training. Each further pass registers the
    warped image again."""

    similarity: Literal["ncc", "mse"] = "ncc"
    """The image loss: local normalised cross-correlation, or squared error."""
    window: Annotated[int, Field(ge=3, le=63)] = 5
    """The side of NCC's window, an odd number of voxels."""
    diffusion: NonNegativeFloat | None = None
    """The weight of the smoothness loss. By default it is 0.05 with mse and 0.25 with ncc."""
    label_weight: NonNegativeFloat = 0
    """The weight of the label loss, 1 - Dice. With 0, training uses no labels. To use them, try
    3."""

    steps: PositiveInt | None = None
    """Optimiser steps for each training. By default there are 3000."""
    epochs: PositiveInt | None = None
    """Train for this many epochs, in place of --steps. The learning rate then changes, and
    validation runs, once in each epoch."""
    validations: PositiveInt = 5
    """With --steps, how many times each training is validated. The best result picks the
    checkpoint."""
    batch_size: PositiveInt = 1
    """Pairs in each step, in total over all processes."""
    optimizer: Literal["muon", "amsgrad"] = "muon"
    """The optimiser. muon trains the hidden convolutions with Muon, and the other weights with
    Adam."""
    learning_rate: PositiveFloat = 1e-3
    """Adam's initial learning rate, which decays to 0. Muon's is 20 times this."""

    @property
    def diffusion_weight(self) -> float:
        if self.diffusion is not None:
            return self.diffusion
        return 0.25 if self.similarity == "ncc" else 0.05

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.window % 2 == 0:
            raise ValueError(f"window must be odd, got {self.window}")
        if self.shape is not None and len(self.shape) != 3:
            raise ValueError(f"shape must be three sizes, got {self.shape}")
        if self.steps and self.epochs:
            raise ValueError(
                f"set steps or epochs, got {self.steps} steps and {self.epochs} epochs; "
                "a preset sets one of them, and --max-steps caps either"
            )
        if self.atlas is not None and self.pairs == "subject":
            raise ValueError(f"pairs of subjects have no atlas, got {self.atlas!r}")
        if self.validation_share + self.test_share >= 1:
            raise ValueError(
                "the validation and test shares must leave subjects to train on, "
                f"got {self.validation_share} and {self.test_share}"
            )
        return self
