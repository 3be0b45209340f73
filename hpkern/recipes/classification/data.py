"""A recipe's images, as its protocol groups them."""

import sys
from typing import Any

from hpkern.data.image_sets import ImageSet, load_images
from hpkern.recipes.classification.settings import ClassifierSettings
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
    run: Run, settings: ClassifierSettings, images: ImageSet, flaws: str = ""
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
    run.machine.by_writer(lambda: print(label, *images.notes, sep="\n", file=sys.stderr))
    return {"protocol": settings.protocol, "label": label, **images.summary()}
