from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from hpkern.recipes.settings import Distinct, Presets, Several, VolumeSettings

Pool = Literal["max", "avg", "bpca", "bpca-running"]
Share = Annotated[float, Field(gt=0, lt=1)]


class Settings(VolumeSettings):
    """Segment volumes with a U-Net, comparing max, average and block-PCA pooling.

    Without --data it learns grey and white matter from slabs of the MNI152 brain.
    """

    recipe: ClassVar[str] = "segmentation"
    presets: ClassVar[Presets] = {
        "quick": {
            "pool": ("max", "bpca"),
            "steps": 150,
            "validations": 2,
            "patch": 32,
            "width": 8,
            "norm": "batch",  # keeps the absolute intensity, which tells tissues apart
            "learning_rate": 1e-2,
            "augment": False,
        }
    }

    pool: Distinct[Pool] = ("bpca",)
    """The kind of pooling. Give several to compare them, with the first as the baseline."""
    repeats: PositiveInt = 1
    """How many times to train each kind of pooling, with successive seeds on the same split."""
    steps: PositiveInt = 2000
    """Optimiser steps for each training."""
    validations: PositiveInt = 5
    """How many times each training is validated, at even intervals. The best result picks the
    checkpoint."""
    batch_size: PositiveInt = 2
    """Patches in each step, in total over all processes."""
    learning_rate: PositiveFloat = 5e-3
    """Adam's peak learning rate, which follows a short warm-up and decays along a cosine."""
    patch: Annotated[int, Field(ge=32, le=512, multiple_of=16)] = 96
    """The longest side of a patch in voxels, a multiple of 16. Small volumes get smaller
    patches."""
    spacing: Annotated[float, Field(ge=1e-4, le=100)] | None = None
    """The voxel size that the network sees, in mm. By default it is the median along each axis."""
    modality: Several[Literal["auto", "ct", "other"]] = ("auto",)
    """For all channels, or for each. ct keeps the units, with one window for the set, and other
    scales each image alone. auto goes by the data set's name for the channel, or by its values."""
    width: Annotated[int, Field(ge=1, le=256)] = 16
    """The number of channels at full resolution."""
    norm: Literal["group", "instance", "batch"] = "group"
    """The kind of the U-Net's normalisation layers."""
    accelerate: bool = True
    """Use hpkern.accelerate, which gives the same network sooner and in less memory."""
    compare_stock: bool = False
    """Also train the first kind of pooling without hpkern.accelerate, as the baseline."""
    augment: bool = True
    """Vary each patch's brightness and gamma."""
    mirror: bool = False
    """Flip half of the patches from left to right. Do not use it if left and right have different
    labels."""
    validation_share: Share = 0.1
    """The share of the subjects that is held out for validation."""
    test_share: Share = 0.2
    """The share of the subjects that is held out for the test."""

    @model_validator(mode="after")
    def _has_something_to_compare(self) -> Self:
        if self.compare_stock and not self.accelerate:
            raise ValueError("--compare-stock compares with --accelerate, so leave that on")
        return self
