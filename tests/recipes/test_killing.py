"""A recipe's command, killed without warning in the middle of a training."""

import glob
import json
import subprocess
import sys
import time

import pytest
import torch

from tests.commands import invoke
from tests.native_build import ROOT
from tests.released import RELEASES

SMALL = "--backbone resnet10t --no-pretrained --size 64"
RECIPES = {
    "segmentation": "msd_hippocampus --width 2 --test-share 0.01 --validation-share 0.01",
    "registration": "msd_hippocampus --width 4 --test-share 0.01 --validation-share 0.01",
    "cam-audit": f"glas {SMALL}",
    "transfer": "breakhis --backbones test_resnet --starts scratch --splits 2 --batch-size 4",
    "mvt-ofml": f"breakhis {SMALL} --batch-size 4",
    "stain-study": "monuseg --width 2 --repeats 1 --test-patches 8 --normalizers identity",
}


def has_checkpoint(folder):
    return bool(glob.glob("**/last.ckpt", root_dir=folder, recursive=True))  # noqa: PTH207 (skips drafts)


def weights(folder):
    return {str(path.relative_to(folder)): torch.load(path) for path in folder.rglob("model.pt")}


def kill_and_resume(line, flags, tmp_path):
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    command = [sys.executable, "-m", "hpkern", *line.split(), "--checkpoint-seconds", "0"]
    with subprocess.Popen([*command, *flags, "--out", killed], cwd=ROOT) as process:
        while process.poll() is None and not has_checkpoint(killed):
            time.sleep(0.02)
        process.kill()
    assert process.returncode < 0 and not (killed / "results.json").exists()

    for out in (killed, whole):
        result = invoke(line, *flags, "--out", out)
        assert result.exit_code == 0, result.stderr
    assert weights(whole) and json.loads((killed / "results.json").read_text())
    # cam-audit keeps its curves among its buffers, with NaN for the epochs that it did not reach.
    torch.testing.assert_close(weights(killed), weights(whole), rtol=0, atol=0, equal_nan=True)
    assert not [*killed.rglob("*.ckpt"), *killed.rglob(".draft-*")]


@pytest.mark.native
def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    line = "train segmentation --width 2 --steps 40 --batch-size 1 --accelerator cpu"
    kill_and_resume(line, ["--data", RELEASES[-1] / "data/volumes"], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_does_so_on_real_data(recipe, real_data, tmp_path):
    data, *flags = RECIPES[recipe].split()
    line = f"train {recipe} --preset quick --max-steps 8 --accelerator cpu"
    kill_and_resume(line, [*flags, "--data", real_data / data], tmp_path)
