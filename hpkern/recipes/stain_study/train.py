"""The stain study: train each pair on some sites, and test it on the others."""

import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from hpkern.data.scratch import Scratch
from hpkern.data.tables import write_csv
from hpkern.models.backbones import Normalize
from hpkern.recipes.classification.settings import Augment
from hpkern.recipes.classification.task import ClassificationTask
from hpkern.recipes.runner import Plan, Run, derive_seed, first_format, open_run, seeded
from hpkern.recipes.runner.folder import FORMAT
from hpkern.recipes.stain_study import report, scoring
from hpkern.recipes.stain_study.network import PatchClassifier, timm_classifier
from hpkern.recipes.stain_study.normalizing import Normalizers
from hpkern.recipes.stain_study.patches import ImageStore, Patches
from hpkern.recipes.stain_study.ranking import global_ranks
from hpkern.recipes.stain_study.settings import RATE, Pair, Settings
from hpkern.recipes.stain_study.sites import Sites

_FINAL_LR_FACTOR = 1e-3
_MAX_EXAMPLES, _EXAMPLE_SIZE = 10, 96


class PatchTask(ClassificationTask):
    def __init__(
        self, settings: Settings, classes: int, augment: Augment = "none", run_format: int = FORMAT
    ) -> None:
        if model := settings.model:
            network = timm_classifier(model, classes, settings.patch_size, settings.pretrained)
            normalize = Normalize.of(model)
        else:
            network = PatchClassifier(classes, settings.width)
            normalize = Normalize([0.5] * 3, [0.5] * 3)
        super().__init__(network, normalize, augment, settings.accelerate)
        self.chance_loss = math.log(classes)  # the batches are balanced
        rate = 1e-2 if run_format == 1 and not model else RATE  # format 1 stored no default
        self.rate, self.run_format = settings.learning_rate or rate, run_format

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.network.parameters(), self.rate, fused=True)

    def lr_factor(self, step: int) -> float:
        progress = step / max(self.steps - 1, 1)
        if self.run_format == 1:
            return _FINAL_LR_FACTOR**progress
        # Under strong jitter the loss stays at chance for hundreds of steps before it falls. A
        # cosine keeps the rate high until then, where an exponential decay does not.
        return _FINAL_LR_FACTOR + (1 - _FINAL_LR_FACTOR) * (1 + math.cos(math.pi * progress)) / 2


def train(settings: Settings, out: Path) -> dict[str, Any]:
    others = scoring.read_other_tasks(settings)
    sites = Sites(settings)
    PatchTask(settings, len(sites.classes))  # a bad --model leaves no folder
    normalizers = Normalizers(settings, sites)
    with open_run(settings, out, sites.describe(), sites.contents, sites.skipped) as run:
        on_this_disk = run.machine.local_processes * sites.normalized_bytes
        run.machine.rank_zero(lambda: Scratch.require(on_this_disk))
        data = sites.summary()
        run.machine.rank_zero(
            lambda: print(report.design(data), *sites.notes, sep="\n", file=sys.stderr)
        )
        normalizers.complete(run)
        effects, trials, examples = {}, {}, []
        for name in dict.fromkeys(["identity", *normalizers.names]):
            images, effects[name] = normalizers.apply(name, run.device)
            examples.append(_examples(sites, images))
            for pair in settings.chosen_pairs:
                if pair.normalizer == name:
                    trials[pair] = [
                        _trial(run, settings, sites, images, pair, repeat)
                        for repeat in range(settings.repeats)
                    ]
        run.write(report.EXAMPLES, Image.fromarray(np.concatenate(examples)).save)
        aucs = {
            pair: np.array([each["auc"] for each in trials[pair]]) for pair in settings.chosen_pairs
        }
        _write_aucs(run, sites, aucs)
        ranks = global_ranks([each.mean(0) for each in aucs.values()])
        results = {
            "data": sites.summary(),
            "pairs": {
                str(pair): {
                    **pair._asdict(),
                    "auc": aucs[pair],
                    **scoring.estimate(aucs[pair]),
                    "rank": rank,
                    "training_seconds": np.mean([each["seconds"] for each in trials[pair]]),
                }
                for pair, rank in zip(aucs, ranks, strict=True)
            },
            "augmentation_effects": scoring.augmentation_effects(aucs),
            "normalizer_effects": scoring.normalizer_effects(aucs),
            "over_tasks": scoring.over_tasks(aucs, others) if others else None,
            "normalizers": effects,
            "example_sites": _example_sites(sites),
        }
        return run.finish(results, report.sections)


def _trial(
    run: Run, settings: Settings, sites: Sites, images: ImageStore, pair: Pair, repeat: int
) -> dict[str, Any]:
    """Within a repeat, all pairs start from the same weights and see the same patches."""
    name, seed = f"{pair}/repeat{repeat + 1}", derive_seed(settings.seed, repeat)
    with seeded(seed):
        task = PatchTask(settings, len(sites.classes), pair.augmentation, first_format(run.folder))
    patches, test = (
        Patches(images, each, settings.patch_size) for each in (sites.train, sites.test)
    )
    labels = torch.from_numpy(sites.train[:, 3])
    plan = Plan(
        patches, settings.steps, settings.batch_size, seed, weights=1 / labels.bincount()[labels]
    )
    try:
        training = run.fit(name, task, plan)
    except FloatingPointError:
        sites.notes.append(f"{name} diverged, and counts as chance: an AUC of 0.5 at every site.")
        return {"auc": [0.5] * len(sites.test_sites), "seconds": np.nan}
    logits = run.cached(
        f"{name}/test", lambda: torch.stack(run.evaluate(task, test, task.logits, plan.batch_size))
    )
    return {
        "auc": scoring.site_aucs(sites, logits.double().numpy()),
        "seconds": training["steps"] * training["seconds_per_step"],
    }


def _write_aucs(run: Run, sites: Sites, aucs: scoring.Aucs) -> None:
    header = ("augmentation", "normalizer", "repeat", "site", "auc")
    rows = (
        (*pair, repeat, site, auc)
        for pair, repeats in aucs.items()
        for repeat, row in enumerate(repeats.tolist(), 1)
        for site, auc in zip(sites.test_sites, row, strict=True)
    )
    run.write("auc.csv", lambda path: write_csv(path, header, rows))


def _example_sites(sites: Sites) -> list[str]:
    return [sites.train_sites[0], *sites.test_sites][:_MAX_EXAMPLES]


def _examples(sites: Sites, images: ImageStore) -> np.ndarray:
    """Side by side, a corner of each site's first image."""
    first = [sites.site_of.index(site) for site in _example_sites(sites)]
    side = min(_EXAMPLE_SIZE, *(min(images.shapes[index]) for index in first))
    corners = [images.read(index, rows=side)[..., :side] for index in first]
    return torch.cat(corners, 2).permute(1, 2, 0).numpy()
