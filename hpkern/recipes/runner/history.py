"""What is kept of a training as it goes: its curves, its times and its best weights."""

import math
from typing import Any, NotRequired

import numpy as np
from torch import Tensor, nn
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from hpkern.recipes.runner.convergence import Problem


class TrainingRecord(TypedDict):
    """A finished training, as its metrics.json holds it. None stands for "not finite" in curves."""

    steps: int
    seconds_per_step: float
    """The median, with the loading of data."""
    loading_share: float
    history: list[dict[str, Any]]
    validation: list[dict[str, Any]]
    best_step: int
    best_error: float | None
    """None if there was no validation."""
    problem: NotRequired[Problem | None]
    """Absent from what 0.3.0 stored."""


class History:
    """It is saved in the checkpoint, so that the best weights always belong to the saved curves."""

    def __init__(self, steps: int) -> None:
        self.history: list[dict[str, float]] = []
        self.validation: list[dict[str, float]] = []
        self.best_step = steps
        self.best_error: float | None = None
        self.best_weights: dict[str, Tensor] | None = None
        self.seconds: list[tuple[float, float]] = []
        """For each timed step, its whole time and the part spent loading its batch."""

    def add_validation(self, step: int, scores: dict[str, float], network: nn.Module) -> None:
        self.validation.append({"step": step, **scores})
        if scores["error"] < (math.inf if self.best_error is None else self.best_error):
            self.best_step, self.best_error = step, scores["error"]
            self.best_weights = copy_of_weights(network)

    def validations_since_best(self) -> int:
        steps = [each["step"] for each in self.validation]
        return len(steps) if self.best_error is None else steps[::-1].index(self.best_step)

    def record(self, steps: int, problem: Problem | None) -> TrainingRecord:
        # The first step also warms up caches and allocators.
        whole, loading = np.array(self.seconds[1:] or self.seconds).T
        return TrainingRecord(
            steps=steps,
            seconds_per_step=float(np.median(whole)),
            loading_share=float(loading.sum() / whole.sum()),
            history=self.history,
            validation=self.validation,
            best_step=self.best_step,
            best_error=self.best_error,
            problem=problem,
        )


def copy_of_weights(network: nn.Module) -> dict[str, Tensor]:
    weights = network.state_dict()
    for name, value in weights.items():
        if isinstance(value, Tensor):
            weights[name] = value.to("cpu", copy=True)
    return weights
