"""The transfer study and `hpkern explain`, on tinted noise and a tiny ResNet."""

import csv
import json
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from scipy import stats

from hpkern.data.images import read_image, resize_image
from hpkern.data.splits import Split
from hpkern.recipes.classification.data import announce, load
from hpkern.recipes.classification.predictor import load_predictor
from hpkern.recipes.transfer import trial
from hpkern.recipes.transfer.predict import normalizer
from hpkern.recipes.transfer.settings import Settings
from hpkern.recipes.transfer.train import train
from tests.commands import invoke

ILL, WELL = "=ill<b>$x^$", "normal"
TINY = {"backbones": "test_resnet", "size": 64, "epochs": 2, "batch_size": 8, "splits": 2}
ARMS = ["test_resnet/scratch", "test_resnet/pretrained"]


def write_images(folder, patients=10):
    """Each patient has two images of each class. The tint is faint, so that some are missed."""
    random = np.random.default_rng(0)
    rows = [("path", "label", "group")]
    for number in range(4 * patients):
        pixels = random.integers(0, 200, (4, 6, 3)) + np.array([30 * (number % 2), 0, 0])
        Image.fromarray(pixels.astype(np.uint8)).resize((60, 40)).save(folder / f"{number}.png")
        rows.append((f"{number}.png", ILL if number % 2 else WELL, f"p{number // 4}"))
    with (folder / "images.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "images.csv"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def checkpoint():
    torch.manual_seed(1)
    return timm.create_model("test_resnet", zero_init_last=False).state_dict()


def serve(monkeypatch, checkpoint):
    monkeypatch.setattr(
        timm.models._builder, "load_state_dict_from_hf", lambda *_, **__: dict(checkpoint)
    )


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    def refuse(*arguments, **options):
        raise ConnectionError("no route to the hub")

    monkeypatch.setattr(timm.models._builder, "load_state_dict_from_hf", refuse)


@pytest.fixture(scope="module")
def run(data, checkpoint, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in TINY.items())
    with pytest.MonkeyPatch.context() as patch:
        serve(patch, checkpoint)
        line = f"train transfer {flags} --rates 1e-2,1e-1,1e30 --augment hed-light --data"
        result = invoke(line, data, "--out", out)
    assert result.exit_code == 0, result.output
    return out


@pytest.fixture(scope="module")
def results(run):
    return json.loads((run / "results.json").read_text())


@pytest.fixture(scope="module")
def predictions(run):
    with (run / "predictions.csv").open() as file:
        return list(csv.DictReader(file))


def test_no_patient_is_in_two_parts(run):
    for split in json.loads((run / "splits.json").read_text())["splits"]:
        patients = [{int(name[:-4]) // 4 for name in names} for names in split.values()]
        assert all(patients) and sum(map(len, patients)) == 10


def test_validation_picks_the_rate_and_only_its_weights_stay(run, results):
    assert list(results["arms"]) == ARMS
    trials = [each for arm in results["arms"].values() for each in arm["splits"]]
    for each in trials:
        *finite, diverged = each["tried"]
        assert diverged == {"rate": 1e30, "error": None}
        assert each["rate"] == min(finite, key=lambda tried: tried["error"])["rate"]
    kept = {path.parent.relative_to(run).as_posix() for path in run.rglob("model.pt")}
    assert kept == {each["training"] for each in trials}


def test_scores_follow_from_the_saved_predictions(results, predictions):
    for arm in results["arms"].values():
        accuracies, sensitivities = [], []
        for split in "12":
            rows = [r for r in predictions if (r["start"], r["split"]) == (arm["start"], split)]
            accuracies.append(np.mean([r["label"] == r["prediction"] for r in rows]))
            sensitivities.append(
                np.mean([r["prediction"] != WELL for r in rows if r["label"] != WELL])
            )
        assert arm["mean"]["accuracy"]["value"] == pytest.approx(np.mean(accuracies))
        assert arm["mean"]["sensitivity"]["value"] == pytest.approx(np.mean(sensitivities))


def test_the_honest_test_is_corrected(results):
    scratch, pretrained = (
        np.array([each["scores"]["overall"]["auc"]["value"] for each in arm["splits"]])
        for arm in results["arms"].values()
    )
    test, sizes = results["tests"][1], results["splits"][0]
    shrinkage = math.sqrt(0.5 / (0.5 + sizes["test"] / sizes["train"]))
    assert test["t"] == pytest.approx(stats.ttest_rel(pretrained, scratch).statistic * shrinkage)
    assert test["p_holm"] >= test["p"]


def test_names_stay_text_and_maps_are_shown(run, results, predictions):
    report = (run / "report.html").read_text()
    assert "Honest protocol" in report and "=ill&lt;b&gt;$x^$" in report and "<b>" not in report
    assert {row["label"] for row in predictions} == {f"'{ILL}", WELL}
    for kind, panels in ("right", 2), ("wrong", 3):
        picture = read_image(run / results["maps"][kind][0]["file"])
        assert picture.shape[:2] == (149, 230 * panels - 6)


def test_a_saved_model_repeats_its_test_logits_offline(run, data, predictions):
    row = next(r for r in predictions if (r["start"], r["split"]) == ("pretrained", "2"))
    predictor = load_predictor(run, "test_resnet/pretrained/split2")
    image = torch.from_numpy(resize_image(read_image(data.parent / row["image"]), 64))
    logits, _ = predictor(image.movedim(2, 0)[None])
    expected = [float(row[f"logit {name}"]) for name in (ILL, WELL)]
    assert logits[0].tolist() == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_a_resumed_run_trains_nothing_again(run, results, checkpoint, tmp_path, monkeypatch):
    serve(monkeypatch, checkpoint)
    monkeypatch.delattr(trial, "TransferTask")
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("results.json"))
    train(Settings(**json.loads((run / "settings.json").read_text())["settings"]), copy)
    assert json.loads((copy / "results.json").read_text()) == results
    assert (copy / "report.html").read_text() == (run / "report.html").read_text()


def test_the_paper_protocol_is_labelled_and_uncorrected(
    data, checkpoint, tmp_path, monkeypatch, blank_plots
):
    serve(monkeypatch, checkpoint)
    results = train(Settings(**TINY, data=data, protocol="paper", cross_validate=True), tmp_path)
    assert results["splits"] == [{"train": 20, "validation": 0, "test": 20}] * 2
    assert "Paper protocol, image-level" in (tmp_path / "report.html").read_text()
    assert results["featured"] == ARMS[1] and "p_holm" not in results["tests"][0]
    assert str(load_predictor(tmp_path)) == f"{ARMS[1]}/split1 (paper protocol, image-level)"
    distances = []
    for arm in results["arms"].values():
        first = arm["splits"][0]
        assert (first["rate"], first["best_step"]) == (1e-4, 6)
        weights = torch.load(tmp_path / first["training"] / "model.pt")
        distances.append((weights["backbone.conv1.0.weight"] - checkpoint["conv1.0.weight"]).norm())
    assert 0 < distances[1] < distances[0] / 10


def test_too_few_groups_for_validation_take_the_middle_rate(tmp_path):
    options = {**TINY, "starts": "scratch", "splits": 1, "size": 32, "examples": 0}
    results = train(Settings(**options, data=write_images(tmp_path, 3)), tmp_path / "run")
    assert results["arms"][ARMS[0]]["splits"][0]["rate"] == 1e-3
    report = (tmp_path / "run/report.html").read_text()
    assert "Too few groups for validation" in report and "larger --size" in report


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backbones test_resnet", "no route to the hub"),
        ("--backbones resnet51x", "timm model"),
        ("--positive cancer", "got 'cancer'"),
        ("--protocol paper --rates 0.1,0.01", "--rates must be one value"),
        ("--backbones vgg11 --starts scratch --size 16", "cannot take images of 16 pixels"),
    ],
)
def test_bad_settings_leave_no_folder(data, tmp_path, flags, message):
    result = invoke(f"train transfer {flags} --data", data, "--out", tmp_path / "run")
    assert result.exit_code == 1 and message in result.stderr
    assert not (tmp_path / "run").exists()


