"""The report of a segmentation run."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure

from hpkern.recipes.reporting.page import Block, Plot, Section, Table


def sections(results: dict[str, Any], folder: Path) -> list[Section]:
    pools = results["pools"]
    by_label = zip(results["labels"], *(p["dice_by_label"] for p in pools.values()), strict=True)
    details: list[Block] = [
        Table(("Label", *pools), list(by_label), "Mean test Dice."),
        Plot(_cases(pools), "Each test case's Dice, averaged over the seeds."),
    ]
    shown = Plot(pictures(results, folder), "The first test cases, under the first seed.")
    return [_summary(results), Section("Labels and cases", details), Section("Pictures", [shown])]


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
    table = Table(("Pool", *estimates.values(), "HD95, mm", "ms per step"), rows, caption)
    return Section("Summary", [*filter(None, [results["note"]]), data, table])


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
    """A row for each pictured case: its image, its labels, and what each pool found."""
    trainings = results["trainings"][: len(results["pools"])]
    tested = [
        torch.load(folder / each["name"] / "test.pt", weights_only=True) for each in trainings
    ]
    shown = [index for index, case in enumerate(tested[0]) if case["slices"]]
    columns = 2 + len(trainings)
    side = min(2.8, 11 / columns)
    figure = Figure(figsize=(side * columns, side * len(shown) + 0.3), layout="constrained")
    label_ids = results["segmenter"]["label_ids"]
    for index, row in zip(shown, figure.subplots(len(shown), columns, squeeze=False), strict=True):
        first = tested[0][index]["slices"]
        panels = [(results["test"][index]["case"], None), ("labels", first["truth"])]
        for training, cases in zip(trainings, tested, strict=True):
            dice = torch.tensor(cases[index]["dice"]).nanmean()
            panels.append((f"{training['pool']}: Dice {dice:.3f}", cases[index]["slices"]["found"]))
        for axes, (title, labels) in zip(row, panels, strict=True):
            axes.imshow(first["image"].numpy(), cmap="gray", vmin=0, vmax=1, aspect=first["aspect"])
            if labels is not None:
                axes.imshow(_coloured(labels.numpy(), label_ids), aspect=first["aspect"])
            axes.set_title(title, fontsize=10)
            axes.set_axis_off()
    return figure


def _coloured(labels: np.ndarray, label_ids: list[int]) -> np.ndarray:
    classes = np.searchsorted(label_ids, labels)
    return matplotlib.colormaps["tab10"]((classes - 1) % 10, alpha=np.where(classes > 0, 0.65, 0))
