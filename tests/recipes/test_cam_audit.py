import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

from hpkern.data.images.image_set import load_images
from hpkern.data.scratch import Scratch
from hpkern.metrics.intervals import bootstrap_mean
from hpkern.models.backbones import Normalize
from hpkern.recipes.cam_audit import report, task
from hpkern.recipes.cam_audit.audit import Audit, HeldOut
from hpkern.recipes.cam_audit.features import Features
from hpkern.recipes.cam_audit.settings import Settings
from hpkern.recipes.cam_audit.train import train
from hpkern.recipes.classification.predictor import load_predictor
from tests.commands import invoke, python

TINY = {"backbone": "test_resnet", "pretrained": False, "size": 96, "folds": 3, "epochs": 8}
TINY |= {"batch_size": 4, "learning_rate": 0.1, "gallery": 2}
FLAGS = "--backbone test_resnet --no-pretrained --size 96 --folds 3 --epochs 8 --batch-size 4 "
FLAGS += "--learning-rate 0.1 --gallery 2"
LESION, HEALTHY = "=lesion<b>", "normal"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Twelve patients with two images each. Half have a red patch, which their masks mark."""
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    rows = ["path,label,group,mask"]
    for number in range(24):
        image = random.integers(110, 140, (96, 96, 3), dtype=np.uint8)
        mask, ill = np.zeros((96, 96), dtype=bool), number // 2 % 2
        if ill:
            top, left = 30 * random.integers(0, 2, 2)
            mask[top : top + 56, left : left + 56] = True
        image[mask] = 255, 0, 0
        Image.fromarray(image).save(folder / f"{number}.png")
        Image.fromarray(mask).save(folder / f"m{number}.png")
        rows.append(f"{number}.png,{LESION if ill else HEALTHY},p{number // 2},m{number}.png")
    (folder / "set.csv").write_text("\n".join(rows))
    return folder / "set.csv"


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "honest"
    result = invoke(f"train cam-audit {FLAGS} --data", data, "--out", out)
    assert result.exit_code == 0, result.output
    return out


@pytest.fixture
def no_report(monkeypatch):
    """Its plots take longer than the rest of a tiny run."""
    monkeypatch.setattr("hpkern.recipes.runner.Run.finish", lambda _, results, __: results)


def read(run, name="results.json"):
    return json.loads((run / name).read_text())


def column(run, name):
    with (run / "predictions.csv").open() as file:
        return [row[name] for row in csv.DictReader(file)]


def logits(run):
    return torch.tensor([[*map(float, column(run, f"logit {k}"))] for k in (LESION, HEALTHY)]).T


def test_it_learns_and_its_maps_find_the_lesion(run):
    results = read(run)
    assert results["network"]["positive"] == LESION
    assert results["network"]["overall"]["accuracy"]["value"] > 0.9
    assert results["all_positive"]["per_class"][LESION]["f1"]["value"] == pytest.approx(2 / 3)
    found = results["localization"]
    assert (found["all"]["images"], list(found["by_true_class"])) == (12, [LESION])
    assert found["all"]["peak"]["value"] > found["all"]["chance"]["value"] + 0.2


def test_the_honest_protocol_chooses_on_other_patients(run):
    for fold, split in zip(read(run)["folds"], read(run, "splits.json")["splits"], strict=True):
        patients = [{int(name[:-4]) // 2 for name in names} for names in split.values()]
        assert sum(map(len, patients)) == 12
        assert list(fold["curves"]) == ["training_loss", "validation_loss"]
        assert (
            fold["epoch"] == fold["map_epoch"] == 1 + np.argmin(fold["curves"]["validation_loss"])
        )


def test_names_stay_text(run):
    report = (run / "report.html").read_text()
    assert "=lesion&lt;b&gt;" in report
    assert LESION not in report
    assert set(column(run, "label")) == {f"'{LESION}", HEALTHY}


def test_each_saved_fold_repeats_its_held_out_logits_and_maps(run, data):
    images = load_images(data, 96)
    batch = torch.stack([images.image(index) for index in range(24)])
    each = [load_predictor(run, f"fold{number}")(batch) for number in (1, 2, 3)]
    held_out = [int(fold) - 1 for fold in column(run, "fold")], range(24)
    all_logits, all_maps = map(torch.stack, zip(*each, strict=True))
    close = {"atol": 1e-4, "rtol": 1e-4}  # batches of other sizes round differently
    torch.testing.assert_close(all_logits[held_out], logits(run), **close)
    torch.testing.assert_close(all_maps[held_out], torch.load(run / "maps.pt")["raw"], **close)
    torch.testing.assert_close(load_predictor(run)(batch), (all_logits.mean(0), all_maps.mean(0)))


def test_explain_draws_one_picture_an_image(run, data, tmp_path):
    result = invoke("explain", run, data.parent / "2.png", data.parent / "0.png", "--out", tmp_path)
    assert result.exit_code == 0, result.output
    assert len(list(tmp_path.glob("*.png"))) == 2


def test_the_paper_protocol_keeps_its_two_checkpoints_and_says_so(data, tmp_path, no_report):
    results = train(Settings(data=data, protocol="paper", **TINY), tmp_path)
    for fold in results["folds"]:
        assert fold["validation"] == 0
        assert fold["epoch"] == 1 + np.argmin(fold["curves"]["training_loss"])
        assert fold["map_epoch"] == 1 + np.argmax(fold["curves"]["test_accuracy"])
    label, _, verdicts, *_ = report.sections(results, tmp_path)[0].blocks
    assert label.startswith("Paper protocol, image-level")
    assert [row[0] for row in verdicts.rows[:2]] == ["Network", "Network at the maps' epoch"]


def test_folds_trained_together_equal_folds_trained_alone(data, tmp_path, no_report):
    """With one step an epoch, the order of the images cannot matter."""
    settings = Settings(data=data, **TINY | {"batch_size": 32, "folds": 5})
    results, images = train(settings, tmp_path), load_images(data, 96)
    saved = {"data": results["data"], "folds": [{}] * 5}
    (tmp_path / "results.json").write_text(json.dumps(saved))
    trunk = load_predictor(tmp_path).network.trunk
    batch, labels = torch.utils.data.default_collate(list(images.dataset(range(24))))
    features = trunk(Normalize.of("test_resnet")(batch)).mean((2, 3))
    splits = images.folds(5, seed=0)
    assert len({len(split.train) for split in splits}) > 1
    for fold, split in zip(results["folds"], splits, strict=True):
        head = trunk.new_probe().head
        optimizer, losses = torch.optim.Adam(head.parameters(), 0.1), []
        for _ in range(9):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(head(features[split.train]), labels[split.train]))
            losses[-1].backward()
            optimizer.step()
        expected = [loss.item() for loss in losses[1:]]
        assert fold["curves"]["training_loss"] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(("free_bytes", "passes"), [(2**40, 1), (0, 2)])
def test_the_backbone_sees_each_image_once_if_the_disk_has_room(
    run, data, tmp_path, monkeypatch, no_report, free_bytes, passes
):
    seen, compute, start = [], Features._compute, Features.__init__

    def counted(self, keys):
        seen.extend(keys)
        return compute(self, keys)

    def on_another_disk(*arguments):
        monkeypatch.setattr(Scratch, "free_bytes", staticmethod(lambda: free_bytes))
        start(*arguments)

    monkeypatch.setattr(Features, "_compute", counted)
    monkeypatch.setattr(Features, "__init__", on_another_disk)
    train(Settings(data=data, **TINY), tmp_path)
    assert seen[1:] == [*range(24)] * passes  # the first only tells the maps' shape
    assert torch.equal(logits(tmp_path), logits(run))


@pytest.mark.parametrize("last_convolution", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_augmented_run_resumes_exactly(
    run, data, tmp_path, monkeypatch, no_report, last_convolution
):
    options = {"augment": "hed-light", "copies": 2, "last_convolution": last_convolution}
    settings = Settings(data=data, checkpoint_seconds=0, max_steps=8, **TINY | options)
    train(settings, tmp_path / "whole")
    step = task.FoldsTask.training_step

    def interrupted(self, slots):
        if self.step == 2 * self.epoch_steps:
            raise InterruptedError
        return step(self, slots)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(task.FoldsTask, "training_step", interrupted)
        train(settings, tmp_path / "resumed")
    results = train(settings, tmp_path / "resumed")
    torch.testing.assert_close(logits(tmp_path / "resumed"), logits(tmp_path / "whole"))
    plain = read(run)["folds"][0]["curves"]["training_loss"]
    assert results["folds"][0]["curves"]["training_loss"][0] != plain[0]


def test_the_gallery_puts_disagreements_and_near_ties_first(data):
    """Images 0, 1, 4 and 5 are normal, which is class 1; `shares` are its relevance."""
    shares = torch.tensor([0.9, 0.1, 0.52, 0.2, 0.7])
    raw = torch.stack([1 - shares, shares], 1).diag_embed()[..., None]
    network = F.one_hot(torch.tensor([1, 0, 1, 1, 1])).float()
    tested = HeldOut([0, 1, 4, 5, 8], [0] * 5, network, raw, network)
    audit = Audit(Settings(), load_images(data, 16), tested)
    assert [index for index, _, _ in audit.gallery()] == [5, 4, 1, 8, 0]
    results = audit.results()
    assert (results["disagreements"], results["near_ties"]) == (1, 1)
    assert results["maps"]["evidence"]["agreement"] == 0.8
    assert results["maps"]["evidence"]["confusion"] == [[0, 0], [2, 3]]
    summary, deviation = results["relevance"]["all"][HEALTHY], shares.std().item()
    assert (summary["value"], summary["sd"]) == pytest.approx((0.484, deviation))
    assert np.isnan(summary["high"])


def test_the_index_has_a_bootstrap_interval_or_the_papers(data):
    shares, images = torch.rand(24), load_images(data, 16)
    raw, logits = torch.stack([1 - shares, shares], 1).diag_embed()[..., None], torch.randn(24, 2)
    tested = HeldOut(list(range(24)), [0] * 24, logits, raw, logits)
    honest, paper = (
        Audit(Settings(protocol=protocol), images, tested).results()["relevance"]["all"][HEALTHY]
        for protocol in ("honest", "paper")
    )
    assert honest["high"] == pytest.approx(bootstrap_mean(shares, images.groups)["high"])
    assert paper["high"] == pytest.approx(float(shares.mean() + 1.96 * shares.std() / 24**0.5))


@pytest.mark.parametrize(
    ("more", "message"), [("--folds 13", "too few groups"), ("--size 32", "a single cell")]
)
def test_bad_input_leaves_no_folder(data, tmp_path, more, message):
    result = invoke(f"train cam-audit {FLAGS} {more} --data", data, "--out", tmp_path / "run")
    assert result.exit_code == 1
    assert message in result.output
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_two_processes_give_the_same_run(run, data, tmp_path):
    line = f"-m hpkern train cam-audit {FLAGS} --devices 2 --accelerator cpu".split()
    result = python(*line, "--data", str(data), "--out", str(tmp_path / "run"))
    assert result.returncode == 0, result.stderr
    torch.testing.assert_close(logits(tmp_path / "run"), logits(run), atol=1e-2, rtol=1e-2)


def test_the_datas_own_split_is_the_one_fold(data, tmp_path, blank_plots):
    header, *rows = data.read_text().splitlines()
    marked = [f"{row},{'test' if number < 8 else ''}" for number, row in enumerate(rows)]
    table = data.with_name("split.csv")
    table.write_text("\n".join([f"{header},split", *marked]))
    results = train(Settings(data=table, **TINY | {"epochs": 1}), tmp_path)
    [split] = json.loads((tmp_path / "splits.json").read_text())["splits"]
    assert split["test"] == [row.partition(",")[0] for row in rows[:8]]
    assert len(results["folds"]) == 1 and load_predictor(tmp_path, "fold1").model == "fold1"
