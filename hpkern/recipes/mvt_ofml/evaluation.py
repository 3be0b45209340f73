"""One trained model on the test images: scores, their breakdowns, a t-SNE and maps."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.manifold import TSNE
from torch import Tensor

from hpkern.data.images.image_set import ImageSet
from hpkern.metrics.classification import Scores
from hpkern.metrics.intervals import bootstrap_mean
from hpkern.recipes.classification.outputs import save_maps, score_images
from hpkern.recipes.mvt_ofml.task import MutualTask
from hpkern.recipes.runner import Run

_MIN_EMBEDDED, _MAX_EMBEDDED = 4, 2000
_MAPS_OF_AN_OUTCOME = 4


def evaluate_model(
    run: Run, name: str, task: MutualTask, images: ImageSet, tested: Sequence[int]
) -> tuple[dict[str, Any], Tensor]:
    """The model's results, and the logits of its prediction."""
    settings = task.settings
    labels = [images.labels[index] for index in tested]

    def infer() -> dict[str, Any]:
        cases = run.evaluate(task, images.dataset(tested), task.test_step, settings.batch_size)
        columns = {key: torch.stack([case[key] for case in cases]) for key in cases[0]}
        return {"tsne": _embed(columns.pop("features"), labels, settings.seed), "logits": columns}

    stored = run.cached(f"{name}/test", infer)
    heads = {
        head: score_images(settings, images, tested, logits)
        for head, logits in stored["logits"].items()
    }
    logits = stored["logits"][task.network.output]
    right = (logits.argmax(1) == torch.tensor(labels)).numpy()
    magnifications = _rows_by_key(images.records[index].magnification for index in tested)
    return {
        "output": task.network.output,
        "scores": heads[task.network.output],
        "heads": {head: scores["overall"] for head, scores in heads.items()},
        "magnifications": {
            power: score_images(settings, images, [tested[at] for at in rows], logits[rows])
            for power, rows in sorted(magnifications.items(), key=lambda p: (len(p[0]), p[0]))
        },
        "patients": _by_patient(images, tested, right, heads[task.network.output]),
        "tsne": stored["tsne"],
        "maps": _draw_maps(run, name, task, images, tested, logits),
    }, logits


def _rows_by_key(keys: Iterable[str | None]) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(keys):
        if key:
            rows[key].append(row)
    return rows


def _by_patient(
    images: ImageSet, tested: Sequence[int], right: np.ndarray, scores: Scores
) -> dict[str, Any] | None:
    """Each one's accuracy and their mean, also where the split ignored the patients."""
    groups = [each.group for each in images.records] if images.image_level else images.groups
    patients = {
        patient: {"images": len(rows), "accuracy": float(right[rows].mean())}
        for patient, rows in sorted(_rows_by_key(groups[index] for index in tested).items())
    }
    if not patients:
        return None
    accuracies = [each["accuracy"] for each in patients.values()]
    mean = bootstrap_mean(accuracies) if images.image_level else scores["overall"]["group_accuracy"]
    return {"mean": mean, "each": patients}


def _embed(features: Tensor, labels: Sequence[int], seed: int) -> dict[str, list[Any]] | None:
    if len(features) < _MIN_EMBEDDED or not features.isfinite().all():
        return None
    kept = np.random.default_rng(seed).permutation(len(features))[:_MAX_EMBEDDED]
    # The default start, from PCA, divides by zero if all features are alike.
    tsne = TSNE(perplexity=min(30, (len(kept) - 1) / 3), init="random", random_state=seed)
    points = tsne.fit_transform(features.numpy()[kept])
    return {"points": points.astype(float).round(3).tolist(), "labels": [labels[at] for at in kept]}


def _draw_maps(
    run: Run, name: str, task: MutualTask, images: ImageSet, tested: Sequence[int], logits: Tensor
) -> list[dict[str, str]]:
    """Draw the maps of a few wrong and a few right predictions, each from another class."""
    probabilities, predictions = (each.tolist() for each in logits.softmax(1).max(1))
    examples: dict[bool, dict[int, int]] = {False: {}, True: {}}
    for row in np.random.default_rng(task.settings.seed).permutation(len(tested)).tolist():
        label = images.labels[tested[row]]
        if len(outcome := examples[label == predictions[row]]) < _MAPS_OF_AN_OUTCOME:
            outcome.setdefault(label, row)
    rows = [row for outcome in examples.values() for row in outcome.values()]
    dataset = images.dataset([tested[row] for row in rows])
    all_maps = run.evaluate(task, dataset, task.maps_step, task.settings.batch_size)
    shown = []
    for row, maps in zip(rows, all_maps, strict=True):
        true, called = (images.classes[k] for k in (images.labels[tested[row]], predictions[row]))
        verdict = "right" if true == called else f"wrongly called {called}"
        shown.append(
            (tested[row], maps[predictions[row]], f"{true}, {verdict} ({probabilities[row]:.0%})")
        )
    return save_maps(run, images, shown, f"{name}/maps")
