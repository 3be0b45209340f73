"""What a run says of its test images: scores, a table of predictions and pictures of maps."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from hpkern.data.images import read_image
from hpkern.data.images.image_set import ImageSet
from hpkern.data.tables import write_csv
from hpkern.metrics.classification import Scores, score
from hpkern.recipes.classification.maps import map_strip
from hpkern.recipes.classification.settings import ClassifierSettings
from hpkern.recipes.runner import Run


def score_images(
    settings: ClassifierSettings,
    images: ImageSet,
    indices: Sequence[int],
    logits: Tensor,
    predictions: Tensor | None = None,
) -> Scores:
    """`score`, with the labels and groups of these images."""
    labels, groups = ([each[i] for i in indices] for each in (images.labels, images.groups))
    positive = settings.positive_class(images.classes)
    called = None if predictions is None else predictions.tolist()
    return score(
        logits.tolist(),
        labels,
        groups,
        images.classes,
        positive,
        called,
        image_level=images.image_level,
    )


def prediction_rows(
    images: ImageSet, indices: Sequence[int], logits: Tensor, **columns: Any
) -> Iterator[dict[str, Any]]:
    """A row for each image. Each of `columns` is one value, or a list with one for each image."""
    classes = images.classes
    for place, (index, row) in enumerate(zip(indices, logits.double(), strict=True)):
        record, probabilities = images.records[index], row.softmax(0).tolist()
        yield {
            "image": record.name,
            "group": record.group or "",
            "label": classes[images.labels[index]],
            "prediction": classes[int(row.argmax())],
            **{name: v[place] if isinstance(v, list) else v for name, v in columns.items()},
            **{f"probability {name}": p for name, p in zip(classes, probabilities, strict=True)},
            **{f"logit {name}": z for name, z in zip(classes, row.tolist(), strict=True)},
        }


def write_predictions(run: Run, rows: Iterable[dict[str, Any]]) -> None:
    """Write rows of `prediction_rows` as predictions.csv."""

    def save(path: Path) -> None:
        rest = iter(rows)
        first = next(rest)
        write_csv(path, list(first), (list(row.values()) for row in itertools.chain([first], rest)))

    run.write("predictions.csv", save)


def save_maps(
    run: Run, images: ImageSet, shown: Iterable[tuple[int, Tensor, str]], folder: str = "maps"
) -> list[dict[str, str]]:
    """Draw each (image's index, signed maps (k, h, w), caption), for the report's `map_gallery`."""
    entries = []
    for number, (index, maps, caption) in enumerate(shown):
        record, file = images.records[index], f"{folder}/{number:03}.png"

        def save(path: Path, source: Path = record.path, maps: Tensor = maps) -> None:
            strip = map_strip(read_image(source, images.bits), maps)
            Image.fromarray(strip).save(path, compress_level=1)

        run.write(file, save)
        entries.append({"file": file, "image": record.name, "caption": caption})
    return entries
