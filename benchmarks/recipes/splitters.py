"""Whether the most even of 64 deals flatters a classifier, beside scikit-learn's folds.

Twelve real patients cannot tell, since the true accuracy is unknown. So the splitters also meet
simulated cohorts, whose models are then scored on as many new patients as it takes.
"""

from pathlib import Path
from unittest import mock

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, StratifiedGroupKFold

from hpkern.data.images.image_set import load_images
from hpkern.data.splits import folds
from hpkern.metrics.intervals import t_interval
from hpkern.models.backbones import Classifier, Normalize
from hpkern.recipes.cam_audit.settings import Settings

FOLDS, SEEDS, COHORTS = 5, 20, 600
FEATURES, SEPARATION = 32, 5  # which give about GlaS's accuracy


def test_sets(labels, groups, seed):
    stratified = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=seed)
    arguments = labels.astype(str), groups.astype(str), FOLDS, seed, False
    with mock.patch("hpkern.data.splits._MAX_TRIES", 1):
        first = folds(*arguments, best_deal=True)
    return {
        "best of 64 deals": [split.test for split in folds(*arguments, best_deal=True)],
        "first deal": [split.test for split in first],
        "StratifiedGroupKFold": [test for _, test in stratified.split(labels, labels, groups)],
        "LeaveOneGroupOut": [test for _, test in LeaveOneGroupOut().split(labels, labels, groups)],
    }


def cross_validate(features, labels, tests):
    """The accuracy over all held-out images, and each fold's model."""
    right, models = 0, []
    for test in filter(len, tests):
        others = (np.delete(each, test, 0) for each in (features, labels))
        models.append(LogisticRegression(max_iter=1000).fit(*others))
        right += (models[-1].predict(features[test]) == labels[test]).sum()
    return right / len(labels), models


def cohort(counts, random):
    """Patients with these counts of each class. A patient's images share a random offset."""
    groups = np.repeat(np.arange(len(counts)), counts.sum(1))
    labels = np.concatenate([np.repeat([0, 1], each) for each in counts])
    features = random.normal(size=(len(labels), FEATURES))
    features += random.normal(size=(len(counts), FEATURES))[groups]
    features[:, 0] += SEPARATION * labels
    return features, labels, groups


def simulated_errors(counts):
    """For each splitter and cohort, the estimate less its own models' accuracy on new patients."""
    random, errors = np.random.default_rng(0), {}
    for seed in range(COHORTS):
        drawn = random.choice(counts, len(counts))
        if np.count_nonzero(drawn, axis=0).min() < 2:  # no splitter could both train and test
            continue
        features, labels, groups = cohort(drawn, random)
        new_features, new_labels, _ = cohort(np.tile(counts, (10, 1)), random)
        for name, tests in test_sets(labels, groups, seed).items():
            estimate, models = cross_validate(features, labels, tests)
            truth = np.mean([each.predict(new_features) == new_labels for each in models])
            errors.setdefault(name, []).append(estimate - truth)
    return {name: np.array(each) for name, each in errors.items()}


@torch.no_grad()
def pooled_features(images, backbone):
    network, normalize = Classifier(backbone, 2, pretrained=True).eval(), Normalize.of(backbone)
    pixels = torch.stack([images.image(index) for index in range(len(images))])
    pooled = torch.cat([network.features(normalize(each)).mean((2, 3)) for each in pixels.split(4)])
    # A rotation onto the images' own span leaves the regression as it is, and far quicker.
    left, values, _ = torch.linalg.svd(pooled.double(), full_matrices=False)
    return (left * values).numpy()


def compare(glas):
    settings = Settings()
    images = load_images(Path(glas), settings.size)
    features = pooled_features(images, settings.backbone)
    labels, groups = np.array(images.labels), np.array(images.groups)
    counts = np.array([np.bincount(labels[groups == g], minlength=2) for g in np.unique(groups)])
    errors, deals = simulated_errors(counts), [test_sets(labels, groups, s) for s in range(SEEDS)]
    return {
        name: {
            "glas": [cross_validate(features, labels, each[name])[0] for each in deals],
            "different_deals": len({frozenset(map(tuple, each[name])) for each in deals}),
            "cohorts": len(error),
            "bias": t_interval(error),
            "bias_beyond_best": t_interval(error - errors["best of 64 deals"]),
            "absolute_error": np.abs(error).mean(),
            "error_beyond_best": t_interval(np.abs(error) - np.abs(errors["best of 64 deals"])),
        }
        for name, error in errors.items()
    }
