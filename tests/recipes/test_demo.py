import json

import pytest
from PIL import Image

from hpkern.bench.pool import Problem
from hpkern.recipes import demo
from hpkern.recipes.segmentation import data
from tests.commands import invoke


def test_no_slice_is_in_two_parts():
    slabs = [each for part in data._MNI152_SLABS.values() for each in part]
    slices = [index for slab in slabs for index in range(*slab)]
    assert len(slices) == len(set(slices))


def test_an_error_without_a_message_is_named(monkeypatch):
    def run(*_):
        raise MemoryError

    monkeypatch.setattr(demo, "run", run)
    assert invoke("demo").stderr == "Error: MemoryError\n"


@pytest.mark.parametrize(
    ("steps", "least_dice"), [(40, 0.5), pytest.param(150, 0.85, marks=pytest.mark.slow)]
)
def test_trains_both_networks_and_saves_a_picture(steps, least_dice, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "TIMED", Problem((1, 2, 8, 8, 8)))
    (tmp_path / "demo-run1").write_text("someone's file")
    picture = tmp_path / "demo.png"
    result = invoke(f"demo --steps {steps} --out", picture)
    assert result.exit_code == 0, result.stderr
    pools = json.loads((tmp_path / "demo-run2/results.json").read_text())["pools"]
    for name in ("max", "bpca"):
        assert min(pools[name]["dice_by_label"]) > least_dice
    assert "Test Dice" in result.stdout and "forward + backward" in result.stdout
    assert Image.open(picture).width > 1000
    assert "--overwrite" in invoke("demo --out", picture).stderr
