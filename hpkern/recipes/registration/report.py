"""The report of a registration run."""

import statistics
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hpkern.recipes.reporting.page import Plot, Section, Table

_GRID_LINES = 20
_DEFINITIONS = (
    "Unregistered pairs have the centres of their fields of view on one another. "
    "HD95 is MONAI's, where every boundary voxel counts once; Learn2Reg weights the surface by "
    "area. NCC is the mean squared local correlation of the images. Folding is the share of voxels "
    "whose Jacobian determinant is not positive, and SDlogJ is Learn2Reg's. Times are medians."
)


def sections(results: dict[str, Any], folder: Path) -> list[Section]:
    caption = (
        "One slice of the first pairs, under the first seed. Solid outlines are an image's own "
        "labels, and dashed ones the fixed image's. The grid shows where each fixed voxel looks."
    )
    shown = Section("Pictures", [Plot(pictures(results, folder), caption)])
    return [_summary(results), *([_overlap(results)] if results["labels"] else []), shown]


def _summary(results: dict[str, Any]) -> Section:
    variants, has_labels = results["variants"], bool(results["labels"])
    if "aligned" in results:
        variants = {
            "unregistered": variants["unregistered"],
            "aligned": results["aligned"],
        } | variants
    of_labels = {"dice": "Dice", "gain": "Gain", "hd95": "HD95, mm"} if has_labels else {}
    rows = [
        (
            name,
            *(None if (name, key) == ("unregistered", "gain") else row[key] for key in of_labels),
            *(row[key] for key in ("ncc", "folding", "sdlogj")),
            *_milliseconds(results, name),
        )
        for name, row in variants.items()
    ]
    header = ("Variant", *of_labels.values(), "NCC", "Folding, %", "SDlogJ")
    caption = _DEFINITIONS
    if "aligned" in results:
        caption += " Aligned pairs have only the affine map that every network starts from."
    if has_labels:
        caption = (
            "Dice is the mean over labels, pairs and seeds, and the gain is on no registration. "
            "The 95% intervals resample the fixed images' subjects, and allow for pairs that "
            f"share a subject. {caption}"
        )
    notes = [results["note"], _protocol(results)]
    if results["scored_part"] == "train":
        notes.append(
            "NO HELD-OUT CASES: these scores are of training pairs, and so are optimistic."
        )
    elif results["scored_part"] == "validation":
        notes.append("NO TEST CASES: these scores are of the pairs that picked the checkpoint.")
    elif results["moves_training_cases"]:
        notes.append("With one test subject, only the fixed images are held out from training.")
    if lost := [
        f"{name} {row['lost_labels']}" for name, row in variants.items() if row["lost_labels"]
    ]:
        notes.append(f"Labels lost in warping, with Dice 0 and no HD95: {', '.join(lost)}.")
    table = Table((*header, "ms per step", "ms per pair"), rows, caption, [*variants])
    return Section("Summary", [*filter(None, notes), table])


def _milliseconds(results: dict[str, Any], name: str) -> list[str | None]:
    steps = [each["seconds_per_step"] for each in results["trainings"] if each["variant"] == name]
    if not steps:
        return [None, None]
    seconds = statistics.median(steps), results["variants"][name]["seconds"]
    return [f"{1e3 * each:.0f}" for each in seconds]


def _protocol(results: dict[str, Any]) -> str:
    cases, placement = results["cases"], results["placement"]
    moving = f"the atlas {results['atlas']}" if results["atlas"] else "another case"
    labels = "Training used no labels." if results["labels"] else "The pairs have no labels."
    return (
        f"Cases: {cases['train']} for training, {cases['validation']} for validation and "
        f"{cases['test']} for the test. Scored pairs: {len(results['pairs'])}, each moving "
        f"{moving} onto a subject. Seeds: {_seeds(results)}. Training box: "
        f"{'×'.join(map(str, placement['shape']))} voxels of "
        f"{'×'.join(f'{each:.3g}' for each in placement['spacing'])} mm. "
        f"{'Training used the labels.' if results['label_loss'] else labels}"
    )


def _seeds(results: dict[str, Any]) -> int:
    return len(results["trainings"]) // (len(results["variants"]) - 1)


