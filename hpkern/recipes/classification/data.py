"""A recipe's images, as its protocol groups them."""

import sys
from collections.abc import Sequence
from typing import Any

from hpkern.data.images.image_set import ImageSet, load_images
from hpkern.data.splits import Split
from hpkern.recipes.classification.settings import ClassifierSettings
from hpkern.recipes.runner import Run


def load(settings: ClassifierSettings) -> ImageSet:
    """Find, check and resize the images. All three papers split by image."""
    if settings.data is None:
        raise ValueError("--data is required: class folders, or a CSV of path, label and group")
    image_level = settings.image_level or settings.protocol == "paper"
    images = load_images(
        settings.data, settings.size, settings.classes, image_level, settings.resplit
    )
    settings.positive_class(images.classes)  # raises now rather than after training
    return images


def announce(
    run: Run,
    settings: ClassifierSettings,
    images: ImageSet,
    flaws: str = "",
    splits: Sequence[Split] = (),
) -> dict[str, Any]:
    """Print the protocol and the notes on the data, and return them for `results["data"]`.

    `flaws` is a sentence on what else the paper's protocol gets wrong, beside the split.
    """
    leak = "Images of one patient can be in both training and test, so scores may be too high."
    if settings.protocol == "paper":
        label = f"Paper protocol, image-level. {leak} {flaws}".strip()
    elif images.image_level:
        label = f"Honest protocol, image-level. {leak}"
    else:
        label = "Honest protocol: no patient or slide is in both training and test."
    cautions = _unvalidated(images, splits)
    run.machine.rank_zero(lambda: print(label, *images.notes, *cautions, sep="\n", file=sys.stderr))
    return {"protocol": settings.protocol, "label": label, "cautions": cautions, **images.summary()}


def _unvalidated(images: ImageSet, splits: Sequence[Split]) -> list[str]:
    every = set(range(len(images.classes)))
    lacking = [every - {images.labels[i] for i in s.validation} for s in splits if s.validation]
    names = [images.classes[k] for k in sorted(set().union(*lacking))]
    if not names:
        return []
    where = f" in {sum(map(bool, lacking))} of {len(splits)} splits" if len(splits) > 1 else ""
    return [f"Absent from validation{where}, and so from its choices: {', '.join(names)}."]
