import csv
import json
import math
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from hpkern.data.images.layouts.public_sets import BREAKHIS_SUBTYPES
from hpkern.recipes.classification import data
from hpkern.recipes.classification.predictor import load_predictor
from hpkern.recipes.mvt_ofml.network import create_network, create_resnet
from hpkern.recipes.mvt_ofml.settings import Settings
from hpkern.recipes.mvt_ofml.task import MutualTask
from hpkern.recipes.mvt_ofml.train import plan, train
from hpkern.recipes.mvt_ofml.variants import ABLATIONS
from tests.commands import invoke

# The run that the tests share is made before this applies, so its plots are drawn.
pytestmark = pytest.mark.usefixtures("blank_plots")

TINY = {
    "backbone": "test_resnet.r160_in1k",
    "pretrained": False,
    "size": 32,
    "patches": (16, 8, 8),
    "widths": (8, 16, 8),
    "heads": (1, 2, 1),
    "depth": 4,
    "batch_size": 8,
    "epochs": 1,
    "accelerator": "cpu",
}
MODELS = ["A", "B", "D", "E", "full"]


@pytest.fixture(scope="module")
def breakhis(tmp_path_factory):
    """Three patients of each subtype at two magnifications. Malignant images are the redder."""
    root, random = tmp_path_factory.mktemp("breakhis"), np.random.default_rng(0)
    for number, (code, subtype) in enumerate(BREAKHIS_SUBTYPES.items()):
        kind, colour = ("benign", (40, 90, 160)) if number < 4 else ("malignant", (160, 40, 90))
        (folder := root / kind / subtype).mkdir(parents=True)
        for patient in range(3):
            for power in (40, 100):
                pixels = (random.integers(0, 60, (24, 36, 3)) + colour).astype(np.uint8)
                name = f"SOB_{kind[0].upper()}_{code}-14-{number + 1}{patient}-{power}-001.png"
                Image.fromarray(pixels).save(folder / name)
    return root


