"""`hpkern train registration`."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpkern.data.tables import write_csv
from hpkern.recipes.registration import data as cases
from hpkern.recipes.registration import pairs, report
from hpkern.recipes.registration.settings import Settings
from hpkern.recipes.registration.summary import Scores, compare
from hpkern.recipes.registration.task import Registration
from hpkern.recipes.runner import Plan, Run, first_format, open_run, seeded

_COLUMNS = ("training", "moving", "fixed", "label", "dice", "hd95_mm")
_COLUMNS_OF_PAIR = ("ncc", "folding", "sdlogj")


def train(settings: Settings, out: Path) -> dict[str, Any]:
    data = cases.load(settings, first_format(out))
    scored_part = next(part for part in ("test", "validation", "train") if data.parts[part])
    scored = pairs.ScoredPairs(data, scored_part)
    splits: dict[str, Any] = {
        part: [{"case": case.name, "subject": case.subject} for case in members]
        for part, members in data.parts.items()
    }
    described = {
        "atlas": data.atlas.name if data.atlas else None,
        "placement": dataclasses.asdict(data.placement),
        "labels": list(data.labels.values()),
    }
    trained_on = {case.name for case in data.parts["train"]}
    lengths = [float(grid.extent.max()) for grid in data.grids.values()]
    layout = {**splits, **described, "label_ids": list(data.labels)}
    with open_run(settings, out, layout, data.contents, data.skipped, data.reading_notes) as run:
        trainings, scores = _train_and_test(run, settings, data, scored)
        by_variant: dict[str, list[Scores]] = {
            variant: [scores[each["name"]] for each in trainings if each["variant"] == variant]
            for variant in settings.variant
        }
        subjects = [(moving.subject, fixed.subject) for moving, fixed in scored.cases]
        results = {
            "note": data.note,
            **described,
            "lengths": [min(lengths), max(lengths)],
            "cases": {part: len(members) for part, members in splits.items()},
            "scored_part": scored_part,
            "moves_training_cases": any(moving.name in trained_on for moving, _ in scored.cases),
            "pairs": [
                {"moving": moving.name, "fixed": fixed.name} for moving, fixed in scored.cases
            ],
            "label_loss": settings.label_weight > 0,
            "variants": compare(scores["unregistered"], by_variant, subjects),
            "trainings": trainings,
        }
        if data.is_aligned:
            only_aligned = compare(
                scores["unregistered"], {"aligned": [scores["aligned"]]}, subjects
            )
            results["aligned"] = only_aligned["aligned"]
        header = (*_COLUMNS, *_COLUMNS_OF_PAIR)
        run.write("scores.csv", lambda path: write_csv(path, header, _rows(results, scores)))
        return run.finish(results, report.sections)


def _train_and_test(
    run: Run, settings: Settings, data: cases.Data, scored: pairs.ScoredPairs
) -> tuple[list[dict[str, Any]], dict[str, Scores]]:
    """Each training's record, and by its name its scores. A seed gives all variants one stream."""
    prepared = pairs.TrainingCases(data, run.scratch)
    validation = pairs.ScoredPairs(data, "validation").keep_in(run.scratch / "validation")
    trainings: list[dict[str, Any]] = []
    scores: dict[str, Scores] = {}

    def test(name: str, task: Registration, score: Any, tested: pairs.ScoredPairs = scored) -> None:
        scores[name] = run.cached(f"{name}/test", lambda: run.evaluate(task, tested, score))

    for seed in range(settings.seed, settings.seed + settings.repeats):
        stream = pairs.TrainingPairs(prepared, data, settings, seed)
        steps = len(stream) // settings.batch_size
        every = (
            stream.steps_per_epoch if settings.epochs else math.ceil(steps / settings.validations)
        )
        plan = Plan(
            stream,
            steps,
            settings.batch_size,
            seed,
            validation=validation or None,
            validate_every=every,
            validation_batch_size=1,
            shuffle=False,
        )
        for variant in settings.variant:
            name = f"{variant}/seed{seed}"
            with seeded(seed):
                task = Registration(settings, data, variant, stream.steps_per_epoch)
            record = run.fit(name, task, plan)
            if not scores:
                centred = pairs.ScoredPairs(
                    dataclasses.replace(data, is_aligned=False), scored.part
                )
                test("unregistered", task, task.unregistered_step, centred)
                if data.is_aligned:
                    test("aligned", task, task.unregistered_step)
            test(name, task, task.test_step)
            trainings.append(
                {
                    "name": name,
                    "variant": variant,
                    "parameters": sum(each.numel() for each in task.parameters()),
                    "validation_error": record["best_error"],
                    "seconds_per_step": record["seconds_per_step"],
                }
            )
    return trainings, scores


def _rows(results: dict[str, Any], scores: dict[str, Scores]) -> Iterator[list[Any]]:
    """One for each training, pair and label."""
    for name, cases_scored in scores.items():
        for pair, case in zip(results["pairs"], cases_scored, strict=True):
            by_label = list(zip(results["labels"], case["dice"], case["hd95"], strict=True))
            for cells in by_label or [("", "", "")]:
                yield [name, *pair.values(), *cells, *(case[key] for key in _COLUMNS_OF_PAIR)]
