"""Train each variant on one split, test it once, and report them together."""

import itertools
from pathlib import Path
from typing import Any

from timm.models import ResNet
from torch import Tensor

from hpkern.data.images.image_set import ImageSet
from hpkern.data.splits import Split
from hpkern.recipes.classification import data
from hpkern.recipes.classification.outputs import prediction_rows, write_predictions
from hpkern.recipes.classification.task import epoch_plan
from hpkern.recipes.mvt_ofml.evaluation import evaluate_model
from hpkern.recipes.mvt_ofml.mixup import Mixup
from hpkern.recipes.mvt_ofml.network import create_network, create_resnet
from hpkern.recipes.mvt_ofml.report import sections
from hpkern.recipes.mvt_ofml.settings import Settings
from hpkern.recipes.mvt_ofml.task import MutualTask
from hpkern.recipes.mvt_ofml.variants import Variant
from hpkern.recipes.runner import Plan, Run, open_run, seeded
from hpkern.recipes.runner.convergence import guessing_loss

_PAPER_FLAWS = "There is no validation set, so any choice among models rests on test scores."


def train(settings: Settings, out: Path) -> dict[str, Any]:
    variants = settings.variants()
    images = data.load(settings)
    honest = settings.protocol == "honest"
    (split,) = images.hold_outs(settings.test_share, 1, settings.seed, validation=honest)
    pretrained = settings.pretrained and any(variant.resnet for variant in variants.values())
    with seeded(settings.seed, 0):
        resnet = create_resnet(settings.backbone, pretrained)
    magnifications = [images.records[index].magnification or "" for index in split.test]
    columns = {"magnification": magnifications} if any(magnifications) else {}

    with open_run(
        settings, out, images.describe([split]), images.contents(), images.skipped
    ) as run:
        described = data.announce(run, settings, images, _PAPER_FLAWS, [split])
        models: dict[str, dict[str, Any]] = {}
        rows = []
        for name in variants:
            try:
                models[name], logits = _train_and_test(run, settings, name, resnet, images, split)
            except FloatingPointError:
                if not models and name == list(variants)[-1]:
                    raise
                run.discard(name)
                continue
            rows.append(prediction_rows(images, split.test, logits, model=name, **columns))
        write_predictions(run, itertools.chain(*rows))

        chosen = list(models)[-1]
        if split.validation:
            chosen = min(models, key=lambda name: models[name]["validation_error"])
        sizes = {part: len(indices) for part, indices in split._asdict().items()}
        results: dict[str, Any] = {
            "data": described,
            "split": sizes,
            "chosen": chosen,
            "models": models,
        }
        results["diverged"] = [name for name in variants if name not in models]
        return run.finish(results, sections)


def _train_and_test(
    run: Run, settings: Settings, name: str, resnet: ResNet, images: ImageSet, split: Split
) -> tuple[dict[str, Any], Tensor]:
    variant = settings.variants()[name]
    with seeded(settings.seed, 1):
        network = create_network(settings, variant, len(images.classes), resnet)
    task = MutualTask(network, settings)
    task.chance_loss = guessing_loss([images.labels[index] for index in split.train])
    training = run.fit(name, task, plan(settings, variant, images, split))
    results, logits = evaluate_model(run, name, task, images, split.test)
    return {
        **variant._asdict(),
        "parameters": sum(weight.numel() for weight in network.parameters()),
        "steps": training["steps"],
        "validation_error": training["best_error"],
        **results,
    }, logits


def plan(settings: Settings, variant: Variant, images: ImageSet, split: Split) -> Plan:
    dataset: Any = images.dataset(split.train)
    if variant.mixup:
        fixed = settings.seed if settings.protocol == "paper" else None
        dataset = Mixup(dataset, len(images.classes), settings.mixup_alpha, fixed)
    validation = images.dataset(split.validation)
    return epoch_plan(dataset, validation, settings.epochs, settings.batch_size, settings.seed)
