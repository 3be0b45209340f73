"""Every recipe's command with `--devices 2`, beside the same command in one process."""

import json

import pytest

from tests.commands import invoke, python
from tests.released import RELEASES

IMAGES = "images.csv --size 64 --batch-size 4 --epochs 2"
RESNET = "--backbone resnet10t --no-pretrained"
RECIPES = {
    "segmentation": "volumes --width 2 --steps 4 --validations 2 --pool max,bpca-running",
    "registration": "volumes --width 4 --steps 4 --validations 2 --batch-size 2 --label-weight 3 "
    "--variant strided,bpca-revert",
    "cam-audit": f"{IMAGES} {RESNET} --folds 2",
    "transfer": f"{IMAGES} --backbones test_resnet --starts scratch --splits 2 --rates 1e-3,1e-2",
    "mvt-ofml": f"{IMAGES} {RESNET} --widths 4,4,4 --heads 1,1,1 --depth 4 --max-steps 3 "
    "--ablation B,full",
    "stain-study": "images.csv --pairs basic+network,hed-light+macenko --repeats 1 --steps 4 "
    "--network-steps 2 --network-width 1 --batch-size 8 --patch-size 16 --width 1",
}


def tables(run):
    return {path.name: len(path.read_text().splitlines()) for path in run.glob("*.csv")}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_two_processes_score_every_case_once(recipe, tmp_path):
    data, *flags = RECIPES[recipe].split()
    line = ["train", recipe, "--data", RELEASES[-1] / "data" / data, *flags, "--accelerator", "cpu"]
    one, two = tmp_path / "one", tmp_path / "two"
    result = python("-m", "hpkern", *line, "--devices", "2", "--out", two, OMP_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr
    assert invoke("", *line, "--out", one).exit_code == 0
    assert tables(two) == tables(one) != {}
    assert (two / "splits.json").read_text() == (one / "splits.json").read_text()
    first, second = (json.loads((run / "results.json").read_text()) for run in (one, two))
    assert first.keys() == second.keys() and (two / "report.html").exists()
