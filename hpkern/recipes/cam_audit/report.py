"""The report of `hpkern train cam-audit`."""

from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from hpkern.recipes.cam_audit.predict import HEADS
from hpkern.recipes.classification import report as classification
from hpkern.recipes.classification.report import Data, interval
from hpkern.recipes.reporting.page import Block, Plot, Section, Table, cell

_CURVE_TITLES = {
    "training_loss": "training cross-entropy",
    "validation_loss": "validation cross-entropy",
    "test_accuracy": "test accuracy",
}
_MAX_NAMED_FOLDS = 10


def sections(results: Data, folder: Path) -> list[Section]:
    return [
        _summary(results),
        _relevance(results),
        *_gallery(results, folder),
        Section("The network", classification.score_blocks(results["network"])),
        _folds(results),
        classification.data_section(results["data"]),
    ]


def _summary(results: Data) -> Section:
    network, mode = results["network"], results["relevance"]["mode"]
    rows = [_row(results, "Network", network)]
    if "map_network" in results:
        rows.append(_row(results, "Network at the maps' epoch", results["map_network"]))
    rows.append(_row(results, f"Maps ({mode})", results["maps"][mode]))
    trainings: list[str | list[str]] = [HEADS] * len(rows)
    if "all_positive" in results:
        trainings.append([])
        rows.append(_row(results, f"Always {network['positive']}", results["all_positive"]))
    accuracies = ", ".join(cell(fold["accuracy"]) for fold in results["folds"])
    blocks: list[Block] = [
        *classification.protocol_blocks(results["data"]),
        f"Accuracy of the folds: {accuracies}; mean {cell(results['mean_fold_accuracy'])}.",
        replace(_scores_table(results, rows), trainings=trainings),
        f"Maps and network agree on {results['maps'][mode]['agreement']:.1%} of the images. "
        f"Disagreements: {results['disagreements']}. Near ties: {results['near_ties']}.",
    ]
    if results["localization"]:
        blocks.append(_localization(results["localization"]))
    return Section("Summary", blocks)


def _row(results: Data, name: str, scores: Data) -> list[str]:
    positive = results["network"]["positive"]
    ratios = scores["overall"] if positive is None else scores["per_class"][positive]
    estimates = [scores["overall"]["accuracy"], *(ratios[k] for k in ("precision", "recall", "f1"))]
    return [name, *map(interval, estimates)]


def _scores_table(results: Data, rows: list[list[str]], *more_columns: str) -> Table:
    network = results["network"]
    units = network["units"]
    averaging = classification.positive_note(network["positive"]) or "Ratios are macro averages."
    return Table(
        ["Labels from", "Accuracy", "Precision", "Recall", "F1", *more_columns],
        rows,
        f"{network['images']} held-out images of all folds; 95% intervals from a bootstrap over "
        f"{units}. {averaging} The maps' label is the class of the largest relevance index.",
    )


def _localization(found: Data) -> Table:
    rows = [
        [
            name,
            each["images"],
            interval(each["peak"]),
            each["chance"]["value"],
            _signed(each["above_chance"]),
            each["centre"]["value"],
        ]
        for name, each in [("All", found["all"]), *found["by_true_class"].items()]
    ]
    return Table(
        ["True class", "Masks", "Peak on the mask", "Chance", "Difference", "Image's centre"],
        rows,
        "How often the true class's map peaks on the mask, beside a random cell of the map and "
        "the image's centre. Images with no mask, or an empty one, are left out.",
    )


def _signed(estimate: Data) -> str:
    value, low, high = (cell(estimate[key]) for key in ("value", "low", "high"))
    return value if low == cell(None) else f"{value} ({low} to {high})"


def _gallery(results: Data, folder: Path) -> list[Section]:
    caption = (
        "Disagreements between maps and network come first, then near ties, then the network's "
        "mistakes."
    )
    if not results["gallery"]:
        return []
    return [Section("Maps", [classification.map_gallery(results["gallery"], folder, caption)])]


def _relevance(results: Data) -> Section:
    relevance = results["relevance"]
    spread = f"95% intervals from a bootstrap over {results['network']['units']}"
    if results["data"]["protocol"] == "paper":
        spread = "the paper's mean ± 1.96 sd / √N, which takes the images for independent"
    parts = [("All", relevance["all"]), *relevance.get("by_true_class", {}).items()]
    rows = [
        [true, name, each["images"], interval(each), each["sd"]]
        for true, summary in parts
        for name, each in summary.items()
        if len(summary) == 2 or summary is relevance["all"] or name == true
    ]
    modes = [
        [*_row(results, f"Maps ({mode})", scores), cell(scores["agreement"])]
        for mode, scores in results["maps"].items()
    ]
    return Section(
        "The relevance index",
        [
            "Each class's share of an image's maps. It is neither a probability nor a lesion's "
            "area, and says nothing about where a map points. Maps omit the head's bias, which "
            "alone makes the evidence index of two classes disagree with the network.",
            Table(
                ["True class", "Index of", "Images", "Mean", "Deviation"],
                rows,
                f"The {relevance['mode']} index, with {spread}.",
            ),
            _scores_table(results, modes, "Agrees with network"),
            "evidence is the share of what separates the classes, and area the share of the image "
            "that votes for a class. minmax stretches each map by itself, which discards the "
            "logit; it is shown for comparison only.",
        ],
    )


def _folds(results: Data) -> Section:
    folds = results["folds"]
    columns = {"train": "Training", "validation": "Validation", "test": "Test", "epoch": "Epoch"}
    if results["data"]["protocol"] == "paper":
        columns["map_epoch"] = "Maps' epoch"
        rule = "The epoch has the lowest training error, and the maps' the best test accuracy."
    else:
        rule = (
            "The epoch has the lowest validation error; without validation images it is the last."
        )
    columns["accuracy"] = "Accuracy"
    rows = [[number, *(fold[key] for key in columns)] for number, fold in enumerate(folds, 1)]
    trainings = [f"{HEADS}/fold{row[0]}" for row in rows]
    table = Table(["Fold", *columns.values()], rows, rule, trainings)
    return Section("Folds", [table, _curves(folds)])


def _curves(folds: list[Data]) -> Plot:
    names = [name for name in _CURVE_TITLES if any(name in fold["curves"] for fold in folds)]
    figure = Figure((10.5, 3.2), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        for number, fold in enumerate(folds):
            if values := fold["curves"].get(name):
                marked = [fold["map_epoch" if name == "test_accuracy" else "epoch"] - 1]
                epochs = range(1, len(values) + 1)
                axes.plot(epochs, values, "o-", color=f"C{number}", markevery=marked, linewidth=1)
        axes.set(xlabel="epoch", ylabel=_CURVE_TITLES[name])
    if len(folds) <= _MAX_NAMED_FOLDS:
        labels = [f"fold {number + 1}" for number in range(len(folds))]
        figure.legend(figure.axes[0].lines, labels, loc="outside right upper", frameon=False)
    return Plot(figure, "Dots mark the chosen epochs.")
