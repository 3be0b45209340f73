"""The report of the transfer-learning study."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hpkern.recipes.classification import report as blocks
from hpkern.recipes.classification.report import METRICS, Data
from hpkern.recipes.reporting.page import Block, Plot, Section, Table, cell

_LEVEL = 0.05
_PLOTS_PER_ROW = 3


def sections(results: dict[str, Any], folder: Path) -> list[Section]:
    return [
        Section("Summary", _summary(results)),
        Section("Splits", _splits(results)),
        Section("ROC curves", [_roc_plot(results["arms"])]),
        Section("Classes", _classes(results["arms"])),
        Section("Maps", _maps(results, folder)),
        blocks.data_section(results["data"]),
    ]


def _summary(results: Data) -> list[Block]:
    arms, count = results["arms"], len(results["splits"])
    widened = " that allow for their overlap" if results["data"]["protocol"] == "honest" else ""
    basis = (
        f"Means over {count} splits, with 95% t intervals{widened}." if count > 1 else "One split."
    )
    baseline = arms[results["featured"]]["mean"]["majority_baseline"]["value"]
    positive = blocks.positive_note(_positive(arms))
    caption = f"{basis} Always answering the largest class scores {baseline:.3f}. {positive}"
    means = {name: arm["mean"] for name, arm in arms.items()}
    summary = [
        *blocks.protocol_blocks(results["data"]),
        blocks.metrics_table(means, caption, first="Arm", trainings=[*arms]),
    ]
    if results["tests"]:
        summary.append(_tests_table(results["tests"]))
    if (distinct := results["distinct_test_sets"]) < count:
        summary.append(
            f"The data allow only {distinct} different test sets, so some of the {count} splits "
            "repeat one, and the intervals and tests overstate the evidence."
        )
    unvalidated = [
        str(n) for n, split in enumerate(results["splits"], 1) if not split["validation"]
    ]
    if unvalidated and results["data"]["protocol"] == "honest":
        summary.append(
            f"Too few groups for validation in split {', '.join(unvalidated)}: there the middle "
            "rate and the last epoch were used."
        )
    return summary


def _positive(arms: Data) -> str | None:
    return next(iter(arms.values()))["splits"][0]["scores"]["positive"]


def _tests_table(tests: list[Data]) -> Table:
    corrected = "p_holm" in tests[0]
    levels = {"p": "p", "p_holm": "Holm's p"} if corrected else {"p": "p"}

    def verdict(test: Data) -> str:
        if math.isnan(test["p"]):
            return "no test possible"
        if test["p_holm" if corrected else "p"] >= _LEVEL:
            return "no difference shown"
        return "pretrained is better" if test["difference"] > 0 else "scratch is better"

    def p_value(p: float) -> str:
        return "<0.001" if p < 0.001 else cell(p)

    rows = [
        [
            *(test["backbone"], METRICS[test["metric"]], test["difference"], test["t"]),
            *(p_value(test[level]) for level in levels),
            verdict(test),
        ]
        for test in tests
    ]
    header = ["Backbone", "Metric", "Pretrained − scratch", "t", *levels.values()]
    caption = "Two-sided paired t-tests over the splits, " + (
        f"with Nadeau and Bengio's correction for shared data and Holm's for {len(tests)} tests."
        if corrected
        else "uncorrected."
    )
    return Table([*header, f"At {_LEVEL}"], rows, caption, [test["backbone"] for test in tests])


def _splits(results: Data) -> list[Block]:
    trials = [trial for arm in results["arms"].values() for trial in arm["splits"]]
    sizes = [[n, *split.values()] for n, split in enumerate(results["splits"], start=1)]
    overall = {trial["model"]: trial["scores"]["overall"] for trial in trials}
    units = "images" if results["data"]["image_level"] else "groups"
    caption = f"Each test set, with 95% intervals from a bootstrap over its {units}."
    shown: list[Block] = [
        _scatter(results["arms"]),
        Table(["Split", "Training images", "Validation", "Test"], sizes),
        blocks.metrics_table(overall, caption, first="Model", trainings=[*overall]),
    ]
    if any(trial["scores"]["flags"] for trial in trials):
        shown.append(_flags_table(trials))
    if compared := [trial for trial in trials if len(trial["tried"]) > 1]:
        shown.append(_rates_table(compared))
    return shown


def _flags_table(trials: list[Data]) -> Table:
    models: dict[str, list[str]] = {}
    for trial in trials:
        for flag in trial["scores"]["flags"]:
            models.setdefault(flag, []).append(trial["model"])
    rows = [
        [flag, "all" if len(names) == len(trials) else ", ".join(names)]
        for flag, names in models.items()
    ]
    return Table(["Note", "Models"], rows)


def _rates_table(trials: list[Data]) -> Table:
    rows = [
        [
            trial["model"],
            *(
                "diverged" if math.isinf(each["error"]) else each["error"]
                for each in trial["tried"]
            ),
            f"{trial['rate']:g}",
        ]
        for trial in trials
    ]
    header = ["Model", *(f"{each['rate']:g}" for each in trials[0]["tried"]), "Chosen rate"]
    return Table(header, rows, "The lowest validation cross-entropy at each learning rate.")


def _scatter(arms: Data) -> Plot:
    figure = Figure((10.5, 1 + 0.4 * len(arms)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, metric in zip(panels, ("accuracy", "auc"), strict=True):
        for row, arm in enumerate(arms.values()):
            values = [trial["scores"]["overall"][metric]["value"] for trial in arm["splits"]]
            colour = "C1" if arm["start"] == "pretrained" else "C0"
            axes.plot(values, [row] * len(values), "o", color=colour, alpha=0.6)
            axes.plot(arm["mean"][metric]["value"], row, "k|", markersize=16)
        axes.set(xlabel=METRICS[metric], ylim=(len(arms) - 0.5, -0.5))
    panels[0].set_yticks(range(len(arms)), list(arms))
    return Plot(figure, "A dot for each split, and a bar at their mean.")


def _grid(count: int, side: float) -> tuple[Figure, list[Any]]:
    columns = min(count, _PLOTS_PER_ROW)
    rows = math.ceil(count / columns)
    figure = Figure((side * columns, side * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _roc_plot(arms: Data) -> Plot:
    """With two classes a panel compares a backbone's starts; with more, one arm's classes."""
    panels: dict[str, dict[str, list[Data]]] = {}
    positive = _positive(arms)
    for name, arm in arms.items():
        for scores in (trial["scores"] for trial in arm["splits"]):
            panel = panels.setdefault(name if positive is None else arm["backbone"], {})
            for class_name in scores["classes"] if positive is None else [positive]:
                curves = panel.setdefault(class_name if positive is None else arm["start"], [])
                curves += [scores["roc"][class_name]] if class_name in scores["roc"] else []
    figure, grid = _grid(len(panels), 3.6)
    for axes, (title, named) in zip(grid, panels.items(), strict=True):
        blocks.draw_roc(axes, named)
        axes.set_title(title, fontsize="medium")
    note = blocks.positive_note(positive) or "Each class is set against the rest."
    return Plot(figure, f"A curve for each split. {note}")


def _classes(arms: Data) -> list[Block]:
    figure, grid = _grid(len(arms), 3.8)
    rows = []
    for axes, (name, arm) in zip(grid, arms.items(), strict=True):
        scores = [trial["scores"] for trial in arm["splits"]]
        classes = scores[0]["classes"]
        blocks.draw_confusion(axes, np.sum([each["confusion"] for each in scores], 0), classes)
        axes.set_title(name, fontsize="medium")
        for class_name in classes:
            if tested := [
                s["per_class"][class_name] for s in scores if class_name in s["per_class"]
            ]:
                means = np.mean([[each["value"] for each in t.values()] for t in tested], 0)
                rows.append([name, class_name, len(tested), *means.tolist()])
    header = ["Arm", "Class", "Splits", "Precision", "Recall", "F1", "AUC"]
    caption = "Means over the splits that tested the class; n/a if a ratio was undefined in one."
    return [
        Plot(figure, "Confusion matrices, summed over the splits. Shades are shares of a row."),
        Table(header, rows, caption),
    ]


def _maps(results: Data, folder: Path) -> list[Block]:
    name = results["featured"]
    side = results["arms"][name]["map_size"]
    shown: list[Block] = [
        f"The most confident predictions of {name} on test images. "
        f"Its maps have {side}×{side} positions"
        + ("." if side > 1 else ", and so show nothing; train with a larger --size.")
    ]
    captions = {
        "right": "Right predictions: the image, and its class's map.",
        "wrong": "Wrong predictions: the image, the predicted class's map, and the true class's.",
    }
    for kind, entries in results["maps"].items():
        if entries:
            shown += [captions[kind], blocks.map_gallery(entries, folder)]
    return shown