def test_a_class_that_validation_lacks_is_announced(tmp_path):
    table = write_images(tmp_path, 3)
    settings = Settings(data=table, size=16)
    run = SimpleNamespace(machine=SimpleNamespace(rank_zero=lambda action: action()))
    images = load(settings)
    well = [index for index, label in enumerate(images.labels) if label == 1]
    splits = [Split([], well, []), Split([], list(range(12)), [])]
    (lacking,) = announce(run, settings, images, splits=splits)["cautions"]
    assert "in 1 of 2 splits" in lacking and ILL in lacking


def test_unscaled_inputs_are_only_centred():
    black = torch.zeros(1, 3, 1, 1, dtype=torch.uint8)
    result = normalizer(Settings(normalization="unscaled"), "resnet50")(black)
    assert result.flatten().tolist() == pytest.approx([-123.68, -116.779, -103.939])


def test_explain_keeps_namesakes_apart_and_goes_on_after_a_bad_file(run, data, tmp_path):
    for folder, source in ("a", "0.png"), ("b", "1.png"):
        (tmp_path / folder).mkdir()
        shutil.copy(data.parent / source, tmp_path / folder / "x.png")
    (tmp_path / "a/broken.png").write_text("not a picture")
    inputs, out = [tmp_path / "missing.png", tmp_path / "a", tmp_path / "b"], tmp_path / "out"
    result = invoke("explain", run, *inputs, "--out", out)
    assert result.exit_code == 1 and "2 of 4 images were skipped" in result.stderr
    assert "broken.png" in result.stderr and "missing.png" in result.stderr
    assert sorted(path.name for path in out.iterdir()) == ["a_x.png", "b_x.png"]
    assert not np.array_equal(read_image(out / "a_x.png"), read_image(out / "b_x.png"))
    assert "--overwrite" in invoke("explain", run, *inputs, "--out", out).stderr


