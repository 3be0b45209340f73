"""`hpkern train segmentation`."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpkern.data.tables import write_csv
from hpkern.data.volumes import Volume, resample
from hpkern.metrics import overlap
from hpkern.nn.loss import DiceCELoss
from hpkern.recipes.runner import Plan, Run, Task, first_format, open_run, seeded
from hpkern.recipes.segmentation import data as cases
from hpkern.recipes.segmentation import report
from hpkern.recipes.segmentation.network import UNet, unet
from hpkern.recipes.segmentation.settings import Settings
from hpkern.recipes.segmentation.summary import compare_pools

_PICTURE_SIDE = 192  # every test case keeps a slice, until it is known which are the worst
_WARM_UP_SHARE = 0.05


class Arm(NamedTuple):
    name: str
    pool: str
    accelerated: bool


class Segmentation(Task):
    """Validation and test batches hold the indices of cases, which are labelled whole."""

    network: UNet
    chance_error = 1.0  # a Dice of 0

    def __init__(self, settings: Settings, data: cases.Data, arm: Arm) -> None:
        channels, classes = len(data.segmenter.channels), len(data.segmenter.label_ids)
        super().__init__(
            unet(classes, settings.width, settings.norm, arm.pool, channels, arm.accelerated)
        )
        assert self.network.final_conv.bias is not None
        self.network.final_conv.bias.data[0] += data.background_lead
        self.settings, self.data, self.segmenter = settings, data, data.segmenter
        self.loss = DiceCELoss(
            ignore_index=None if data.segmenter.ignore_label is None else classes
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.loss(self.network(batch[0]), batch[1])

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.settings.learning_rate, fused=True)

    def lr_factor(self, step: int) -> float:
        warm_up = min(1, (step + 1) / (_WARM_UP_SHARE * self.steps))
        return warm_up * (1 + math.cos(math.pi * step / self.steps)) / 2

    def validation_step(self, batch: Tensor) -> list[dict[str, float]]:
        _, truth, found = self._segment(self.data.parts["validation"][int(batch)])
        maps = self.segmenter.annotated(found, truth)
        dice = torch.tensor(overlap.dice(*maps, self.segmenter.label_ids[1:]))
        return [{"error": 1 - dice.nanmean().nan_to_num(1).item()}]  # NaN if both are empty

    def test_step(self, batch: Tensor) -> list[dict[str, Any]]:
        image, truth, found = self._segment(self.data.parts["test"][int(batch)])
        annotated = truth.with_values(self.segmenter.annotated(found, truth)[1])
        slices = _slices(self.segmenter.scale(image, 0), annotated, found)
        return [{**self.segmenter.score(found, truth), "slices": slices}]

    def _segment(self, case: cases.Case) -> tuple[Volume, Volume, Volume]:
        image, truth = case.read()
        assert truth is not None
        return image, truth, self.segmenter.segment(self.network, image)


def train(settings: Settings, out: Path) -> dict[str, Any]:
    data = cases.load(settings, first_format(out))
    splits = {
        part: [{"case": case.name, "subject": case.subject} for case in members]
        for part, members in data.parts.items()
    }
    segmenter = dataclasses.asdict(data.segmenter)
    described = {**splits, "segmenter": segmenter}
    with open_run(settings, out, described, data.contents, data.skipped, data.notes) as run:
        patches = cases.Patches(data.parts["train"], data.segmenter, settings, run.scratch)
        seeds = range(settings.seed, settings.seed + settings.repeats)
        train_and_test = functools.partial(_train_and_test, run, settings, data, patches)
        trainings = [train_and_test(arm, seed) for seed in seeds for arm in _arms(settings)]
        results = {
            "note": " ".join(data.notes),
            "segmenter": segmenter,
            "labels": data.label_names,
            "cases": {part: len(members) for part, members in splits.items()},
            "test": splits["test"],
            "pools": compare_pools(trainings, [case["subject"] for case in splits["test"]]),
            "trainings": trainings,
            "seen": dataclasses.asdict(data.seen),
        }
        run.write("scores.csv", lambda path: _write_scores(path, results))
        return run.finish(results, report.sections)


def _arms(settings: Settings) -> list[Arm]:
    arms = [Arm(pool, pool, settings.accelerate) for pool in settings.pool]
    if settings.compare_stock:
        arms.insert(0, Arm(f"{settings.pool[0]}-stock", settings.pool[0], accelerated=False))
    return arms


def _train_and_test(
    run: Run, settings: Settings, data: cases.Data, patches: cases.Patches, arm: Arm, seed: int
) -> dict[str, Any]:
    name = f"{arm.name}/seed{seed}"
    with seeded(seed):
        task = Segmentation(settings, data, arm)
    plan = Plan(
        patches,
        settings.steps,
        settings.batch_size,
        seed,
        validation=range(len(data.parts["validation"])),
        validate_every=math.ceil(settings.steps / settings.validations),
        validation_batch_size=1,
    )
    record = run.fit(name, task, plan)
    assert record["best_error"] is not None
    indices = range(len(data.parts["test"]))
    tested = run.cached(f"{name}/test", lambda: run.evaluate(task, indices, task.test_step))
    return {
        "name": name,
        "pool": arm.pool,
        "is_stock_baseline": arm.name != arm.pool,
        "validation_dice": 1 - record["best_error"],
        "seconds_per_step": record["seconds_per_step"],
        "dice": [case["dice"] for case in tested],
        "hd95": [case["hd95"] for case in tested],
    }


def _slices(image: Volume, truth: Volume, found: Volume) -> dict[str, Any]:
    """The slice to picture: the one with most labels along the shortest axis, turned upright."""
    grid = image.grid.canonical()
    volumes = {"image": image, "truth": truth, "found": found}
    values = {name: resample(volume, grid).values for name, volume in volumes.items()}
    axis = int(np.multiply(grid.shape, grid.spacing).argmin())
    index = int((values["truth"] > 0).movedim(axis, 0).sum((1, 2)).argmax())
    across, up = np.delete(grid.spacing, axis).tolist()
    step = math.ceil(np.delete(grid.shape, axis).max() / _PICTURE_SIDE)
    planes = {
        name: each.select(axis, index)[::step, ::step].T.flip(0) for name, each in values.items()
    }
    return {**planes, "image": planes["image"].half(), "aspect": up / across}


def _write_scores(path: Path, results: dict[str, Any]) -> None:
    rows = (
        (training["name"], case["case"], case["subject"], *scores)
        for training in results["trainings"]
        for case, dice, hd95 in zip(
            results["test"], training["dice"], training["hd95"], strict=True
        )
        for scores in zip(results["labels"], dice, hd95, strict=True)
    )
    write_csv(path, ("training", "case", "subject", "label", "dice", "hd95_mm"), rows)
