"""95% intervals and paired tests. Results are plain data, and NaN where they are undefined."""

import math
from collections.abc import Callable, Mapping
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

MIN_GROUPS = 10
"""With fewer, a bootstrap interval of skewed scores holds the truth in under 90% of samples."""

_TAIL = 0.025
_WEIGHTS_AT_ONCE = 1 << 20
_MIN_DEFINED_SHARE = 0.8  # of the resamples


class Estimate(TypedDict):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


class PairedTest(TypedDict):
    """The mean difference, its t statistic and the two-sided p-value."""

    difference: float
    t: float
    p: float


def t_interval(values: ArrayLike, test_to_train: float = 0) -> Estimate:
    """The mean of repeated runs, ± t · sd / √n. One run, or runs that agree, give no interval.

    For runs on random splits of one data set, `test_to_train` is as in `paired_test`.
    """
    runs = _vector(values, "values")
    mean, margin = float(runs.mean()), math.nan
    if _varies(runs):
        margin = stats.t.isf(_TAIL, len(runs) - 1) * _standard_error(runs, test_to_train)
    return Estimate(value=mean, low=float(mean - margin), high=float(mean + margin))


def effective_groups(groups: ArrayLike) -> float:
    """How many groups of equal size would tell as much about a mean over these cases (Kish)."""
    sizes = np.unique(np.asarray(groups), return_counts=True)[1]
    return float(sizes.sum() ** 2 / (sizes**2).sum()) if len(sizes) else 0.0


