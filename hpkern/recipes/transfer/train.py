"""Every arm on every split, and the tests that compare the two starts."""

import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from hpkern.data.images.image_set import ImageSet
from hpkern.data.splits import Split
from hpkern.metrics.intervals import holm, paired_test, t_interval
from hpkern.models.backbones import Classifier
from hpkern.recipes.classification import data, outputs
from hpkern.recipes.runner import Run, first_format, open_run
from hpkern.recipes.transfer.report import sections
from hpkern.recipes.transfer.settings import Arm, Settings
from hpkern.recipes.transfer.trial import Trial, most_confident

_PAPERS_FLAWS = (
    "One learning rate serves every arm, and the t-tests ignore that the splits share images."
)
_TESTED_METRICS = ("accuracy", "auc")


def train(settings: Settings, out: Path) -> dict[str, Any]:
    images = data.load(settings)
    splits = _splits(settings, images, first_format(out))
    pretrained = "pretrained" in settings.starts
    templates = {
        name: Classifier(name, len(images.classes), pretrained) for name in settings.backbones
    }
    map_sizes = {name: network.map_size(settings.size) for name, network in templates.items()}

    with open_run(settings, out, images.describe(splits), images.contents(), images.skipped) as run:
        described = data.announce(run, settings, images, _PAPERS_FLAWS, splits)
        run.machine.rank_zero(lambda: print(_workload(settings, splits), file=sys.stderr))
        outcomes: dict[Arm, list[dict[str, Any]]] = {arm: [] for arm in settings.arms}
        for number, split in enumerate(splits, start=1):
            for arm in settings.arms:
                trial = Trial(run, settings, images, arm, templates[arm.backbone], number, split)
                outcome = trial.outcome()
                scores = outputs.score_images(settings, images, split.test, outcome["logits"])
                outcomes[arm].append({"model": trial.name, **outcome, "scores": scores})

        rows = (
            row
            for arm, trials in outcomes.items()
            for number, (split, trial) in enumerate(zip(splits, trials, strict=True), start=1)
            for row in outputs.prediction_rows(
                images, split.test, trial["logits"], **arm._asdict(), split=number
            )
        )
        outputs.write_predictions(run, rows)
        featured = _featured(outcomes, map_sizes)
        results = {
            "data": described,
            "splits": [{part: len(each) for part, each in s._asdict().items()} for s in splits],
            "distinct_test_sets": len({tuple(split.test) for split in splits}),
            "arms": {
                str(arm): _summary(
                    arm, trials, map_sizes[arm.backbone], _correction(settings, splits)
                )
                for arm, trials in outcomes.items()
            },
            "tests": _tests(settings, outcomes, splits),
            "featured": str(featured),
            "maps": _galleries(run, images, outcomes[featured], settings.examples),
        }
        return run.finish(results, sections)


def _splits(settings: Settings, images: ImageSet, run_format: int) -> list[Split]:
    validation = settings.protocol == "honest"
    if settings.cross_validate:
        return images.folds(settings.splits, settings.seed, validation, best_deal=run_format == 1)
    return images.hold_outs(settings.test_share, settings.splits, settings.seed, validation)


def _workload(settings: Settings, splits: list[Split]) -> str:
    factors = len(settings.arms), len(splits), len(settings.rate_choices)
    return f"Trainings (arms × splits × rates): {' × '.join(map(str, factors))}"


def _values(trials: list[dict[str, Any]], metric: str) -> list[float]:
    return [trial["scores"]["overall"][metric]["value"] for trial in trials]


def _correction(settings: Settings, splits: list[Split]) -> float:
    """Nadeau and Bengio's correction for splits that share images. The paper makes none."""
    ratio = sum(len(split.test) for split in splits) / sum(len(split.train) for split in splits)
    return ratio if settings.protocol == "honest" else 0


def _summary(
    arm: Arm, trials: list[dict[str, Any]], map_size: int, correction: float
) -> dict[str, Any]:
    metrics = trials[0]["scores"]["overall"]
    return {
        **arm._asdict(),
        "map_size": map_size,
        "mean": {metric: t_interval(_values(trials, metric), correction) for metric in metrics},
        "splits": [
            {key: value for key, value in trial.items() if key not in ("logits", "examples")}
            for trial in trials
        ],
    }


def _tests(
    settings: Settings, outcomes: dict[Arm, list[dict[str, Any]]], splits: list[Split]
) -> list[dict[str, Any]]:
    """Paired tests of pretrained minus scratch, for each backbone and metric."""
    if len(settings.starts) < 2 or len(splits) < 2:
        return []
    honest = settings.protocol == "honest"
    tests: list[dict[str, Any]] = []
    for backbone in settings.backbones:
        for metric in _TESTED_METRICS:
            pretrained = _values(outcomes[Arm(backbone, "pretrained")], metric)
            scratch = _values(outcomes[Arm(backbone, "scratch")], metric)
            test = paired_test(pretrained, scratch, _correction(settings, splits))
            tests.append({"backbone": backbone, "metric": metric, **test})
    if honest:
        for each, adjusted in zip(tests, holm([each["p"] for each in tests]), strict=True):
            each["p_holm"] = adjusted
    return tests


def _featured(outcomes: dict[Arm, list[dict[str, Any]]], map_sizes: dict[str, int]) -> Arm:
    """The arm whose maps are shown: the best on validation, or else the last pretrained one."""

    def rank(arm: Arm) -> tuple[bool, float, bool]:
        errors = [trial["error"] for trial in outcomes[arm] if trial["error"] is not None]
        return map_sizes[arm.backbone] < 2, fmean(errors or [0]), arm.start == "scratch"

    return min(reversed(outcomes), key=rank)


def _galleries(
    run: Run, images: ImageSet, trials: list[dict[str, Any]], count: int
) -> dict[str, list[dict[str, str]]]:
    cases = [
        {**case, "split": number}
        for number, trial in enumerate(trials, start=1)
        for case in trial["examples"]
    ]
    shown: dict[str, list[Any]] = {"right": [], "wrong": []}
    for case in most_confident(cases, count):
        true, called = images.classes[case["label"]], images.classes[case["prediction"]]
        caption = f"{true}, called {called} at {case['probability']:.2f} in split {case['split']}"
        shown["right" if true == called else "wrong"].append((case["index"], case["maps"], caption))
    return {kind: outputs.save_maps(run, images, shown[kind], f"maps/{kind}") for kind in shown}
