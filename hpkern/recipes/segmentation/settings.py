from typing import Annotated, ClassVar, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from hpkern.recipes.settings import Distinct, Presets, RecipeSettings

Share = Annotated[float, Field(gt=0, lt=1)]


class Settings(RecipeSettings):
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

    pool: Distinct[Literal["max", "avg", "bpca", "bpca-running"]] = ("bpca",)
    """Several make a comparison, with the first as its baseline."""
    repeats: PositiveInt = 1
    """Trainings of each pool, from successive seeds, on the same split."""
    steps: PositiveInt = 2000
    """Of each training."""
    validations: PositiveInt = 5
    """In each training, evenly spaced; the best one picks the checkpoint."""
    batch_size: PositiveInt = 2
    """Patches in a step."""
    learning_rate: PositiveFloat = 5e-3
    """Adam's peak rate, after a short warm-up and before a cosine decay."""
    patch: Annotated[int, Field(ge=32, le=512, multiple_of=16)] = 96
    """The longest side of a patch, a multiple of 16. Small volumes get smaller patches."""
    spacing: Annotated[float, Field(ge=1e-4, le=100)] | None = None
    """The voxel size that the network sees, in mm. By default each axis's median."""
    width: Annotated[int, Field(ge=1, le=256)] = 16
    """Channels at full resolution."""
    norm: Literal["group", "instance", "batch"] = "group"
    """The U-Net's normalisation layers."""
    augment: bool = True
    """Vary each patch's brightness and gamma."""
    mirror: bool = False
    """Flip half of the patches from left to right. Wrong if the labels tell the sides apart."""
    validation_share: Share = 0.1
    """Of the subjects."""
    test_share: Share = 0.2
    """Of the subjects."""