def test_explain_predicts_what_the_test_did(run, data, predictions, tmp_path):
    row = predictions[0]
    line = f"explain --model test_resnet/{row['start']}/split{row['split']} --top 1 --cpu"
    result = invoke(line, run, data.parent / row["image"], "--out", tmp_path)
    _, name, probability, picture = result.stdout.strip().split("\t")
    assert result.exit_code == 0 and name == row["prediction"].lstrip("'")
    assert float(probability) == pytest.approx(float(row[f"probability {name}"]), abs=1e-3)
    assert read_image(picture).shape == (256 + 44, 2 * 390 + 6, 3)


def test_explain_refuses_before_it_writes(run, data, tmp_path):
    image, out = data.parent / "0.png", tmp_path / "out"
    for arguments, message in [
        ((run, image, "--out", data.parent, "--overwrite"), "one of the inputs"),
        ((run, image, "--out", out, "--model", "best"), "test_resnet/scratch/split1"),
        ((tmp_path, image, "--out", out), "not a run folder"),
    ]:
        result = invoke("explain", *arguments)
        assert result.exit_code == 1 and message in result.stderr
    assert not out.exists()


@pytest.mark.slow
def test_three_classes_of_endoscopy_images(real_data, tmp_path):
    options = {**TINY, "starts": "scratch", "rates": 0.01, "data": real_data / "kvasir_classes"}
    with pytest.raises(ValueError, match="--image-level"):
        train(Settings(**options), tmp_path)
    results = train(Settings(**options, image_level=True), tmp_path)
    assert list(results["arms"][ARMS[0]]["splits"][0]["scores"]["roc"]) == [
        "abnormal",
        "dyed",
        "normal",
    ]


def test_explain_scales_16_bits_as_the_training_did(tmp_path, blank_plots):
    random, run = np.random.default_rng(0), tmp_path / "run"
    for name, top in ("dim", 900), ("bright", 3900):
        (tmp_path / "set" / name).mkdir(parents=True)
        for number in range(5):
            pixels = random.integers(top - 300, top, (8, 8), "u2")
            Image.fromarray(pixels).save(tmp_path / f"set/{name}/{number}.png")
    flags = "--backbones test_resnet --starts scratch --size 32 --splits 1 --max-steps 1"
    line = f"train transfer {flags} --rates 1e-2 --image-level --positive dim --data"
    assert invoke(line, tmp_path / "set", "--out", run).exit_code == 0
    assert invoke("explain", run, tmp_path / "set/dim/0.png", "--out", tmp_path).exit_code == 0
    shown = read_image(tmp_path / "0.png")[100:300, 100:300]  # within the sheet's first panel
    assert shown.mean() == pytest.approx(750 / 16, abs=5)