def bootstrap(
    statistics: Callable[[np.ndarray], Mapping[str, np.ndarray]],
    groups: ArrayLike,
    resamples: int = 2000,
    seed: int = 0,
    inflation: float = 1,
    subsets: Mapping[str, float] | None = None,
) -> dict[str, Estimate]:
    """Percentile intervals from drawing whole groups, such as patients, with replacement.

    Plain percentiles are too close together for few groups, so they are moved outwards to where a
    t interval would reach (Hesterberg's expanded percentile interval). A statistic gets no
    interval if it rests on fewer than `MIN_GROUPS` effective groups, or if no resample changes it,
    as with an accuracy of 1.

    Args:
        statistics: Takes (B, N) weights, how often each of B resamples holds each case, and gives
            each statistic's B values by name. Resamples in which one is NaN are left out of its
            interval. If over a fifth are, it gets none.
        groups: Each case's group.
        inflation: How many times the variance is that of independent groups.
        subsets: For each statistic that rests on only some of the cases, as a class's recall does,
            the `effective_groups` among those.
    """
    names, member_of = np.unique(np.asarray(groups), return_inverse=True)
    if member_of.ndim != 1 or not len(names):
        raise ValueError(f"groups must be a vector that is not empty, got shape {member_of.shape}")
    random, chances = np.random.default_rng(seed), np.full(len(names), 1 / len(names))
    step = max(1, _WEIGHTS_AT_ONCE // len(member_of))
    sizes = [min(step, resamples - done) for done in range(0, resamples, step)]
    draws = [
        statistics(random.multinomial(len(names), chances, size)[:, member_of].astype(float))
        for size in sizes
    ]
    estimates, all_groups = {}, effective_groups(member_of)
    for name, value in statistics(np.ones((1, len(member_of)))).items():
        values = np.concatenate([[], *(draw[name] for draw in draws)])
        values, count = values[~np.isnan(values)], (subsets or {}).get(name, all_groups)
        low = high = math.nan
        if count >= MIN_GROUPS and len(values) > _MIN_DEFINED_SHARE * resamples:
            tail = _expanded_tail(count, inflation)
            if _varies(bounds := np.quantile(values, [tail, 1 - tail])):
                low, high = bounds.tolist()
        estimates[name] = Estimate(value=float(value[0]), low=low, high=high)
    return estimates


def bootstrap_mean(
    values: ArrayLike,
    groups: ArrayLike | None = None,
    resamples: int = 2000,
    seed: int = 0,
    inflation: float = 1,
) -> Estimate:
    """The mean over cases, with the interval of `bootstrap`. By default each case is a group."""
    cases = _vector(values, "values")
    groups = np.arange(len(cases)) if groups is None else np.asarray(groups)
    if groups.shape != cases.shape:
        raise ValueError(f"expected {len(cases)} groups, one a value, got shape {groups.shape}")
    means = bootstrap(lambda w: {"mean": w @ cases / w.sum(1)}, groups, resamples, seed, inflation)
    return means["mean"]


def bootstrap_over_runs(
    scores: ArrayLike, groups: ArrayLike, partners: ArrayLike | None = None
) -> Estimate:
    """`bootstrap_mean` of (runs, cases) scores averaged over the runs. NaN scores are skipped.

    If each case is a pair, `partners` has the group of its other member. Pairs that share a member
    tend to score alike, which widens the interval.
    """
    values = np.asarray(scores, dtype=float)
    scored = ~np.isnan(values).all(0)
    if not scored.any():
        return Estimate(value=math.nan, low=math.nan, high=math.nan)
    means, groups = np.nanmean(values[:, scored], 0), np.asarray(groups)[scored]
    if partners is None:
        return bootstrap_mean(means, groups)
    inflation = _pair_inflation(means, groups, np.asarray(partners)[scored])
    return bootstrap_mean(means, groups, inflation=inflation)


def paired_test(first: ArrayLike, second: ArrayLike, test_to_train: float = 0) -> PairedTest:
    """A two-sided paired t-test of `first - second`. Differences that do not vary give NaN.

    Runs on random splits of one data set share training data, which makes the plain test too
    optimistic. Pass the ratio of test to training cases for the correction of Nadeau and Bengio
    (2003): t = mean(d) / √((1/n + test_to_train) · var(d)).
    """
    first, second = _vector(first, "first"), _vector(second, "second")
    if len(first) != len(second):
        raise ValueError(f"expected pairs, got {len(first)} and {len(second)} values")
    differences = first - second
    count, mean = len(differences), float(differences.mean())
    if not _varies(differences):
        return PairedTest(difference=mean, t=math.nan, p=math.nan)
    t = mean / _standard_error(differences, test_to_train)
    return PairedTest(difference=mean, t=t, p=float(2 * stats.t.sf(abs(t), count - 1)))


def holm(p_values: ArrayLike) -> list[float]:
    """Holm's step-down adjustment. An undefined test stays NaN, and still counts as a test."""
    p = _vector(p_values, "p_values")
    order = p.argsort()  # NaN comes last
    adjusted = np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return adjusted.clip(max=1).tolist()


def _varies(values: ArrayLike) -> bool:
    """Whether they differ by more than rounding."""
    return bool(np.ptp(values) > 1e-12 * np.abs(values).max())


def _standard_error(runs: np.ndarray, test_to_train: float) -> float:
    return math.sqrt((1 / len(runs) + test_to_train) * runs.var(ddof=1))


def _expanded_tail(groups: float, inflation: float) -> float:
    margin = stats.t.isf(_TAIL, groups - 1) * math.sqrt(inflation * groups / (groups - 1))
    return float(stats.norm.sf(margin))


def _pair_inflation(values: np.ndarray, groups: np.ndarray, partners: np.ndarray) -> float:
    """By what factor the variance of the mean grows because pairs share members."""
    alike = groups[:, None] == groups
    crossed = groups[:, None] == partners
    tied = alike | crossed | crossed.T | (partners[:, None] == partners)
    errors = values - values.mean()
    within = errors @ alike @ errors
    return max(1, errors @ tied @ errors / within) if within > 0 else 1


def _vector(values: ArrayLike, name: str) -> np.ndarray:
    array = np.asarray(values, dtype=float)
    if array.ndim != 1 or not array.size:
        raise ValueError(f"{name} must be a vector that is not empty, got shape {array.shape}")
    return array