def _overlap(results: dict[str, Any]) -> Section:
    variants = results["variants"]
    _, first, *others = variants
    columns = {"lead": f"Lead on {first}"} if others else {}
    if _seeds(results) > 1:
        columns["dice_over_seeds"] = "Dice, over seeds"
        columns |= {"lead_over_seeds": "Lead, over seeds"} if others else {}
    rows = [
        (
            name,
            *(None if name == first and "lead" in key else variants[name][key] for key in columns),
        )
        for name in (first, *others)
    ]
    caption = (
        "Paired differences in Dice. An interval over subjects says nothing about how far another "
        "seed would move it; --repeats adds t intervals over seeds."
    )
    table = Table(("Variant", *columns.values()), rows, caption, [first, *others])
    comparison = [table] if columns else []
    by_label = zip(
        results["labels"], *(row["dice_by_label"] for row in variants.values()), strict=True
    )
    return Section(
        "Overlap",
        [
            *comparison,
            Plot(_before_and_after(variants), "Each pair's Dice, averaged over the seeds."),
            Table(("Label", *variants), list(by_label), "Mean Dice."),
        ],
    )


def _before_and_after(variants: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    before = variants["unregistered"]["dice_by_pair"]
    for name in list(variants)[1:]:
        axes.plot(before, variants[name]["dice_by_pair"], "o", alpha=0.7, ms=4, label=name)
    limits = {"xlim": axes.get_xlim(), "ylim": axes.get_ylim()}
    axes.plot([0, 1], [0, 1], color="grey", linewidth=1, label="no change")
    axes.set(xlabel="unregistered Dice", ylabel="registered Dice", **limits)
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def pictures(results: dict[str, Any], folder: Path) -> Figure:
    """A row for each pictured pair: moving, fixed, each variant's result, and the first's field."""
    names = list(results["variants"])
    folders = [names[0], *(each["name"] for each in results["trainings"][: len(names) - 1])]
    tested = [torch.load(folder / each / "test.pt", weights_only=True) for each in folders]
    shown = [index for index, pair in enumerate(tested[0]) if pair["slices"]]
    columns, spacing = len(names) + 2, results["placement"]["spacing"]
    side = min(2.7, 13 / columns)
    height, width = tested[0][0]["slices"]["fixed"].shape
    tall = side * np.clip(height / width, 0.5, 1.5) + 0.45
    figure = Figure(figsize=(side * columns, tall * len(shown)), layout="constrained")
    for index, row in zip(shown, figure.subplots(len(shown), columns, squeeze=False), strict=True):
        pairs = [each[index] for each in tested]
        before = pairs[0]["slices"]
        _draw(row[1], before["fixed"], before["fixed_classes"])
        row[1].set_title(f"fixed\n{results['pairs'][index]['fixed']}", fontsize=9)
        for axes, name, pair in zip([row[0], *row[2:-1]], names, pairs, strict=True):
            _draw(axes, pair["slices"]["warped"], pair["slices"]["warped_classes"])
            _outline(axes, before["fixed_classes"], "dashed")
            dice = f"\nDice {torch.tensor(pair['dice']).nanmean():.3f}" if pair["dice"] else ""
            axes.set_title(f"{'moving' if name == names[0] else name}{dice}", fontsize=9)
        _draw_field(row[-1], pairs[1]["slices"]["right"], pairs[1]["slices"]["up"])
        row[-1].set_title(f"field\n{names[1]}", fontsize=9)
        for axes in row:
            axes.set_aspect(spacing[before["axes"][1]] / spacing[before["axes"][0]])
            axes.set_axis_off()
    return figure


def _draw(axes: Axes, image: torch.Tensor, classes: torch.Tensor) -> None:
    axes.imshow(image.numpy(), cmap="gray", vmin=0, vmax=1, origin="lower")
    _outline(axes, classes, "solid")


def _outline(axes: Axes, classes: torch.Tensor, style: str) -> None:
    if min(classes.shape) < 2:  # Matplotlib cannot draw contours in a single row
        return
    for each in classes[classes > 0].unique().tolist():
        colour = matplotlib.colormaps["tab10"](each % 10)
        mask = (classes == each).numpy()
        axes.contour(mask, [0.5], colors=[colour], linewidths=0.9, linestyles=style)


def _draw_field(axes: Axes, right: torch.Tensor, up: torch.Tensor) -> None:
    rows, columns = np.indices(right.shape)
    x, y = columns + right.numpy(), rows + up.numpy()
    step = max(1, max(x.shape) // _GRID_LINES)
    axes.plot(x[:, ::step], y[:, ::step], color="black", linewidth=0.5)
    axes.plot(x[::step].T, y[::step].T, color="black", linewidth=0.5)
    axes.set(xlim=(-0.5, x.shape[1] - 0.5), ylim=(-0.5, x.shape[0] - 0.5))
