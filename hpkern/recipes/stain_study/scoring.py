"""From logits to each site's AUC, and from those to rankings and comparisons."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from hpkern.metrics.classification import score
from hpkern.metrics.intervals import t_interval
from hpkern.recipes.runner import load_run
from hpkern.recipes.stain_study.ranking import global_ranks
from hpkern.recipes.stain_study.settings import WITHOUT_COLOUR_JITTER, Pair, Settings
from hpkern.recipes.stain_study.sites import Sites

Aucs = Mapping[Pair, np.ndarray]
"""For each pair, (repeats, sites)."""


def site_aucs(sites: Sites, logits: np.ndarray) -> list[float]:
    """One against the rest, weighted by class size. A labelled image has its mean logits."""
    images, labels = sites.test[:, 0], sites.test[:, 3]
    if not sites.from_masks:
        images, first, counts = np.unique(images, return_index=True, return_counts=True)
        logits, labels = np.add.reduceat(logits, first) / counts[:, None], labels[first]
    site_of, aucs = np.array(sites.site_of)[images], []
    for site in sites.test_sites:
        here = site_of == site
        scores = score(logits[here], labels[here], images[here], sites.classes, resamples=0)
        by_class = [each["auc"]["value"] for each in scores["per_class"].values()]
        sizes = np.unique(labels[here], return_counts=True)[1]
        aucs.append(float(np.average(by_class, weights=sizes)))
    return aucs


def estimate(values: np.ndarray) -> dict[str, Any]:
    """The mean of (repeats, sites) values, whose seeds and sites each leave it uncertain."""
    return {"over_repeats": t_interval(values.mean(1)), "over_sites": t_interval(values.mean(0))}


def augmentation_effects(aucs: Aucs) -> list[dict[str, Any]]:
    """Colour jitter against the fullest group without it, under the same normaliser.

    Where a normaliser has several kinds of jitter, their mean comes first.
    """
    effects = []
    for normalizer in dict.fromkeys(pair.normalizer for pair in aucs):
        own = [pair for pair in aucs if pair.normalizer == normalizer]
        plain = [
            pair for name in WITHOUT_COLOUR_JITTER for pair in own if pair.augmentation == name
        ]
        jittered = [pair for pair in own if pair not in plain]
        if plain:
            if len(jittered) > 1:
                effects.append(_effect(aucs, jittered, plain[-1]))
            effects += [_effect(aucs, [pair], plain[-1]) for pair in jittered]
    return effects


def normalizer_effects(aucs: Aucs) -> list[dict[str, Any]]:
    """Each normaliser against none, under the same augmentation."""
    baselines = {pair: Pair(pair.augmentation, "identity") for pair in aucs}
    return [
        _effect(aucs, [pair], baseline)
        for pair, baseline in baselines.items()
        if baseline in aucs and baseline != pair
    ]


def _effect(aucs: Aucs, pairs: Sequence[Pair], baseline: Pair) -> dict[str, Any]:
    change = estimate(np.mean([aucs[pair] for pair in pairs], 0) - aucs[baseline])
    repeats, sites = aucs[baseline].shape
    judged = list(change.values()) if sites > 1 else [change["over_repeats"]]
    helps = all(each["low"] > 0 for each in judged)
    hurts = all(each["high"] < 0 for each in judged)
    verdict = "helps" if helps else "hurts" if hurts else "unclear"
    if sites == 1:
        verdict += " at this site"
    return {
        "pairs": [str(pair) for pair in pairs],
        "baseline": str(baseline),
        "verdict": verdict if repeats > 1 else "needs two repeats",
        **change,
    }


def trainings_of(*pairs: str) -> list[str]:
    """The pairs' classifiers, and the one normaliser that is trained."""
    return [*pairs, *("network" for pair in pairs if pair.endswith("+network"))]


class _Mean(BaseModel):
    value: float


class _PairResults(BaseModel):
    over_repeats: _Mean


class _Results(BaseModel):
    pairs: dict[str, _PairResults]
    problems: dict[str, str] = {}


class OtherTask(NamedTuple):
    aucs: list[float]
    """The mean AUC of each of this study's pairs."""
    problems: dict[str, str]
    """What went wrong in those pairs' trainings, by their names."""


def read_other_tasks(settings: Settings) -> dict[Path, OtherTask]:
    tasks = {}
    for folder in settings.other_tasks or ():
        theirs = load_run(folder, Settings).results(_Results)
        names = [str(pair) for pair in settings.chosen_pairs]
        if missing := [name for name in names if name not in theirs.pairs]:
            raise ValueError(f"the study {folder} lacks the pairs {', '.join(missing)}")
        used = trainings_of(*names)
        tasks[folder] = OtherTask(
            [theirs.pairs[name].over_repeats.value for name in names],
            {name: each for name, each in theirs.problems.items() if name.split("/")[0] in used},
        )
    return tasks


def over_tasks(aucs: Aucs, others: Mapping[Path, OtherTask]) -> dict[str, Any]:
    own = [each.mean() for each in aucs.values()]
    means = np.array([own, *(task.aucs for task in others.values())]).T
    return {
        "tasks": ["this study", *(folder.name for folder in others)],
        "problems": [
            f"{folder.name}/{name} ({problem})"
            for folder, task in others.items()
            for name, problem in task.problems.items()
        ],
        "pairs": {
            str(pair): {"auc": row, "rank": rank}
            for pair, row, rank in zip(aucs, means, global_ranks(means), strict=True)
        },
    }
