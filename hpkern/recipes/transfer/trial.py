"""One arm on one split: a training at each rate, then one test of the best."""

import copy
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hpkern.data.images.image_set import ImageSet
from hpkern.data.splits import Split
from hpkern.models.backbones import Classifier
from hpkern.recipes.classification.task import ClassificationTask, epoch_plan, predict
from hpkern.recipes.runner import Plan, Run, derive_seed, seeded
from hpkern.recipes.runner.convergence import guessing_loss
from hpkern.recipes.transfer.predict import normalizer
from hpkern.recipes.transfer.settings import Arm, Settings

_MAX_EXAMPLES = 96


class TransferTask(ClassificationTask):
    """Plain SGD on all layers."""

    network: Classifier

    def __init__(self, network: Classifier, settings: Settings, rate: float) -> None:
        normalize = normalizer(settings, network.name)
        super().__init__(network, normalize, settings.augment, settings.accelerate)
        self.rate, self.momentum = rate, settings.momentum

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.rate, self.momentum, fused=True)

    def maps(self, batch: Any) -> Tensor:
        return self.network.maps(self.inputs(batch[0]))[1]


@dataclass(frozen=True)
class Trial:
    """`template` holds the backbone's pretrained weights, if the arm starts from them."""

    run: Run
    settings: Settings
    images: ImageSet
    arm: Arm
    template: Classifier
    number: int
    split: Split

    @property
    def name(self) -> str:
        return f"{self.arm}/split{self.number}"

    def outcome(self) -> dict[str, Any]:
        """Train and test, unless that is done. Only the chosen training's weights stay in the run.

        The result has the chosen `training` with its `rate`, `best_step` and validation `error`,
        each rate's error in `tried`, the test images' `logits`, and `examples` with their maps.
        """
        outcome = self.run.cached(f"{self.name}/test", self._train_and_test)
        for each in outcome["tried"]:
            if each["rate"] != outcome["rate"]:
                self.run.discard(self._training(each["rate"]))
        self.run.load_record(outcome["training"])
        return outcome

    def _training(self, rate: float) -> str:
        return f"{self.name}/rate{rate}"

    def _train_and_test(self) -> dict[str, Any]:
        rates, start, plan = self.settings.rate_choices, self._initial_network(), self._plan()
        if not self.split.validation:
            rates = [rates[len(rates) // 2]]
        tried: list[dict[str, Any]] = []
        best, chosen = None, dict[str, Any]()
        for rate in rates:
            task = TransferTask(copy.deepcopy(start), self.settings, rate)
            task.chance_loss = guessing_loss([self.images.labels[i] for i in self.split.train])
            try:
                record = self.run.fit(self._training(rate), task, plan)
            except FloatingPointError:
                tried.append({"rate": rate, "error": math.inf})
                continue
            tried.append({"rate": rate, "error": record["best_error"]})
            if best is None or record["best_error"] < chosen["error"]:
                best, chosen = task, {**tried[-1], "best_step": record["best_step"]}
        if best is None:
            raise FloatingPointError(
                f"{self.name} diverged at every rate, {rates}; pass lower --rates and a new --out"
            )
        logits = predict(self.run, best, self.images, self.split.test, self.settings.batch_size)
        return {
            **chosen,
            "training": self._training(chosen["rate"]),
            "tried": tried,
            "logits": logits,
            "examples": self._examples(best, logits),
        }

    def _initial_network(self) -> Classifier:
        with seeded(self.settings.seed, self.number):
            if self.arm.start == "scratch":
                return Classifier(self.arm.backbone, len(self.images.classes), pretrained=False)
            network = copy.deepcopy(self.template)
            network.head.reset_parameters()
            return network

    def _plan(self) -> Plan:
        train, validation = map(self.images.dataset, (self.split.train, self.split.validation))
        settings, seed = self.settings, derive_seed(self.settings.seed, self.number)
        return epoch_plan(
            train, validation, settings.epochs, settings.batch_size, seed, settings.patience
        )

    def _examples(self, task: TransferTask, logits: Tensor) -> list[dict[str, Any]]:
        """The most confident predictions, with the maps of the predicted and the true class."""
        probabilities, predictions = (each.tolist() for each in logits.double().softmax(1).max(1))
        cases = [
            {"index": i, "label": self.images.labels[i], "prediction": k, "probability": p}
            for i, k, p in zip(self.split.test, predictions, probabilities, strict=True)
        ]
        cases = most_confident(cases, self.settings.examples)
        shown = self.images.dataset([case["index"] for case in cases])
        maps = self.run.evaluate(task, shown, task.maps, self.settings.batch_size)
        return [
            {**case, "maps": each[list(dict.fromkeys([case["prediction"], case["label"]]))]}
            for case, each in zip(cases, maps, strict=True)
        ]


def most_confident(cases: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """For each true class, the `count` most confident right and wrong cases. No image repeats."""
    taken, seen, kept = Counter[tuple[int, bool]](), set(), []
    for case in sorted(cases, key=lambda case: -case["probability"]):
        kind = (case["label"], case["label"] == case["prediction"])
        if taken[kind] < count and (kind, case["index"]) not in seen:
            taken[kind] += 1
            seen.add((kind, case["index"]))
            kept.append(case)
    return sorted(kept[:_MAX_EXAMPLES], key=lambda case: case["label"])
