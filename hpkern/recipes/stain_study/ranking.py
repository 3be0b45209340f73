"""Ranking methods over several tasks, as in the preprint of Tellez et al. 2019."""

from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


class Rank(TypedDict):
    """1 is best, and ties share their ranks. `overall` is the mean of the other two."""

    average: float
    worst: float
    overall: float


def global_ranks(scores: ArrayLike) -> list[Rank]:
    """For each row of (methods, tasks) scores, of which higher ones are better."""
    ranks = stats.rankdata(-np.asarray(scores, dtype=float), axis=0)
    return [
        Rank(average=average, worst=worst, overall=(average + worst) / 2)
        for average, worst in zip(ranks.mean(1).tolist(), ranks.max(1).tolist(), strict=True)
    ]
