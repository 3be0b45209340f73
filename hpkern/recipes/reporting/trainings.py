"""The sections that end every report: the trainings' curves and times, and the settings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hpkern.recipes.reporting.page import Plot, Section, Table

_MAX_NAMED_CURVES = 10  # the colours repeat beyond


def sections(trainings: Mapping[str, Mapping[str, Any]], settings: dict[str, Any]) -> list[Section]:
    values = [(name.replace("_", "-"), _as_flag(value)) for name, value in settings.items()]
    listed = Section("Settings", [Table(("Setting", "Value"), values)])
    return [_trainings(trainings), listed] if trainings else [listed]


def _as_flag(value: Any) -> str | None:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return None if value is None else str(value)


def _trainings(trainings: Mapping[str, Mapping[str, Any]]) -> Section:
    rows = [
        (
            name,
            record["steps"],
            record["best_step"],
            None if record["best_error"] is None else f"{record['best_error']:.4g}",
            f"{1000 * record['seconds_per_step']:.1f}",
            f"{record['loading_share']:.0%}",
        )
        for name, record in trainings.items()
    ]
    header = ("Training", "Steps", "Chosen step", "Validation error", "ms per step", "Loading")
    note = "The time is the median step, with its loading of data and without validation."
    table = Table(header, rows, note, list(trainings))
    return Section("Training", [Plot(_curves(trainings)), table])


def _curves(trainings: Mapping[str, Mapping[str, Any]]) -> Figure:
    panels = [("history", "loss", "training loss")]
    if any(record["validation"] for record in trainings.values()):
        panels.append(("validation", "error", "validation error"))
    figure = Figure(figsize=(10.5, 3.4), layout="constrained")
    for axes, (curve, term, label) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        for record in trainings.values():
            points = np.array([(each["step"], each[term]) for each in record[curve]], float)
            axes.plot(*points.reshape(-1, 2).T, ".-" if len(points) < 30 else "-", linewidth=1)
        axes.set(xlabel="step", ylabel=label)
    if len(trainings) <= _MAX_NAMED_CURVES:
        figure.legend(figure.axes[0].lines, trainings, loc="outside right upper", frameon=False)
    return figure
