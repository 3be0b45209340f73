import typing

import numpy as np
import pytest
import torch
from torch import nn

from hpkern.models.backbones import Normalize
from hpkern.recipes.classification.maps import map_sheet, map_strip
from hpkern.recipes.classification.report import interval
from hpkern.recipes.classification.settings import Augment, ClassifierSettings
from hpkern.recipes.classification.task import ClassificationTask
from hpkern.recipes.runner import open_run
from hpkern.recipes.transfer.settings import Settings as Transfer
from hpkern.stain import GROUPS


def test_every_stain_group_can_be_chosen():
    assert typing.get_args(Augment) == ("none", *GROUPS)


@pytest.mark.parametrize("group", GROUPS)
def test_only_training_images_are_augmented(group):
    normalize = Normalize([0.5] * 3, [0.5] * 3)
    task = ClassificationTask(nn.Identity(), normalize, group, accelerated=False)
    images = torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8)
    with torch.autocast("cpu", torch.bfloat16):
        augmented = task.inputs(images)
    assert augmented.dtype == torch.float32 and not torch.equal(augmented, normalize(images))
    assert torch.equal(task.eval().inputs(images), normalize(images))


@pytest.mark.parametrize(
    ("classes", "named", "expected"),
    [
        (["abnormal", "normal"], None, 0),
        (["Benign", "Malignant"], None, 1),
        (["cancer", "no_cancer"], None, 0),
        (["cancer", "noncancer"], None, 0),
        (["glioma", "notumor"], None, 0),
        (["Parasitized", "Uninfected"], None, 0),
        (["non-normal", "Normal"], None, 0),
        (["healthy", "unhealthy"], None, 1),
        (["nodule", "normal"], None, 0),
        (["a", "b"], "A", 0),
        (["a", "b", "normal"], None, None),
    ],
)
def test_the_positive_class(classes, named, expected):
    assert ClassifierSettings(positive=named).positive_class(classes) == expected


@pytest.mark.parametrize(
    "classes",
    [
        ["0", "1"],
        ["polyp", "stomach"],
        ["non-Hodgkin", "reactive"],
        ["luminal", "triple negative"],
        ["benign polyp", "mucosa"],
        ["benign", "clear"],
        ["control", "normal"],
    ],
)
def test_the_positive_class_is_asked_for_rather_than_guessed(classes):
    with pytest.raises(ValueError, match="pass --positive"):
        ClassifierSettings().positive_class(classes)


def test_a_run_that_guessed_resumes_with_positive(tmp_path):
    with open_run(Transfer(), tmp_path, None) as run:
        run.cached("work", lambda: 1)
    with open_run(Transfer(positive="polyp"), tmp_path, None) as run:
        assert run.cached("work", lambda: 2) == 1


def test_an_interval_of_a_share_stays_within_0_and_1():
    assert interval({"value": 0.9, "low": 0.7, "high": 1.1}) == "0.900 (0.700 to 1.000)"
    assert interval({"value": 0.9, "low": np.nan, "high": np.nan}) == "0.900"
    assert interval({"value": None, "low": None, "high": None}) == "n/a"


def test_a_map_is_red_where_its_evidence_is():
    maps = torch.zeros(1, 4, 4)
    maps[0, 0, 3] = 1
    strip = map_strip(np.zeros((50, 100, 3), np.uint8), maps, longest=40).astype(int)
    assert strip.shape == (20, 86, 3) and not strip[:, :40].any()
    redness = strip[:, 46:, 0] - strip[:, 46:, 2]
    assert redness[0, -1] > 0 >= max(redness[0, 0], redness[-1, -1])


def test_any_name_fits_on_a_sheet():
    titles = ["x" * 200, "two\nlines \udcff é"]
    sheet = map_sheet(np.zeros((1, 900, 3), np.uint8), torch.rand(1, 2, 2), titles, "", longest=60)
    assert sheet.size == (138, 45)
