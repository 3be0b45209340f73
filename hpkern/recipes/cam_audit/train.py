"""`hpkern train cam-audit`: one pass of the backbone, all folds' heads, then the audit."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hpkern.data.splits import Split
from hpkern.models.backbones import Classifier, Normalize
from hpkern.nn.acceleration.accelerate import accelerate
from hpkern.recipes.cam_audit import report
from hpkern.recipes.cam_audit.audit import Audit, HeldOut
from hpkern.recipes.cam_audit.features import Features
from hpkern.recipes.cam_audit.fold import CURVES, Fold
from hpkern.recipes.cam_audit.predict import HEADS, TRUNK
from hpkern.recipes.cam_audit.probes import Trunk
from hpkern.recipes.cam_audit.settings import Settings
from hpkern.recipes.cam_audit.task import FoldsTask
from hpkern.recipes.classification import data, outputs
from hpkern.recipes.runner import Run, first_format, open_run, seeded
from hpkern.recipes.runner.folder import MODEL

_PAPERS_FLAW = "The maps come from the epoch of the best test accuracy."
_POOLED_BATCH_SIZE = 1024


def train(settings: Settings, out: Path) -> dict[str, Any]:
    normalize = Normalize.of(settings.backbone)
    images = data.load(settings)
    honest = settings.protocol == "honest"
    splits = images.folds(settings.folds, settings.seed, honest, best_deal=first_format(out) == 1)
    with seeded(settings.seed):
        classifier = Classifier(settings.backbone, len(images.classes), settings.pretrained)
    if classifier.map_size(settings.size) < 2:
        raise ValueError(f"--size {settings.size} gives {settings.backbone} maps of a single cell")
    if settings.accelerate:
        accelerate(classifier)
    trunk = Trunk(classifier, settings.last_convolution)
    folds = [Fold(trunk, settings) for _ in splits]

    with open_run(settings, out, images.describe(splits), images.contents(), images.skipped) as run:
        described = data.announce(run, settings, images, _PAPERS_FLAW, splits)
        run.write_tensors(f"{TRUNK}/{MODEL}", trunk.state_dict())
        features = Features(run, settings, images, nn.Sequential(normalize, trunk))
        if settings.last_convolution:
            task = FoldsTask(folds, splits, images.labels, features, features.batch_size, settings)
        else:
            pooled = _pooled_features(run, features, settings.augmented_copies)
            task = FoldsTask(folds, splits, images.labels, pooled, _POOLED_BATCH_SIZE, settings)
        run.fit(HEADS, task, task.plan())
        del run.problems[HEADS]  # its loss is the folds' mean, and each has curves of its own
        for number, (fold, split) in enumerate(zip(folds, splits, strict=True), start=1):
            run.problems[f"{HEADS}/fold{number}"] = fold.problem(images.labels, split)

        tested = _test(run, features, folds, splits)
        audit = Audit(settings, images, tested)
        names = [images.records[index].name for index in tested.indices]
        maps = {"images": names, "classes": images.classes, "raw": tested.raw}
        run.write_tensors("maps.pt", maps)
        outputs.write_predictions(run, audit.rows())
        right = dict(zip(tested.indices, tested.logits.argmax(1) == audit.labels, strict=True))
        described_folds = [
            _describe(fold, split, torch.stack([right[index] for index in split.test]))
            for fold, split in zip(folds, splits, strict=True)
        ]
        results = {
            "data": described,
            "folds": described_folds,
            "mean_fold_accuracy": sum(each["accuracy"] for each in described_folds) / len(folds),
            **audit.results(),
            "gallery": outputs.save_maps(run, images, audit.gallery()),
        }
        return run.finish(results, report.sections)


def _pooled_features(run: Run, features: Features, copies: int) -> Callable[[Tensor], Tensor]:
    """All that a linear head needs. A resumed run passes over the plain images for their maps."""
    tables = [features.pooled(0)]
    for copy in range(1, copies + 1):
        tables.append(run.cached(f"features/copy{copy}", functools.partial(features.pooled, copy)))
    return functools.partial(torch.index_select, torch.cat(tables).to(run.device), 0)


def _test(run: Run, features: Features, folds: Sequence[Fold], splits: Sequence[Split]) -> HeldOut:
    fold_of = {index: number for number, split in enumerate(splits) for index in split.test}

    def cases(batch: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        found = []
        for index, inputs in zip(batch.tolist(), features(batch).split(1), strict=True):
            if index in fold_of:
                fold = folds[fold_of[index]]
                found.append((fold.for_scores.probe(inputs), *fold.for_maps.probe.maps(inputs)))
        return found

    # In the batches of the first pass, each process finds the feature maps that it kept.
    every = range(len(features.images))
    found = run.evaluate(nn.ModuleList(folds), every, cases, features.batch_size)
    logits, map_logits, raw = map(torch.cat, zip(*found, strict=True))
    indices = sorted(fold_of)
    return HeldOut(indices, [fold_of[index] for index in indices], logits, raw, map_logits)


def _describe(fold: Fold, split: Split, right: Tensor) -> dict[str, Any]:
    curves = zip(CURVES, fold.curves.T, strict=True)
    return {
        **{part: len(indices) for part, indices in split._asdict().items()},
        "accuracy": right.double().mean().item(),
        "epoch": int(fold.for_scores.epoch),
        "map_epoch": int(fold.for_maps.epoch),
        "curves": {name: c[~c.isnan()].tolist() for name, c in curves if not c.isnan().all()},
    }
