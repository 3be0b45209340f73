"""The report of the stain study."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hpkern.data.folders import first_few
from hpkern.data.images import read_image
from hpkern.recipes.classification.report import interval
from hpkern.recipes.reporting.page import Block, Plot, Section, Table
from hpkern.recipes.stain_study.scoring import trainings_of

EXAMPLES = "examples.png"

_SITES_IN_A_TABLE = 8
_RANKS = ("Global rank", "Average rank", "Worst rank")
_EFFECTS = (
    "Changes in the mean AUC, with 95% t intervals over the repeats and over the test sites. A "
    "verdict needs both to exclude zero, or with one site the first. They are not adjusted for the "
    "number of rows."
)
_CONFOUNDING = (
    "Sites can differ in more than stain. Where they also differ in organ, preparation or "
    "patients, as TCGA's tissue-source sites do, those are confounded with the site."
)

Data = Mapping[str, Any]


def sections(results: Data, folder: Path) -> list[Section]:
    return [
        Section("Summary", _summary(results)),
        *_optional("Does normalisation help?", results["normalizer_effects"]),
        Section("AUC at each site", _by_site(results)),
        Section("Cost", [_cost(results)]),
        Section("Colours", [_colours(results), _examples(results, folder)]),
    ]


def design(data: Data) -> str:
    trained, tested = (
        f"{first_few(data[part])} ({sum(data['images'][site] for site in data[part])} images)"
        for part in ("train_sites", "test_sites")
    )
    task = (
        "is a patch's centre inside the mask?"
        if data["from_masks"]
        else f"which of {len(data['classes'])} classes is an image?"
    )
    return f"Training sites: {trained}. Test sites: {tested}. The task: {task}"


def _summary(results: Data) -> list[Block]:
    header = ("Pair", *_RANKS, "Mean AUC (over repeats)", "Mean AUC (over sites)", "Worst site")
    rows = [
        (
            name,
            *_ranks(pair),
            interval(pair["over_repeats"]),
            interval(pair["over_sites"]),
            float(np.mean(pair["auc"], 0).min()),
        )
        for name, pair in _best_first(results["pairs"])
    ]
    caption = (
        "Pairs are ranked at each test site by their mean over the repeats. The global rank is "
        "the mean of the average and the worst of those ranks. Brackets hold 95% t intervals."
    )
    blocks: list[Block] = [design(results["data"]), *results["data"]["notes"]]
    trainings = [trainings_of(name) for name, _ in _best_first(results["pairs"])]
    blocks.append(Table(header, rows, caption, trainings))
    if tasks := results["over_tasks"]:
        blocks.append(_over_tasks(tasks))
    if effects := results["augmentation_effects"]:
        blocks += ["Does colour augmentation help?", _effects(effects)]
    return [*blocks, _CONFOUNDING]


def _over_tasks(tasks: Data) -> Table:
    pairs = dict(_best_first(tasks["pairs"]))
    rows = [(name, *_ranks(pair), *pair["auc"]) for name, pair in pairs.items()]
    caption = "The ranking over the tasks, with each task's mean AUC."
    if tasks["problems"]:
        caption += f" It also rests on the other studies' {first_few(tasks['problems'])}."
    return Table(("Pair", *_RANKS, *tasks["tasks"]), rows, caption, [*map(trainings_of, pairs)])


def _best_first(pairs: Data) -> list[tuple[str, Data]]:
    return sorted(
        pairs.items(), key=lambda item: (item[1]["rank"]["overall"], -np.mean(item[1]["auc"]))
    )


def _ranks(pair: Data) -> list[str]:
    return [f"{pair['rank'][name]:.1f}" for name in ("overall", "average", "worst")]


def _optional(title: str, effects: Sequence[Data]) -> list[Section]:
    return [Section(title, [_effects(effects)])] if effects else []


def _effects(effects: Sequence[Data]) -> Table:
    rows = [
        (
            each["pairs"][0]
            if len(each["pairs"]) == 1
            else f"mean of the next {len(each['pairs'])}",
            each["baseline"],
            f"{each['over_repeats']['value']:+.3f}",
            _bounds(each["over_repeats"]),
            _bounds(each["over_sites"]),
            each["verdict"],
        )
        for each in effects
    ]
    header = ("Pair", "Against", "Change", "Over repeats", "Over sites", "Verdict")
    trainings = [trainings_of(*each["pairs"], each["baseline"]) for each in effects]
    return Table(header, rows, _EFFECTS, trainings)


def _bounds(estimate: Data) -> str | None:
    low, high = np.array([estimate["low"], estimate["high"]], float)
    return None if np.isnan(low) else f"{low:+.3f} to {high:+.3f}"


def _by_site(results: Data) -> list[Block]:
    sites = results["data"]["test_sites"]
    means = {name: np.mean(pair["auc"], 0) for name, pair in _best_first(results["pairs"])}
    figure = Figure(figsize=(10.5, 1 + 0.3 * len(means)), layout="constrained")
    axes = figure.subplots()
    for row, aucs in enumerate(means.values()):
        axes.scatter(aucs, np.full(len(aucs), row), color="tab:blue", alpha=0.5, linewidths=0)
        axes.scatter(aucs.mean(), row, color="black", marker="|", s=200)
    axes.set_yticks(range(len(means)), means)
    axes.set(xlabel="AUC", ylim=(len(means) - 0.5, -0.5))
    parts = [slice(i, i + _SITES_IN_A_TABLE) for i in range(0, len(sites), _SITES_IN_A_TABLE)]
    return [
        Plot(figure, "A dot is a test site's mean over the repeats, and a bar the sites' mean."),
        *(
            Table(
                ("Pair", *sites[part]),
                [(name, *aucs[part]) for name, aucs in means.items()],
                trainings=[*map(trainings_of, means)],
            )
            for part in parts
        ),
    ]


def _cost(results: Data) -> Table:
    rows = []
    for name, pair in results["pairs"].items():
        normalizer = results["normalizers"][pair["normalizer"]]
        seconds = (pair["training_seconds"], normalizer["fit_seconds"], normalizer["seconds"])
        per_megapixel = 1000 * normalizer["seconds"] / normalizer["megapixels"]
        rows.append((name, *(f"{each:.1f}" for each in (sum(seconds), *seconds, per_megapixel))))
    header = ("Pair", "Total, s", "Training, s", "Fitting, s", "Normalising, s", "ms a megapixel")
    caption = (
        "Wall time for one repeat: its steps at their median time, augmentation included; fitting "
        "the normaliser; and normalising every image once. The last recurs for each new image."
    )
    return Table(header, rows, caption)


def _colours(results: Data) -> Plot:
    normalizers, trained = results["normalizers"], results["data"]["train_sites"]
    columns = min(len(normalizers), 3)
    rows = -(-len(normalizers) // columns)
    figure = Figure(figsize=(10.5, 3.5 * rows), layout="constrained")
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, (name, each) in zip(grid, normalizers.items(), strict=False):
        most_named = 40 if name == "identity" else 10  # normalising crowds the sites together
        for site, (red, green, blue) in each["colours"].items():
            place = (red - blue, (red + green + blue) / 3)
            marker, size, order = ("*", 300, 3) if site in trained else ("o", 90, 2)
            colour = np.clip([red, green, blue], 0, 255) / 255
            axes.scatter(*place, size, [colour], marker=marker, edgecolors="black", zorder=order)
            if len(each["colours"]) <= most_named:
                axes.annotate(site[:16], place, (6, 3), textcoords="offset points", fontsize=7)
        axes.set_title(f"{_stage(name)}: spread {each['spread']:.1f}", fontsize=10)
        axes.tick_params(labelbottom=True)
    for axes in grid[len(normalizers) :]:
        axes.remove()
    figure.supxlabel("red minus blue, in levels", fontsize=10)
    figure.supylabel("brightness, in levels", fontsize=10)
    caption = (
        "Each site's mean tissue colour, before and after normalising; stars are training sites. "
        "The spread is the standard deviation over the sites, averaged over red, green and blue."
    )
    return Plot(figure, caption)


def _examples(results: Data, folder: Path) -> Plot:
    names, sites = results["normalizers"], results["example_sites"]
    figure = Figure(
        figsize=(1.2 + 0.93 * len(sites), 0.4 + 0.93 * len(names)), layout="constrained"
    )
    axes = figure.subplots()
    axes.imshow(read_image(folder / EXAMPLES), extent=(0, len(sites), len(names), 0))
    axes.set_xticks(np.arange(len(sites)) + 0.5, [site[:10] for site in sites])
    axes.set_yticks(np.arange(len(names)) + 0.5, map(_stage, names))
    return Plot(figure, "A corner of one image of a training site, then of the first test sites.")


def _stage(normalizer: str) -> str:
    return "before" if normalizer == "identity" else normalizer
