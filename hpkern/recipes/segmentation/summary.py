"""From the scores of each training, case and label to a comparison of the pools."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpkern.metrics.intervals import bootstrap_over_runs, t_interval


def compare_pools(trainings: list[dict[str, Any]], subjects: Sequence[str]) -> dict[str, Any]:
    """A case's Dice is the mean over its labels; a label that both maps lack (NaN) is skipped."""
    pools, arms = {}, list(dict.fromkeys(map(arm_of, trainings)))
    baseline = _stack(trainings, arms[0], "dice").nanmean(2)
    for pool in arms:
        dice = _stack(trainings, pool, "dice")  # seed, case, label
        by_case = dice.nanmean(2)
        pools[pool] = {
            "dice": bootstrap_over_runs(by_case, subjects),
            "dice_over_seeds": t_interval(by_case.nanmean(1)),
            "gain": bootstrap_over_runs(by_case - baseline, subjects),
            "gain_over_seeds": t_interval((by_case - baseline).nanmean(1)),
            "dice_by_label": dice.nanmean((0, 1)).tolist(),
            "dice_by_case": by_case.nanmean(0).tolist(),
            "hd95": _median(_stack(trainings, pool, "hd95")),
            "seconds_per_step": _median(_stack(trainings, pool, "seconds_per_step")),
        }
    return pools


def arm_of(training: dict[str, Any]) -> str:
    """Its kind of pooling, or that with "-stock" for the baseline of `--compare-stock`."""
    return f"{training['pool']}-stock" if training.get("is_stock_baseline") else training["pool"]


def _stack(trainings: list[dict[str, Any]], pool: str, key: str) -> Tensor:
    values = [each[key] for each in trainings if arm_of(each) == pool]
    return torch.tensor(values, dtype=torch.float64)


def _median(values: Tensor) -> float:
    """The usual median. Of an even count, torch's own takes the lower of the middle two."""
    return (values.nanmedian() - (-values).nanmedian()).item() / 2
