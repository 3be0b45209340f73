"""From the scores of each training, pair and label to a comparison of the variants."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpkern.metrics.intervals import bootstrap_over_runs, t_interval

Scores = Sequence[Mapping[str, Any]]  # of each pair


def compare(
    unregistered: Scores,
    variants: Mapping[str, Sequence[Scores]],
    subjects: Sequence[tuple[str, str]],
) -> dict[str, Any]:
    """A row for each variant, from the scores of its seeds, after one for no registration.

    Means are over labels, then seeds and pairs. `subjects` are each pair's (moving, fixed).
    """
    moving, fixed = zip(*subjects, strict=True)
    before = _stack([unregistered], "dice").nanmean(2)
    baseline = _stack(next(iter(variants.values())), "dice").nanmean(2)
    rows = {}
    for name, seeds in {"unregistered": [unregistered], **variants}.items():
        by_label, distances = _stack(seeds, "dice"), _stack(seeds, "hd95")  # seed, pair, label
        dice = by_label.nanmean(2)
        rows[name] = {
            "dice": bootstrap_over_runs(dice, fixed, moving),
            "dice_over_seeds": t_interval(dice.nanmean(1)),
            "gain": bootstrap_over_runs(dice - before, fixed, moving),
            "lead": bootstrap_over_runs(dice - baseline, fixed, moving),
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
