"""The report of a segmentation run."""

import math
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from hpkern.recipes.reporting.page import Block, Plot, Section, Table
from hpkern.recipes.segmentation.summary import arm_of

_PICTURED_CASES = 4
_LEGEND_COLUMNS = 5


def sections(results: dict[str, Any], folder: Path) -> list[Section]:
    pools = results["pools"]
    by_label = zip(results["labels"], *(p["dice_by_label"] for p in pools.values()), strict=True)
    details: list[Block] = [
        Table(("Label", *pools), list(by_label), "Mean test Dice."),
        Plot(_cases(pools), "Each test case's Dice, averaged over the seeds."),
    ]
    shown = Plot(
        pictures(results, folder), "The test cases of the lowest Dice, under the first seed."
    )
    return [
        _summary(results),
        Section("Labels and cases", details),
        Section("Worst cases", [shown]),
    ]


def _summary(results: dict[str, Any]) -> Section:
    pools, cases, segmenter = results["pools"], results["cases"], results["segmenter"]
    seeds = len(results["trainings"]) // len(pools)
    estimates = {"dice": "Test Dice"}
    if len(pools) > 1:
        estimates["gain"] = f"Gain on {next(iter(pools))}"
    if seeds > 1:
        estimates |= {f"{key}_over_seeds": f"{name}, over seeds" for key, name in estimates.items()}
    rows = [
        (
            name,
            *(pool[key] for key in estimates),
            pool["hd95"],
            f"{1e3 * pool['seconds_per_step']:.0f}",
        )
        for name, pool in pools.items()
    ]
    caption = (
        "Dice is the mean over labels, cases and seeds, in each case's own grid. The 95% intervals "
        "resample the test subjects; those over seeds are t intervals. HD95 is the median."
    )
    data = (
        f"Cases: {cases['train']} for training, {cases['validation']} for validation and "
        f"{cases['test']} for the test. Seeds: {seeds}. Patches: "
        f"{'×'.join(map(str, segmenter['patch']))} voxels of "
        f"{'×'.join(f'{each:.3g}' for each in segmenter['spacing'])} mm."
    )
    table = Table(("Pool", *estimates.values(), "HD95, mm", "ms per step"), rows, caption, [*pools])
    return Section("Summary", [results["note"], data, table, *_gain_in_time(pools)])


def _gain_in_time(pools: dict[str, Any]) -> list[str]:
    """A sentence on hpkern.accelerate, if the run compares it with stock PyTorch."""
    baseline = next(iter(pools))
    if not baseline.endswith("-stock"):
        return []
    stock, ours = pools[baseline], pools[baseline.removesuffix("-stock")]
    gain = stock["seconds_per_step"] / ours["seconds_per_step"]
    return [
        f"With hpkern.accelerate, the same network trained {gain:.1f}× as fast, "
        f"to a Dice of {ours['dice']['value']:.3f} against {stock['dice']['value']:.3f}."
    ]


def _cases(pools: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(8, 1 + 0.5 * len(pools)), layout="constrained")
    axes = figure.subplots()
    for row, pool in enumerate(pools.values()):
        dice = pool["dice_by_case"]
        axes.plot(dice, row + np.linspace(-0.2, 0.2, len(dice) + 2)[1:-1], "o", alpha=0.6, ms=4)
    axes.set(
        xlabel="Dice", yticks=range(len(pools)), yticklabels=pools, ylim=(len(pools) - 0.5, -0.5)
    )
    return figure


def pictures(results: dict[str, Any], folder: Path) -> Figure:
    """A row for each of the worst cases: its image, its labels, and what each pool found."""
    trainings = results["trainings"][: len(results["pools"])]
    tested = [
        torch.load(folder / each["name"] / "test.pt", weights_only=True) for each in trainings
    ]
    by_case = list(zip(*tested, strict=True))
    dice = torch.tensor([[each["dice"] for each in case] for case in by_case]).nanmean(2)
    # A training that was tested in format 1 kept the slices of only a few cases.
    worst_first = dice.nanmean(1).nan_to_num(1).argsort(stable=True).tolist()
    shown = [i for i in worst_first if all(each["slices"] for each in by_case[i])][:_PICTURED_CASES]
    rows: list[list[tuple[str, Any]]] = [
        [
            (results["test"][index]["case"], None),
            ("labels", by_case[index][0]["slices"]["truth"]),
            *(
                (f"{arm_of(training)}: Dice {score:.3f}", each["slices"]["found"])
                for training, each, score in zip(
                    trainings, by_case[index], dice[index], strict=True
                )
            ),
        ]
        for index in shown
    ]
    colours = _colours([labels for row in rows for _, labels in row[1:]])
    side, legend_rows = min(2.8, 11 / len(rows[0])), math.ceil(len(colours) / _LEGEND_COLUMNS)
    height = side * len(rows) + 0.4 + 0.25 * legend_rows
    figure = Figure(figsize=(side * len(rows[0]), height), layout="constrained")
    grid = figure.subplots(len(rows), len(rows[0]), squeeze=False)
    for index, row, all_axes in zip(shown, rows, grid, strict=True):
        image, aspect = (by_case[index][0]["slices"][key] for key in ("image", "aspect"))
        for axes, (title, labels) in zip(all_axes, row, strict=True):
            axes.imshow(image.float().numpy(), cmap="gray", vmin=0, vmax=1, aspect=aspect)
            if labels is not None:
                axes.imshow(_coloured(labels.numpy(), colours), aspect=aspect)
            axes.set_title(title, fontsize=10)
            axes.set_axis_off()
    names = dict(zip(results["segmenter"]["label_ids"][1:], results["labels"], strict=True))
    if colours:
        swatches = [Patch(color=tuple(colour)) for colour in colours.values()]
        labels = [names[label] for label in colours]
        figure.legend(
            swatches, labels, loc="outside upper center", ncols=_LEGEND_COLUMNS, frameon=False
        )
    return figure


def _colours(maps: list[Tensor]) -> dict[int, np.ndarray]:
    """A colour of its own for each label that these slices show."""
    ids = sorted({label for each in maps for label in each.unique().tolist()} - {0})
    if len(ids) <= 10:
        return dict(zip(ids, matplotlib.colormaps["tab10"](range(len(ids))), strict=True))
    # Steps of the golden ratio keep neighbouring ids, which are often neighbours, far apart.
    return dict(
        zip(ids, matplotlib.colormaps["turbo"](np.arange(len(ids)) * 0.618 % 1), strict=True)
    )


def _coloured(labels: np.ndarray, colours: dict[int, np.ndarray]) -> np.ndarray:
    rgba = np.zeros((*labels.shape, 4))
    for label, colour in colours.items():
        rgba[labels == label] = (*colour[:3], 0.65)
    return rgba
