"""95% intervals and paired tests. Results are plain data, and NaN where they are undefined."""

import math
from collections.abc import Callable, Mapping
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

_TAIL = 0.025
_WEIGHTS_AT_ONCE = 1 << 20
_MIN_DEFINED = 0.8  # any one group is missing from a quarter of the resamples or more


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
    """The mean of repeated runs, ± t · sd / √n. One run has no interval.

    For runs on random splits of one data set, `test_to_train` is as in `paired_test`.
    """
    runs = _vector(values, "values")
    mean, reach = float(runs.mean()), math.nan
    if len(runs) > 1:
        reach = stats.t.isf(_TAIL, len(runs) - 1) * _standard_error(runs, test_to_train)
    return Estimate(value=mean, low=float(mean - reach), high=float(mean + reach))


def bootstrap(
    statistics: Callable[[np.ndarray], Mapping[str, np.ndarray]],
    groups: ArrayLike,
    resamples: int = 2000,
    seed: int = 0,
    inflation: float = 1,
) -> dict[str, Estimate]:
    """Percentile intervals from drawing whole groups, such as patients, with replacement.

    Plain percentiles are too close together for few groups, so they are moved outwards to where a
    t interval would reach (Hesterberg's expanded percentile interval).

    Args:
        statistics: Takes (B, N) weights, how often each of B resamples holds each case, and gives
            each statistic's B values by name. Resamples in which one is NaN are left out of its
            interval. If over a fifth are, as when it hangs on a single group, it gets none.
        groups: Each case's group. One group alone gives no interval.
        inflation: How many times the variance is that of independent groups.
    """
    names, member_of = np.unique(np.asarray(groups), return_inverse=True)
    if member_of.ndim != 1 or not len(names):
        raise ValueError(f"groups must be a vector that is not empty, got shape {member_of.shape}")
    random, chances = np.random.default_rng(seed), np.full(len(names), 1 / len(names))
    step = max(1, _WEIGHTS_AT_ONCE // len(member_of))
    sizes = [min(step, resamples - done) for done in range(0, resamples, step)]
    draws = [
        statistics(random.multinomial(len(names), chances, size)[:, member_of].astype(float))
        for size in sizes * (len(names) > 1)
    ]
    estimates, tail = {}, _expanded_tail(max(len(names), 2), inflation)
    for name, value in statistics(np.ones((1, len(member_of)))).items():
        values = np.concatenate([[], *(draw[name] for draw in draws)])
        values = values[~np.isnan(values)]
        enough = len(values) > _MIN_DEFINED * resamples
        low, high = np.quantile(values, [tail, 1 - tail]) if enough else (math.nan, math.nan)
        estimates[name] = Estimate(value=float(value[0]), low=float(low), high=float(high))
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
    rounding = 4 * np.finfo(float).eps * np.abs([first, second]).max()
    if not np.ptp(differences) > rounding:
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


def _standard_error(runs: np.ndarray, test_to_train: float) -> float:
    return math.sqrt((1 / len(runs) + test_to_train) * runs.var(ddof=1))


def _expanded_tail(groups: int, inflation: float) -> float:
    reach = stats.t.isf(_TAIL, groups - 1) * math.sqrt(inflation * groups / (groups - 1))
    return float(stats.norm.sf(reach))


def _pair_inflation(values: np.ndarray, groups: np.ndarray, partners: np.ndarray) -> float:
    """The variance where any shared member ties two cases, over that where only a group does."""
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
