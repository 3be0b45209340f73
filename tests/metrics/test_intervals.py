import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hpkern.metrics.intervals import (
    MIN_GROUPS,
    bootstrap,
    bootstrap_mean,
    bootstrap_over_runs,
    holm,
    paired_test,
    t_interval,
)

FIRST, SECOND = [0.91, 0.95, 0.88, 0.97, 0.93], [0.85, 0.93, 0.89, 0.90, 0.86]


def test_five_runs_reach_2776_standard_errors():
    estimate, error = t_interval(FIRST), np.std(FIRST, ddof=1) / math.sqrt(5)
    assert estimate["value"] == pytest.approx(0.928)
    assert (estimate["high"] - 0.928) / error == pytest.approx(2.776, abs=1e-3)
    assert (0.928 - estimate["low"]) / error == pytest.approx(2.776, abs=1e-3)


def test_one_run_or_one_group_has_no_interval():
    for estimate in t_interval([0.5]), bootstrap_mean([0, 1], ["a", "a"]):
        assert estimate["value"] == 0.5
        assert np.isnan([estimate["low"], estimate["high"]]).all()


def test_the_bootstrap_agrees_with_scipys():
    values = np.random.default_rng(0).exponential(size=60)
    ours = bootstrap_mean(values, resamples=20_000)
    level = 2 * stats.norm.cdf(stats.t.ppf(0.975, 59) * math.sqrt(60 / 59)) - 1
    theirs = stats.bootstrap([values], np.mean, confidence_level=level, method="percentile", rng=0)
    assert (ours["low"], ours["high"]) == pytest.approx(
        tuple(theirs.confidence_interval), abs=0.015
    )


def coverage(estimates):
    return np.mean([each["low"] < 0 < each["high"] for each in estimates])


@pytest.mark.parametrize("groups", [4, MIN_GROUPS - 1, MIN_GROUPS, 20])
@pytest.mark.parametrize("kind", ["dice", "right or wrong"])
def test_an_interval_that_is_given_holds_the_truth(kind, groups):
    random, shape = np.random.default_rng(0), (300, groups)
    scores = random.beta(9, 1, shape) if kind == "dice" else random.random(shape) < 0.9
    estimates = [bootstrap_mean(each - 0.9, resamples=400) for each in scores]
    given = [each for each in estimates if not math.isnan(each["low"])]
    if groups < MIN_GROUPS:
        assert not given
    else:
        assert len(given) > 150 and coverage(given) > 0.9


def test_one_large_group_among_small_ones_gives_no_interval():
    groups = np.r_[np.zeros(200), np.arange(1, 20)]
    assert math.isnan(bootstrap_mean(np.arange(219), groups)["low"])


def test_values_that_agree_give_no_interval():
    for estimate in t_interval([1, 1, 1]), bootstrap_mean([0.7] * 30):
        assert math.isnan(estimate["low"])


def test_pairs_that_share_subjects_widen_the_interval():
    fixed, moving = np.arange(30), np.roll(np.arange(30), -1)
    effects = np.random.default_rng(0).normal(size=30)
    scores = [effects[fixed] + effects[moving]]
    alone, chained, atlas = (
        bootstrap_over_runs(scores, fixed, partners) for partners in (None, moving, [99] * 30)
    )
    widening = (chained["high"] - chained["low"]) / (alone["high"] - alone["low"])
    assert widening == pytest.approx(math.sqrt(2), abs=0.15) and atlas == alone


@given(st.lists(st.integers(0, 9), min_size=10, max_size=14), st.integers(2, 5))
def test_copies_within_a_group_do_not_narrow_the_interval(values, copies):
    groups = np.arange(len(values)).repeat(copies)
    assert bootstrap_mean(np.repeat(values, copies), groups) == pytest.approx(
        bootstrap_mean(values), nan_ok=True
    )


def test_a_statistic_that_hangs_on_one_group_has_no_interval():
    def statistics(weights):
        counts = {"one": weights[:, 0], "five": weights[:, :5].sum(1)}
        return {name: np.where(count > 0, count, np.nan) for name, count in counts.items()}

    result = bootstrap(statistics, range(12))
    assert result["five"]["low"] < 5 < result["five"]["high"]
    assert result["one"]["value"] == 1 and math.isnan(result["one"]["low"])


def test_the_plain_test_is_scipys_and_the_correction_shrinks_t():
    plain, theirs = paired_test(FIRST, SECOND), stats.ttest_rel(FIRST, SECOND)
    assert (plain["t"], plain["p"]) == pytest.approx((theirs.statistic, theirs.pvalue))
    corrected = paired_test(FIRST, SECOND, test_to_train=1 / 4)
    reach = t_interval(FIRST, test_to_train=1 / 4)["high"] - 0.928
    assert reach == pytest.approx((t_interval(FIRST)["high"] - 0.928) * math.sqrt(0.45 / 0.2))
    assert corrected["t"] == pytest.approx(plain["t"] * math.sqrt(0.2 / 0.45))


@pytest.mark.parametrize("pair", [([0.9, 0.8, 0.3], [0.8, 0.7, 0.2]), ([1, 1], [1, 1]), ([1], [0])])
def test_differences_that_do_not_vary_prove_nothing(pair):
    assert math.isnan(paired_test(*pair)["p"])


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([math.nan, 0.01, 0.9]) == pytest.approx([math.nan, 0.03, 1], nan_ok=True)


def test_mismatched_input_is_refused():
    with pytest.raises(ValueError, match="got 5 and 1 values"):
        paired_test(FIRST, [0.5])
    with pytest.raises(ValueError, match="expected 5 groups"):
        bootstrap_mean(FIRST, ["a"])
    with pytest.raises(ValueError, match="not empty"):
        t_interval([])
