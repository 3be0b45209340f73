"""The settings of every recipe that classifies images."""

import re
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from hpkern.recipes.settings import RecipeSettings

Augment = Literal[
    "none", "basic", "morphology", "bc", "hsv-light", "hsv-strong", "hed-light", "hed-strong"
]
"""`hpkern.stain.GROUPS`, spelt out because reading them would import torch."""

# Whole names only: non-Hodgkin, triple negative and normal-pressure hydrocephalus are diseases.
_HEALTHY = re.compile(r"normal|healthy|negative|controls?|uninfected|no[nt]?(tumou?r|cancer)(ous)?")


class ClassifierSettings(RecipeSettings):
    only_for_scores: ClassVar[tuple[str, ...]] = ("positive",)

    protocol: Literal["honest", "paper"] = "honest"
    """honest splits by patient and makes its choices on validation data. paper follows the original
    paper, leaks included."""
    image_level: bool = False
    """Split by image, even if one patient is then in both training and test."""
    resplit: bool = False
    """Pool the data's own train, val and test images, and split them anew."""
    classes: Annotated[int, Field(ge=2)] | None = None
    """The number of classes, for data that have two levels of them, such as 2 or 8 for BreakHis."""
    positive: str | None = None
    """Which of two classes is the diseased one. It is required unless they are benign and
    malignant, or the other is named normal, healthy, negative, control, uninfected, no tumour or no
    cancer."""
    size: Annotated[int, Field(ge=16, le=2048)] = 224
    """The side of the square that each whole image is resized to, in pixels."""
    augment: Augment = "none"
    """The group of augmentations to apply to the training images."""
    accelerate: bool = True
    """Use hpkern.accelerate, which gives the same network sooner on a CPU."""

    def positive_class(self, classes: Sequence[str]) -> int | None:
        """The index of the diseased class, if there are two. It is never guessed."""
        if self.positive is None:
            return _diseased_by_name(classes) if len(classes) == 2 else None
        folded = [name.casefold() for name in classes]
        if len(classes) != 2 or self.positive.casefold() not in folded:
            raise ValueError(
                f"--positive must name one of two classes, got {self.positive!r} "
                f"for {', '.join(classes)}"
            )
        return folded.index(self.positive.casefold())


def _diseased_by_name(classes: Sequence[str]) -> int:
    names = [re.sub(r"[\W_]+", "", name.casefold()) for name in classes]
    if set(names) == {"benign", "malignant"}:
        return names.index("malignant")
    healthy = [bool(_HEALTHY.fullmatch(name)) for name in names]
    if healthy[0] == healthy[1]:
        raise ValueError(
            f"pass --positive with the diseased class, {classes[0]!r} or {classes[1]!r}: their "
            "names do not tell, and the wrong one would swap sensitivity and specificity"
        )
    return healthy.index(False)
