import json
import shutil

import pytest
import torch

from hpkern.recipes.runner.folder import FORMAT, first_format
from tests import tiny_resnet
from tests.commands import invoke
from tests.released import runs, stored

pytestmark = pytest.mark.usefixtures("blank_plots")


@pytest.mark.parametrize("place", **stored("runs/*/"))
def test_a_finished_run_gives_the_same_results(place, tmp_path):
    results = runs.apply(place / "finished", place.parents[1] / "data", tmp_path)
    for name, expected in torch.load(place / "expected.pt").items():
        if expected.is_floating_point():
            torch.testing.assert_close(
                results[name], expected, rtol=0, atol=1e-3 * expected.abs().max().item()
            )
        elif place.name == "segmentation":
            assert (results[name] == expected).float().mean() > 0.999
        else:
            torch.testing.assert_close(results[name], expected, rtol=0, atol=1)


@pytest.mark.parametrize("place", **stored("runs/*/"))
def test_a_half_way_run_ends_where_the_unbroken_run_did(place, tmp_path):
    run = shutil.copytree(place / "half-way", tmp_path / "run")
    (checkpoint,) = run.rglob("last.ckpt")
    model = checkpoint.with_name("model.pt").relative_to(run)
    stopped = torch.load(checkpoint)["state_dict"]

    settings = json.loads((run / "settings.json").read_text())["settings"]
    config = tmp_path / "settings.yaml"
    config.write_text(json.dumps({name: v for name, v in settings.items() if v is not None}))
    data = place.parents[1] / "data" / settings["data"].rpartition("/")[2]
    runs.succeed(f"train {place.name}", "--config", config, "--data", data, "--out", run)

    assert (run / "results.json").exists() and not checkpoint.exists()
    assert json.loads((run / "settings.json").read_text())["format"] == FORMAT
    assert first_format(run) == first_format(place / "finished")
    unbroken, resumed = torch.load(place / "finished" / model), torch.load(run / model)
    stopped = {name.removeprefix("network."): value for name, value in stopped.items()}
    # Without its optimiser's state, a training would miss by about as much as it had left to go.
    assert distance(resumed, unbroken) < 0.1 * distance(stopped, unbroken)


def distance(first, second):
    """Between the weights and biases of two state_dicts."""
    names = [name for name in second if name.endswith(("weight", "bias"))]
    return torch.cat([(first[name] - second[name]).flatten() for name in names]).norm()


@pytest.mark.parametrize("place", **stored("runs/transfer/", release="0.3.0"))
def test_a_half_way_run_keeps_the_backbones_that_were_once_the_default(place, tmp_path):
    run = shutil.copytree(place / "half-way", tmp_path / "run")
    flags = runs.FLAGS["transfer"].replace(f"--backbones {tiny_resnet.NAME}", "")
    line, data = f"train transfer {flags}", place.parents[1] / "data/images.csv"
    refused = invoke(line, "--backbones", "resnet18", "--data", data, "--out", run)
    assert f"backbones was ['{tiny_resnet.NAME}']" in refused.stderr
    runs.succeed(line, "--data", data, "--out", run)
    assert (run / tiny_resnet.NAME / "scratch/split1/test.pt").exists()
