"""The settings of every recipe that classifies images."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from hpkern.recipes.settings import RecipeSettings

Augment = Literal[
    "none", "basic", "morphology", "bc", "hsv-light", "hsv-strong", "hed-light", "hed-strong"
]
"""`hpkern.stain.GROUPS`, spelt out because reading them would import torch."""

_NEGATION = "(no|non|not|un)"
_HEALTHY = re.compile(
    rf"\b(normal|benign|healthy|negative|control|no|non|not|{_NEGATION}(tumo|cancer|infect)\w*)\b"
)


class ClassifierSettings(RecipeSettings):
    protocol: Literal["honest", "paper"] = "honest"
    """honest splits by patient and chooses on validation data; paper keeps the paper's leaks."""
    image_level: bool = False
    """Split by image, even if one patient is then in both training and test."""
    classes: Annotated[int, Field(ge=2)] | None = None
    """How many classes, where the data have two levels of them: 2 or 8 for BreakHis."""
    positive: str | None = None
    """Of two classes, the diseased one. By default the one that is not named normal or benign."""
    size: Annotated[int, Field(ge=16, le=2048)] = 224
    """The side of the square that each whole image is resized to."""
    augment: Augment = "none"
    """A group of augmentations for the training images."""

    def positive_class(self, classes: Sequence[str]) -> int | None:
        """The index of the diseased class, if there are two. Failing a name, it is the second."""
        if self.positive is None:
            return int(diseased_by_name(*classes) != 0) if len(classes) == 2 else None
        folded = [name.casefold() for name in classes]
        if len(classes) != 2 or self.positive.casefold() not in folded:
            raise ValueError(
                f"--positive must name one of two classes, got {self.positive!r} "
                f"for {', '.join(classes)}"
            )
        return folded.index(self.positive.casefold())


def diseased_by_name(first: str, second: str) -> int | None:
    """Which of two classes is the diseased one, if their names tell."""
    names = [re.sub(r"[\W_]+", " ", name.casefold()) for name in (first, second)]
    healthy = [bool(_HEALTHY.search(name)) for name in names]
    for plain, negated in (0, 1), (1, 0):
        if re.fullmatch(f"{_NEGATION} ?{names[plain]}", names[negated]):
            return negated if healthy[plain] else plain
    return healthy.index(False) if healthy[0] != healthy[1] else None