@pytest.fixture(scope="module")
def run(breakhis, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mvt")
    (folder / "tiny.yaml").write_text(json.dumps(TINY))
    result = invoke(
        f"train mvt-ofml --ablation {','.join(MODELS)} --epochs 2 --learning-rate 0.01",
        *("--augment", "hed-light", "--config", folder / "tiny.yaml"),
        *("--data", breakhis, "--out", folder / "run"),
    )
    assert result.exit_code == 0, result.output
    return folder / "run"


def read(run, name):
    return json.loads((run / name).read_text())


def predictions(run, model):
    with (run / "predictions.csv").open(encoding="utf-8-sig") as file:
        return [row for row in csv.DictReader(file) if row["model"] == model]


def test_ablations_share_a_run(run):
    results = read(run, "results.json")
    models = results["models"]
    assert {name: (list(model["heads"]), model["output"]) for name, model in models.items()} == {
        "A": (["resnet"], "resnet"),
        "B": (["transformer"], "transformer"),
        "D": (["joint"], "joint"),
        "E": (["resnet", "transformer", "ensemble"], "ensemble"),
        "full": (["resnet", "transformer", "ensemble", "fusion"], "fusion"),
    }
    assert models["full"]["steps"] == 2 * math.ceil(4 * results["split"]["train"] / 8)
    errors = [model["validation_error"] for model in models.values()]
    assert models[results["chosen"]]["validation_error"] == min(errors)
    report = (run / "report.html").read_text()
    assert all(f"Model {name}" in report for name in MODELS) and "t-SNE" in report


def test_the_full_model_learns_two_classes_by_default(run):
    scores = read(run, "results.json")["models"]["full"]["scores"]
    assert (scores["classes"], scores["positive"]) == (["benign", "malignant"], "malignant")
    assert scores["overall"]["auc"]["value"] == 1


def test_no_patient_is_in_two_parts(run):
    (split,) = read(run, "splits.json")["splits"]
    patients = [{name.split("-")[2] for name in names} for names in split.values()]
    assert all(patients) and sum(map(len, patients)) == len(set.union(*patients)) == 24


@pytest.mark.parametrize("name", ["B", "full"])
def test_breakdowns_follow_from_the_predictions(run, name):
    def accuracy(column, value):
        rows = [row for row in predictions(run, name) if row[column] == value]
        return pytest.approx(np.mean([row["label"] == row["prediction"] for row in rows]))

    model = read(run, "results.json")["models"][name]
    assert list(model["magnifications"]) == ["40x", "100x"]
    for power, scores in model["magnifications"].items():
        assert scores["overall"]["accuracy"]["value"] == accuracy("magnification", power)
    for patient, each in model["patients"]["each"].items():
        assert each["accuracy"] == accuracy("group", patient)
    by_group = model["scores"]["overall"]["group_accuracy"]["value"]
    assert model["patients"]["mean"]["value"] == pytest.approx(by_group)
    assert np.shape(model["tsne"]["points"]) == (model["scores"]["images"], 2)


@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_model_repeats_its_test_logits(run, breakhis, name):
    images, row = data.load(Settings(**TINY, data=breakhis)), predictions(run, name)[0]
    index = [record.name for record in images.records].index(row["image"])
    logits, maps = load_predictor(run, name)(images.image(index)[None])
    saved = [float(row[f"logit {each}"]) for each in images.classes]
    assert logits[0].tolist() == pytest.approx(saved, abs=1e-4)
    assert maps.shape[:2] == (1, 2) and maps.isfinite().all() and maps.any()


def test_explain(run, breakhis, tmp_path):
    image = next(breakhis.rglob("*.png"))
    result = invoke("explain", run, image, "--model", "full", "--out", tmp_path)
    assert result.exit_code == 0, result.output
    assert len(list(tmp_path.glob("*.png"))) == 1


def test_the_paper_protocol_on_eight_classes_and_its_resumption(breakhis, tmp_path):
    settings = Settings.combine("paper", **TINY, data=breakhis, classes=8, max_steps=2, tap=1)
    results = train(settings, tmp_path)
    model = results["models"]["full"]
    assert results["data"]["label"].startswith("Paper protocol")
    assert (results["split"]["validation"], len(model["scores"]["classes"])) == (0, 8)
    assert all(patient.startswith("14-") for patient in model["patients"]["each"])
    before = (tmp_path / "results.json").read_text()
    (tmp_path / "results.json").unlink()
    shutil.rmtree(tmp_path / "full" / "maps")
    train(settings, tmp_path)
    assert (tmp_path / "results.json").read_text() == before


def test_a_model_that_diverges_is_listed_and_the_rest_go_on(breakhis, tmp_path, monkeypatch):
    step = MutualTask.training_step

    def poisoned(task, batch):
        return step(task, batch) * (math.nan if task.network.transformer is None else 1)

    monkeypatch.setattr(MutualTask, "training_step", poisoned)
    results = train(Settings(**TINY, data=breakhis, ablation="A,B", max_steps=1), tmp_path / "two")
    assert (results["diverged"], list(results["models"])) == (["A"], ["B"])
    assert "Diverged, and left out: A" in (tmp_path / "two/report.html").read_text()
    with pytest.raises(ValueError, match="must be one of B"):
        load_predictor(tmp_path / "two", "A")
    with pytest.raises(FloatingPointError, match="A diverged"):
        train(Settings(**TINY, data=breakhis, ablation="A", max_steps=1), tmp_path / "one")


def test_four_class_folders_without_patients(tmp_path):
    classes, random = ["$x^$", "<b>in situ", "_benign", "normal"], np.random.default_rng(0)
    for name in classes:
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(3):
            pixels = random.integers(0, 256, (9, 12, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(tmp_path / "data" / name / f"{number}.tif")
    values = TINY | {"data": tmp_path / "data", "ablation": "C", "max_steps": 1}
    with pytest.raises(ValueError, match="--image-level"):
        train(Settings(**values), tmp_path / "run")
    model = train(Settings(**values, image_level=True), tmp_path / "run")["models"]["C"]
    assert list(model["scores"]["per_class"]) == classes
    assert (model["patients"], model["magnifications"]) == (None, {})
    assert "<b>in situ" not in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize("protocol", ["honest", "paper"])
def test_only_the_paper_protocol_fixes_the_mixtures(breakhis, protocol):
    settings = Settings(**TINY, data=breakhis, protocol=protocol)
    images = data.load(settings)
    mixed = plan(settings, ABLATIONS["full"], images, *images.hold_outs(0.3, 1, 0)).dataset
    first, second = (torch.stack([image for image, _ in mixed]) for _ in range(2))
    assert torch.equal(first, second) == (protocol == "paper")


def task_of(**values):
    settings = Settings(**TINY | values)
    resnet = create_resnet(settings.backbone, pretrained=False)
    task = MutualTask(create_network(settings, ABLATIONS["A"], 2, resnet), settings)
    task.steps = 100
    return task


def test_optimizers():
    def described(task):
        group = task.optimizer().param_groups[0]
        return [group[key] for key in ("lr", "betas", "weight_decay", "decoupled_weight_decay")]

    honest, paper = task_of(epochs=50), task_of(protocol="paper")
    assert described(honest) == [3e-4, (0.9, 0.999), 0.05, True]
    assert described(paper) == [0.01, (0.8, 0.999), 5e-4, False]
    assert described(task_of(protocol="paper", learning_rate=1e-4))[0] == 1e-4
    steps = (0, 9, 10, 55, 100)
    assert [honest.lr_factor(step) for step in steps] == pytest.approx([0.1, 1, 1, 0.5, 0])
    assert [paper.lr_factor(step) for step in steps] == [1] * 5


@pytest.mark.parametrize("preset", [None, "paper"])
def test_the_default_model_is_the_paper_s(preset):
    settings = Settings.combine(preset)
    with torch.device("meta"):
        resnet = create_resnet(settings.backbone, pretrained=False)
        network = create_network(settings, settings.variants()["full"], 8, resnet)
    assert sum(weight.numel() for weight in network.parameters()) == 70_631_512


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ({"mixup": False}, ["G"]),
        ({"ablation": "F,G,full", "mixup": True}, ["F-mixup", "full"]),
        ({"transformer": "plain", "ensemble": False}, ["full-plain-no-ensemble"]),
        ({"ablation": "D", "transformer": "none"}, ["A"]),
        ({"ablation": "A,F", "tap": "1,2,3"}, ["A", "F-tap1", "F-tap2", "F-tap3"]),
    ],
)
def test_switches_name_their_models(values, names):
    assert list(Settings.combine("quick", **values).variants()) == names


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--no-resnet", "need both branches"),
        ("--ablation A --no-resnet", "neither"),
        ("--ablation H", "got 'H'"),
        ("--tap 4", "got '4'"),
        ("--ablation A --tap 2", "--tap needs"),
        ("--size 100", "multiple of --patches"),
        ("--patches 8,16,32", "coarse to fine"),
        ("--widths 64,64", "three values"),
        ("--heads 5,5,5", "multiples of --heads"),
        ("--backbone vgg16", "timm ResNet"),
        ("--classes 4", "must be 2 or 8"),
    ],
)
def test_bad_settings_leave_no_folder(breakhis, tmp_path, flags, message):
    result = invoke(f"train mvt-ofml {flags}", "--data", breakhis, "--out", tmp_path / "run")
    assert result.exit_code == 1 and message in result.output
    assert not (tmp_path / "run").exists()
