import functools
import json

import pytest
from PIL import Image

from hpkern.bench import meters, report
from hpkern.bench.pool import Problem
from hpkern.data import mni152
from hpkern.recipes import demo
from hpkern.recipes.segmentation import data
from tests.commands import invoke


def test_no_slice_is_in_two_parts():
    slabs = [each for part in data._MNI152_SLABS.values() for each in part]
    slices = [index for slab in slabs for index in range(*slab)]
    assert len(slices) == len(set(slices))


def test_trains_three_networks_and_saves_a_picture(tmp_path, monkeypatch):
    thin = {"train": [(60, 64)], "validation": [(80, 82)], "test": [(120, 122)]}
    monkeypatch.setattr(data, "_MNI152_SLABS", thin)
    brain = [each[60:120, :, 60:120] for each in mni152.load()]
    monkeypatch.setattr(mni152, "load", lambda: brain)
    monkeypatch.setattr(meters, "copy_bandwidth", lambda _: 1e10)
    monkeypatch.setattr(report, "run", functools.partial(report.run, seconds=1e-6))
    monkeypatch.setattr(demo, "TIMED", Problem((1, 2, 8, 8, 8)))
    (tmp_path / "demo-run1").write_text("someone's file")
    picture = tmp_path / "demo.png"
    result = invoke("demo --steps 1 --out", picture)
    assert result.exit_code == 0, result.stderr
    pools = json.loads((tmp_path / "demo-run2/results.json").read_text())["pools"]
    assert list(pools) == ["max-stock", "max", "bpca"]
    assert "Test Dice" in result.stdout and "forward + backward" in result.stdout
    assert "With hpkern.accelerate" in result.stdout
    assert Image.open(picture).width > 1000
    assert "--overwrite" in invoke("demo --out", picture).stderr


@pytest.mark.slow
def test_all_networks_learn_the_tissues(tmp_path):
    assert invoke("demo --out", tmp_path / "demo.png").exit_code == 0
    pools = json.loads((tmp_path / "demo-run1/results.json").read_text())["pools"]
    assert all(min(pool["dice_by_label"]) > 0.85 for pool in pools.values())
    assert abs(pools["max"]["gain"]["value"]) < 0.02
