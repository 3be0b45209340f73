"""Scores of a classifier on a test set, with intervals from a bootstrap over groups.

scikit-learn gives the confusion matrix and the ROC curves. Its ratios would cost ten seconds over
the resamples, so they are taken here for all resamples at once; the tests hold them to its values.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse, special
from sklearn.metrics import confusion_matrix, roc_curve

from hpkern.metrics.intervals import MIN_GROUPS, Estimate, bootstrap, effective_groups

_PER_CLASS = ("precision", "recall", "f1", "auc")
_MAX_CURVE_POINTS = 200


class Curve(TypedDict):
    false_positive_rate: list[float]
    true_positive_rate: list[float]


class Scores(TypedDict):
    """
    Attributes:
        images, groups: How many were scored.
        units: What the bootstrap drew, in words: "12 groups" or "40 images".
        positive: With two classes, the one whose recall is the sensitivity.
        confusion: Counts by true class (rows) and predicted class, over all `classes`.
        overall: accuracy, balanced_accuracy, the macro precision, recall, f1 and auc,
            majority_baseline, group_accuracy (each group counts once) unless image-level, and with
            a positive class its sensitivity and specificity.
        per_class: precision, recall, f1 and auc (one against the rest), of the scored classes.
        flags: Sentences on what is undefined, left out or unsure.
    """

    classes: list[str]
    images: int
    groups: int
    units: str
    positive: str | None
    confusion: list[list[int]]
    overall: dict[str, Estimate]
    per_class: dict[str, dict[str, Estimate]]
    roc: dict[str, Curve]
    flags: list[str]


def score(
    logits: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike,
    classes: Sequence[str],
    positive: int | None = None,
    predictions: ArrayLike | None = None,
    resamples: int = 1000,
    image_level: bool = False,
) -> Scores:
    """Score (N, K) logits against N class indices. A ratio with a zero denominator is NaN.

    A class with no test image is left out of the averages; predicting it still counts as a mistake.

    Args:
        groups: Each image's patient or slide; its own index if there are none.
        positive: The index of the diseased class, if there are two.
        predictions: N class indices, if they are not those of the largest logits.
        image_level: Whether the groups are only images, or sets of identical ones.
    """
    logits, labels, groups = np.asarray(logits, dtype=float), np.asarray(labels), np.asarray(groups)
    _check(logits, labels, groups, len(classes), positive)
    predictions = logits.argmax(1) if predictions is None else np.asarray(predictions)
    scored = np.unique(labels).tolist()
    # Log-odds rank as probabilities do, but confident ones do not round to a tie.
    odds = {k: logits[:, k] - special.logsumexp(np.delete(logits, k, 1), axis=1) for k in scored}
    statistics = _statistics(odds, labels, predictions, groups, len(classes))
    estimates = bootstrap(
        statistics, groups, resamples, subsets=_subsets(labels, predictions, groups)
    )
    per_class = {k: {name: estimates.pop(f"{name} {k}") for name in _PER_CLASS} for k in scored}
    if positive is not None:
        undefined = Estimate(value=math.nan, low=math.nan, high=math.nan)
        for name, k in ("sensitivity", positive), ("specificity", 1 - positive):
            estimates[name] = per_class[k]["recall"] if k in per_class else undefined
    if image_level:
        del estimates["group_accuracy"]
    count = len(np.unique(groups))
    scores = Scores(
        classes=list(classes),
        images=len(labels),
        groups=count,
        units=f"{count} {'image' if image_level else 'group'}{'s' if count > 1 else ''}",
        positive=None if positive is None else classes[positive],
        confusion=confusion_matrix(labels, predictions, labels=range(len(classes))).tolist(),
        overall=estimates,
        per_class={classes[k]: each for k, each in per_class.items()},
        roc={classes[k]: _curve(labels == k, odds[k]) for k in scored if len(scored) > 1},
        flags=[],
    )
    scores["flags"] = _flags(scores)
    return scores


def _check(
    logits: np.ndarray, labels: np.ndarray, groups: np.ndarray, classes: int, positive: int | None
) -> None:
    count = labels.size
    if (
        not count
        or logits.shape != (count, classes)
        or not labels.shape == groups.shape == (count,)
    ):
        raise ValueError(
            f"expected (N, {classes}) logits with N > 0 labels and groups, "
            f"got the shapes {logits.shape}, {labels.shape} and {groups.shape}"
        )
    if labels.dtype.kind not in "iu" or not 0 <= labels.min() <= labels.max() < classes:
        raise ValueError(f"labels must be integers below {classes}, got {np.unique(labels)}")
    if bad := int((~np.isfinite(logits).all(1)).sum()):
        raise ValueError(f"logits must be finite, but those of {bad} of {count} images are not")
    if positive is not None and (classes != 2 or positive not in (0, 1)):
        raise ValueError(f"positive must index one of two classes, got {positive} of {classes}")


def _statistics(
    odds: dict[int, np.ndarray],
    labels: np.ndarray,
    predictions: np.ndarray,
    groups: np.ndarray,
    classes: int,
) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """Every ratio, as a function of (B, N) weights."""
    right, scored = labels == predictions, list(odds)
    one_hot = sparse.eye_array(classes, format="csr")[:, scored]
    is_class, is_called = one_hot[labels], one_hot[predictions]
    _, member_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    share_of_group = 1 / sizes[member_of]
    areas = [_weighted_area(labels == k, odds[k]) for k in scored]

    @np.errstate(invalid="ignore")
    def statistics(weights: np.ndarray) -> dict[str, np.ndarray]:
        hits, true, called = (weights * right) @ is_class, weights @ is_class, weights @ is_called
        ratios = {
            "precision": hits / called,
            "recall": hits / true,
            "f1": 2 * hits / (true + called),
            "auc": np.stack([area(weights) for area in areas], 1),
        }
        # Without one of the classes, a resample's means would be other statistics.
        ratios = {name: np.where(true > 0, each, np.nan) for name, each in ratios.items()}
        macro = {name: each.mean(1) for name, each in ratios.items()}
        return {
            "accuracy": hits.sum(1) / true.sum(1),
            "balanced_accuracy": macro["recall"],
            **macro,
            "group_accuracy": weights @ (right * share_of_group) / (weights @ share_of_group),
            "majority_baseline": true.max(1) / true.sum(1),
            **{f"{n} {k}": each[:, i] for n, each in ratios.items() for i, k in enumerate(scored)},
        }

    return statistics


def _subsets(labels: np.ndarray, predictions: np.ndarray, groups: np.ndarray) -> dict[str, float]:
    """How many groups each ratio rests on. A mean over classes rests on its scarcest class."""
    subsets = {"group_accuracy": float(len(np.unique(groups)))}
    for k in np.unique(labels):
        true = effective_groups(groups[labels == k])
        counts = {
            "precision": effective_groups(groups[predictions == k]),
            "recall": true,
            "f1": true,
            "auc": min(true, effective_groups(groups[labels != k])),
        }
        for name, count in counts.items():
            subsets[f"{name} {k}"] = count
            subsets[name] = min(count, subsets.get(name, count))
    return subsets | {"balanced_accuracy": subsets["recall"]}


def _weighted_area(positive: np.ndarray, odds: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The AUC as the weighted share of pairs in the right order, ties counting half."""
    negatives = np.flatnonzero(~positive)[odds[~positive].argsort()]
    beaten = odds[negatives].searchsorted(odds[positive], "left")
    matched = odds[negatives].searchsorted(odds[positive], "right")

    def area(weights: np.ndarray) -> np.ndarray:
        below = np.pad(weights[:, negatives].cumsum(1), ((0, 0), (1, 0)))
        ours = weights[:, positive]
        wins = (ours * (below[:, beaten] + below[:, matched])).sum(1) / 2
        return wins / (ours.sum(1) * below[:, -1])

    return area


def _curve(positive: np.ndarray, odds: np.ndarray) -> Curve:
    false, true, _ = roc_curve(positive, odds)
    kept = np.unique(np.linspace(0, len(false) - 1, _MAX_CURVE_POINTS).round().astype(int))
    return Curve(false_positive_rate=false[kept].tolist(), true_positive_rate=true[kept].tolist())


def _flags(scores: Scores) -> list[str]:
    flags, per_class = [], scores["per_class"]
    if absent := [name for name in scores["classes"] if name not in per_class]:
        flags.append(f"Left out of the metrics, for lack of test images: {', '.join(absent)}.")
    if never := [
        name for name, each in per_class.items() if math.isnan(each["precision"]["value"])
    ]:
        flags.append(f"Precision is undefined for what was never predicted: {', '.join(never)}.")
    if len(per_class) < 2:
        flags.append("The AUC is undefined, since the test images are all of one class.")
    defined = [each for each in scores["overall"].values() if not math.isnan(each["value"])]
    if any(math.isnan(each["low"]) for each in defined):
        flags.append(
            f"Some scores have no interval: they rest on fewer than {MIN_GROUPS} of the "
            f"{scores['units']}, counting small ones as less, or no resample changes them."
        )
    return flags
