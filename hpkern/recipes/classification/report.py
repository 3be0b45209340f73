"""The blocks of the classifiers' reports. `scores` is what `metrics.classification.score` gave."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hpkern.data.images import read_image
from hpkern.recipes.reporting.page import Block, Gallery, Plot, Section, Table, cell

METRICS = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "precision": "Macro precision",
    "recall": "Macro recall",
    "f1": "Macro F1",
    "auc": "AUC",
    "group_accuracy": "Mean accuracy of a group",
    "majority_baseline": "Always the largest class",
}
HEADLINE = ("accuracy", "balanced_accuracy", "sensitivity", "specificity", "f1", "auc")
MAP_LEGEND = (
    "Red is the most evidence for the class. Each map is stretched over its own range; "
    "an evenly dark one has no positive evidence, or no contrast."
)

_MAX_NAMED_CLASSES = 20
_MAX_CURVES = 10  # as many as there are colours

Data = Mapping[str, Any]


def interval(estimate: Data) -> str:
    """An estimate of a share as text, with its interval cut to the range from 0 to 1."""
    return cell({key: np.float64(estimate[key]).clip(0, 1) for key in ("value", "low", "high")})


def metrics_table(
    rows: Mapping[str, Data],
    caption: str = "",
    metrics: Sequence[str] = HEADLINE,
    first: str = "",
    trainings: Sequence[str] = (),
) -> Table:
    """A row for each named `scores["overall"]`, with those of the `metrics` that all have."""
    shown = [name for name in metrics if all(name in overall for overall in rows.values())]
    return Table(
        [first, *(METRICS[name] for name in shown)],
        [[row, *(interval(overall[name]) for name in shown)] for row, overall in rows.items()],
        caption,
        trainings,
    )


def score_blocks(scores: Data) -> list[Block]:
    """Everything about one test set: its flags, two tables, the confusion matrix and ROC curves."""
    overall = scores["overall"]
    caption = (
        f"{scores['images']} test images, with 95% intervals from a bootstrap over "
        f"{scores['units']}. {positive_note(scores['positive'])}"
    )
    rows = [[title, interval(overall[name])] for name, title in METRICS.items() if name in overall]
    blocks: list[Block] = [Table(["Metric", "Value"], rows, caption), *scores["flags"]]
    blocks += [class_table(scores), confusion_plot(scores["confusion"], scores["classes"])]
    curves = {k: curve for k, curve in scores["roc"].items() if scores["positive"] in (None, k)}
    if curves:
        blocks.append(roc_plot(curves, "ROC curves, each of one class against the rest."))
    return blocks


def positive_note(positive: str | None) -> str:
    return "" if positive is None else f"The positive class is {positive}."


def class_table(scores: Data, caption: str = "") -> Table:
    counts = dict(zip(scores["classes"], map(sum, scores["confusion"]), strict=True))
    rows = [
        [name, counts[name], *(interval(each[key]) for key in ("precision", "recall", "f1", "auc"))]
        for name, each in scores["per_class"].items()
    ]
    return Table(["Class", "Test images", "Precision", "Recall", "F1", "AUC"], rows, caption)


def confusion_plot(
    confusion: Sequence[Sequence[int]], classes: Sequence[str], caption: str = "Confusion matrix."
) -> Plot:
    side = 2.4 + 0.35 * min(len(classes), _MAX_NAMED_CLASSES)
    figure = Figure((side + 0.4, side), layout="constrained")
    draw_confusion(figure.add_subplot(), confusion, classes)
    return Plot(figure, f"{caption} Shades are shares of a row.")


def draw_confusion(axes: Axes, confusion: Sequence[Sequence[int]], classes: Sequence[str]) -> None:
    counts = np.array(confusion)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="Predicted", ylabel="True")
    if len(classes) <= _MAX_NAMED_CLASSES:
        names = [shortened(name) for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=40, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, size="small")


def roc_plot(curves: Mapping[str, Data], caption: str = "ROC curves.") -> Plot:
    """Named entries of `scores["roc"]`."""
    figure = Figure((5.2, 4.2), layout="constrained")
    draw_roc(figure.add_subplot(), {name: [curve] for name, curve in curves.items()})
    return Plot(figure, caption)


def draw_roc(axes: Axes, curves: Mapping[str, Sequence[Data]]) -> None:
    """The curves of one name share a colour."""
    axes.plot([0, 1], [0, 1], ":", color="grey")
    lines = {}
    for number, (name, several) in enumerate(curves.items()):
        style: dict[str, Any] = {"color": f"C{number}", "alpha": 1 if len(several) == 1 else 0.6}
        for curve in several:
            points = curve["false_positive_rate"], curve["true_positive_rate"]
            (lines[name],) = axes.plot(*points, **style)
    axes.set(xlabel="False positive rate", ylabel="True positive rate", aspect="equal")
    if 0 < len(lines) <= _MAX_CURVES:
        axes.legend(lines.values(), map(shortened, lines), loc="lower right", fontsize="small")


def map_gallery(entries: Sequence[Data], folder: Path, caption: str = "") -> Gallery:
    """The pictures that `save_maps` wrote into the run's folder."""
    pictures = [(read_image(folder / e["file"]), f"{e['image']}: {e['caption']}") for e in entries]
    return Gallery(pictures, f"{caption} {MAP_LEGEND}".strip())


def protocol_blocks(data: Data) -> list[Block]:
    """The first lines of a summary: the protocol, the classes that were not tested, cautions."""
    blocks: list[Block] = [data["label"]]
    if untested := ", ".join(data["untested"]):
        blocks.append(f"Not tested, and so left out of the test metrics: {untested}.")
    return blocks + data["cautions"]


def data_section(data: Data) -> Section:
    """The classes and the notes of `results["data"]`."""
    columns = ["name", "images"] if data["image_level"] else ["name", "images", "groups"]
    rows = [[each[column] for column in columns] for each in data["classes"]]
    split = "split by image" if data["image_level"] else f"in {data['groups']} groups"
    header = ["Class", "Images", "Groups"][: len(columns)]
    return Section(
        "Data", [Table(header, rows, f"{data['images']} images, {split}."), *data["notes"]]
    )


def shortened(name: str) -> str:
    return name if len(name) <= 28 else f"{name[:27]}…"
