"""From the scores of each training, pair and label to a comparison of the variants."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpkern.metrics.intervals import Estimate, bootstrap_mean, t_interval

Scores = Sequence[Mapping[str, Any]]  # of each pair


def compare(
    unregistered: Scores, variants: Mapping[str, Sequence[Scores]], subjects: Sequence[str]
) -> dict[str, Any]:
    """A row for each variant, from the scores of its seeds, after one for no registration.

    Means are over labels, then seeds and pairs. Intervals resample the pairs' `subjects`.
    """
    before = _stack([unregistered], "dice").nanmean(2)
    baseline = _stack(next(iter(variants.values())), "dice").nanmean(2)
    rows = {}
    for name, seeds in {"unregistered": [unregistered], **variants}.items():
        by_label, distances = _stack(seeds, "dice"), _stack(seeds, "hd95")  # seed, pair, label
        dice = by_label.nanmean(2)
        rows[name] = {
            "dice": _over_subjects(dice, subjects),
            "dice_over_seeds": t_interval(dice.nanmean(1)),
            "gain": _over_subjects(dice - before, subjects),
            "lead": _over_subjects(dice - baseline, subjects),
            "lead_over_seeds": t_interval((dice - baseline).nanmean(1)),
            "dice_by_label": by_label.nanmean((0, 1)).tolist(),
            "dice_by_pair": dice.nanmean(0).tolist(),
            "hd95": distances.masked_fill(distances.isinf(), np.nan).nanmean(2).nanmean().item(),
            "lost_labels": int(distances.isinf().sum()),
            "seconds": _stack(seeds, "seconds").quantile(0.5).item(),
            **{key: _stack(seeds, key).mean().item() for key in ("ncc", "folding", "sdlogj")},
        }
    return rows


def _stack(seeds: Sequence[Scores], key: str) -> Tensor:
    return torch.tensor([[pair[key] for pair in pairs] for pairs in seeds], dtype=torch.float64)


def _over_subjects(scores: Tensor, subjects: Sequence[str]) -> Estimate:
    by_pair = scores.nanmean(0).numpy()
    scored = ~np.isnan(by_pair)
    if not scored.any():
        return Estimate(value=np.nan, low=np.nan, high=np.nan)
    return bootstrap_mean(by_pair[scored], np.array(subjects)[scored])
