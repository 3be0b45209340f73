"""A recipe's images, as its protocol groups them."""

import sys
from collections.abc import Sequence
from typing import Any

from hpkern.data.images.image_set import ImageSet, load_images
from hpkern.data.splits import Split
from hpkern.recipes.classification.settings import ClassifierSettings, diseased_by_name
from hpkern.recipes.runner import Run


def load(settings: ClassifierSettings) -> ImageSet:
    """Find, check and resize the images. All three papers split by image."""
    if settings.data is None:
        raise ValueError("--data is required: class folders, or a CSV of path, label and group")
    image_level = settings.image_level or settings.protocol == "paper"
    images = load_images(settings.data, settings.size, settings.classes, image_level)
    settings.positive_class(images.classes)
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
    cautions = [*_guessed_positive(settings, images.classes), *_unvalidated(images, splits)]
    run.machine.by_writer(lambda: print(label, *images.notes, *cautions, sep="\n", file=sys.stderr))
    return {"protocol": settings.protocol, "label": label, "cautions": cautions, **images.summary()}


def _guessed_positive(settings: ClassifierSettings, classes: Sequence[str]) -> list[str]:
    if len(classes) != 2 or settings.positive is not None or diseased_by_name(*classes) is not None:
        return []
    return [f"Guessed: {classes[1]} is taken as positive, the diseased class. --positive sets it."]


def _unvalidated(images: ImageSet, splits: Sequence[Split]) -> list[str]:
    every = set(range(len(images.classes)))
    lacking = [every - {images.labels[i] for i in s.validation} for s in splits if s.validation]
    names = [images.classes[k] for k in sorted(set().union(*lacking))]
    if not names:
        return []
    where = f" in {sum(map(bool, lacking))} of {len(splits)} splits" * (len(splits) > 1)
    return [f"Absent from validation{where}, and so from its choices: {', '.join(names)}."]
