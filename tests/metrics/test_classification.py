import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn import metrics

from hpkern.metrics.classification import score


def values(estimates):
    return {name: estimate["value"] for name, estimate in estimates.items()}


def scikit_learns(logits, labels, weights=None):
    predictions, classes = logits.argmax(1), np.unique(labels)
    options = {"sample_weight": weights}
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        labels, predictions, labels=classes, zero_division=np.nan, **options
    )
    chances = special.softmax(logits, 1).round(12)
    auc = [metrics.roc_auc_score(labels == k, chances[:, k], **options) for k in classes]
    return {
        "accuracy": metrics.accuracy_score(labels, predictions, **options),
        "precision": precision.mean(),
        "recall": recall.mean(),
        "f1": f1.mean(),
        "auc": np.mean(auc),
    }


@given(st.integers(2, 5), st.integers(0, 1000))
def test_the_values_are_scikit_learns(classes, seed):
    random = np.random.default_rng(seed)
    labels = np.r_[0, 1, random.integers(classes, size=20)]
    logits = random.normal(size=(6, classes))[random.integers(6, size=22)]  # with ties
    scores = score(logits, labels, np.arange(22), "abcde"[:classes], resamples=10)
    expected = scikit_learns(logits, labels)
    ours = values(scores["overall"])
    assert {name: ours[name] for name in expected} == pytest.approx(expected, nan_ok=True)
    assert np.trace(scores["confusion"]) / 22 == pytest.approx(ours["accuracy"])


def test_a_resample_is_scored_as_scikit_learn_scores_it():
    random = np.random.default_rng(1)
    labels, groups = np.arange(90) % 3, np.arange(90) // 3
    logits = random.normal(size=(90, 3)) + np.eye(3)[labels]
    overall = score(logits, labels, groups, "abc", resamples=2)["overall"]
    resamples = np.random.default_rng(0).multinomial(30, [1 / 30] * 30, 2)[:, groups]
    first, second = (scikit_learns(logits, labels, weights) for weights in resamples)
    for name in first:  # the percentiles of two values lie evenly about their mean
        total = overall[name]["low"] + overall[name]["high"]
        assert total == pytest.approx(first[name] + second[name])


def test_a_worked_example():
    labels, predictions = [0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 0]
    scores = score(np.eye(2)[predictions], labels, list("xxxxyz"), ["ill", "well"], positive=0)
    overall = values(scores["overall"])
    assert scores["confusion"] == [[3, 1], [1, 1]]
    assert (overall["sensitivity"], overall["specificity"]) == (0.75, 0.5)
    assert overall["balanced_accuracy"] == overall["auc"] == 0.625
    assert overall["majority_baseline"] == pytest.approx(4 / 6)
    assert overall["group_accuracy"] == pytest.approx((0.75 + 1 + 0) / 3)
    assert scores["roc"]["ill"]["true_positive_rate"] == [0, 0.75, 1]
    assert "fewer than 10 of the 3 groups" in scores["flags"][0]


def test_a_class_without_test_images_is_left_out_but_predicting_it_is_wrong():
    scores = score(np.eye(3)[[0, 0, 2, 1]], [0, 0, 2, 2], range(4), ["a", "lone", "c"])
    assert list(scores["per_class"]) == ["a", "c"]
    assert scores["overall"]["balanced_accuracy"]["value"] == 0.75
    assert "lone" in scores["flags"][0]


def test_zero_denominators_give_flagged_nans():
    never = score(np.eye(2)[[0, 0]], [0, 1], range(2), "ab")
    assert math.isnan(never["overall"]["precision"]["value"])
    assert never["per_class"]["b"]["f1"]["value"] == 0
    assert "never predicted: b" in never["flags"][0]
    alone = score(np.eye(2), [0, 0], range(2), "ab", positive=1)
    assert np.isnan([alone["overall"][name]["value"] for name in ("auc", "sensitivity")]).all()
    assert any("AUC is undefined" in flag for flag in alone["flags"])


def test_means_get_no_interval_if_a_class_lies_in_one_group():
    groups = np.arange(60) // 5
    labels, predictions = (groups == 0).astype(int), np.arange(60) % 20 == 0
    scores = score(np.eye(2)[predictions.astype(int)], labels, groups, "ab")
    assert scores["overall"]["accuracy"]["low"] < scores["overall"]["accuracy"]["high"]
    for name in "balanced_accuracy", "precision", "f1", "auc":
        assert scores["overall"][name]["value"] > 0 and math.isnan(scores["overall"][name]["low"])
    assert "no interval" in scores["flags"][0]


def test_a_class_with_few_groups_gets_no_interval_while_the_other_does():
    labels, wrong = (np.arange(60) < 5).astype(int), np.arange(60) % 4 == 0
    overall = score(np.eye(2)[labels ^ wrong], labels, range(60), "ab", positive=1)["overall"]
    assert overall["specificity"]["low"] < overall["specificity"]["high"]
    assert np.isnan([overall[name]["low"] for name in ("sensitivity", "auc", "f1")]).all()


def test_image_level_scores_speak_of_no_groups():
    scores = score(np.eye(2), [0, 1], range(2), "ab", image_level=True)
    assert "group" not in json.dumps({**scores, "groups": None}).replace('"groups"', "")


def test_confident_logits_are_still_ranked():
    assert score([[0, 80], [0, 90]], [0, 1], range(2), "ab")["overall"]["auc"]["value"] == 1


@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        ([[0, math.nan], [0, 1]], [0, 1], "1 of 2 images"),
        ([[0, 1], [0, 1]], [0, 2], "integers below 2"),
        ([[0, 1, 2], [0, 1, 2]], [0, 1], r"expected \(N, 2\) logits"),
    ],
)
def test_bad_input_is_refused(logits, labels, message):
    with pytest.raises(ValueError, match=message):
        score(logits, labels, range(2), "ab")
