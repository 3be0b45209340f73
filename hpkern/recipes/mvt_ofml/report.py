"""The report of `hpkern train mvt-ofml`."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hpkern.recipes.classification import report as common
from hpkern.recipes.classification.report import Data, interval
from hpkern.recipes.reporting.page import Block, Plot, Section, Table

_COMPARED = ("accuracy", "balanced_accuracy", "f1", "auc")
_MAX_PATIENTS = 100
_MARKERS = "o^"  # each with ten colours


def sections(results: dict[str, Any], folder: Path) -> list[Section]:
    models = results["models"]
    return [
        Section("Summary", _summary(results)),
        Section("Models", [_switches(models)]),
        *(Section(f"Model {name}", _details(model, folder)) for name, model in models.items()),
        common.data_section(results["data"]),
    ]


def _summary(results: Data) -> list[Block]:
    models, split, chosen = results["models"], results["split"], results["chosen"]
    scores = models[chosen]["scores"]
    caption = (
        f"{split['train']} training, {split['validation']} validation and {split['test']} test "
        f"images; 95% intervals from a bootstrap over {scores['units']}. Always answering "
        f"the largest class scores {scores['overall']['majority_baseline']['value']:.3f}. "
        f"{common.positive_note(scores['positive'])}"
    )
    overall = {name: model["scores"]["overall"] for name, model in models.items()}
    blocks = [
        *common.protocol_blocks(results["data"]),
        common.metrics_table(overall, caption.strip(), _COMPARED, "Model", [*models]),
    ]
    if results["diverged"]:
        blocks.append(f"Diverged, and left out: {', '.join(results['diverged'])}.")
    if not split["validation"]:
        blocks.append("There are no validation images, so the last weights are tested.")
    if len(models) > 1:
        why = "has the lowest validation error" if split["validation"] else "is the last"
        blocks.append(f"Model {chosen} {why}, and `hpkern explain` uses it by default.")
    elif len(models[chosen]["heads"]) > 1:
        blocks.append(_heads(models[chosen]))
    flags = [set(model["scores"]["flags"]) for model in models.values()]
    return blocks + [flag for flag in scores["flags"] if flag in set.intersection(*flags)]


def _switches(models: Data) -> Table:
    header = ["Model", "ResNet", "Transformer", "Ensemble", "Fusion", "Mixup", "Predicting head"]
    rows = [
        [
            name,
            "yes" if model["resnet"] else "–",
            "–" if model["transformer"] == "none" else model["transformer"],
            "yes" if model["ensemble"] else "–",
            f"tap {model['tap']}" if model["fusion"] else "–",
            "yes" if model["mixup"] else "–",
            model["output"],
            f"{model['parameters']:,}",
            model["steps"],
        ]
        for name, model in models.items()
    ]
    return Table([*header, "Parameters", "Steps"], rows)


def _heads(model: Data) -> Table:
    caption = f"Every head of the same checkpoint. The {model['output']} head predicts."
    return common.metrics_table(model["heads"], caption, _COMPARED, "Head")


def _details(model: Data, folder: Path) -> list[Block]:
    blocks = common.score_blocks(model["scores"])
    if model["tsne"]:
        blocks.append(_tsne(model["tsne"], model["scores"]["classes"], model["output"]))
    if len(model["heads"]) > 1:
        blocks.append(_heads(model))
    if model["magnifications"]:
        rows = {
            f"{power} ({scores['images']})": scores["overall"]
            for power, scores in model["magnifications"].items()
        }
        caption = "The one model, on the test images of each magnification."
        metrics = ("accuracy", "precision", "recall", "f1", "auc")
        blocks.append(common.metrics_table(rows, caption, metrics, "Magnification (images)"))
    if model["patients"]:
        blocks.append(_patients(model["patients"]))
    if model["fusion"]:
        panels = "the predicted class's map, and its parts from the ResNet and the Transformer"
    else:
        branch = "ResNet" if model["resnet"] else "Transformer"
        panels = f"Grad-CAM of the predicted class in the {branch}"
    return [*blocks, common.map_gallery(model["maps"], folder, f"The image, then {panels}.")]


def _patients(patients: Data) -> Table:
    rows = [[name, each["images"], each["accuracy"]] for name, each in patients["each"].items()]
    rows.sort(key=lambda row: row[2])
    caption = f"The mean over patients or slides is {interval(patients['mean'])}."
    if len(rows) > _MAX_PATIENTS:
        caption += f" These are the {_MAX_PATIENTS} lowest of {len(rows)}."
    return Table(["Patient or slide", "Test images", "Accuracy"], rows[:_MAX_PATIENTS], caption)


def _tsne(tsne: Data, classes: list[str], head: str) -> Plot:
    points, labels = np.array(tsne["points"]), np.array(tsne["labels"])
    figure = Figure((6.4, 4.2), layout="constrained")
    axes = figure.add_subplot(xticks=[], yticks=[])
    present = np.unique(labels)
    for number, label in enumerate(present):
        marker = _MARKERS[number // 10 % len(_MARKERS)]
        axes.plot(*points[labels == label].T, marker, color=f"C{number}", markersize=4)
    if len(present) <= 10 * len(_MARKERS):
        names = [common.shortened(classes[k]) for k in present]
        figure.legend(axes.lines, names, loc="outside right upper", fontsize="small", frameon=False)
    return Plot(
        figure, f"t-SNE of the features under the {head} head, for {len(points)} test images."
    )
