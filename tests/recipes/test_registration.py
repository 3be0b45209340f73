import csv
import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch

from hpkern.data.volumes import Volume, read_volume, resample
from hpkern.recipes.registration import data as cases
from hpkern.recipes.registration import pairs
from hpkern.recipes.registration.settings import Settings
from hpkern.recipes.registration.task import Registration
from hpkern.recipes.registration.train import train
from hpkern.recipes.registration.trained import load_registrar
from hpkern.recipes.runner import Run
from tests.commands import invoke
from tests.data.volume_samples import affine, head, save

# The run that the tests share is made before this applies, so its plots are drawn.
pytestmark = pytest.mark.usefixtures("blank_plots")

TINY = {"width": 4, "steps": 2, "validations": 1, "passes": 1, "squarings": 1, "align": "centres"}


@pytest.fixture(scope="module")
def balls(tmp_path_factory):
    """Ten subjects with two scans each, of a ball whose halves are the labels 7 and 300."""
    folder, random = tmp_path_factory.mktemp("balls"), np.random.default_rng(0)
    lines = ["image,label,subject"]
    for number in range(20):
        shape = random.integers(13, 16, 3)
        offsets = np.indices(shape).T - shape / 2 - random.uniform(-2, 2, 3)
        radius = np.linalg.norm(offsets, axis=-1).T
        labels = (radius < 4) * np.where(offsets[..., 0].T < 0, 7, 300)
        for name, values in (("scan", 2000 / (1 + np.exp(radius - 4)) - 1000), ("ids", labels)):
            nifti = nib.Nifti1Image(values.astype(np.float32), np.diag([-2, 2, 2, 1]))
            nib.save(nifti, folder / f"{name}{number}.nii")
        lines.append(f"scan{number}.nii,ids{number}.nii,s{number // 2}")
    (folder / "cases.csv").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def run(balls, tmp_path_factory):
    out = tmp_path_factory.mktemp("registration") / "run"
    flags = (
        "--variant bpca,avg --width 8 --steps 120 --validations 1 --label-weight 3 --align centres"
    )
    result = invoke(f"train registration {flags} --data", balls, "--out", out)
    assert result.exit_code == 0, result.output
    return out, json.loads((out / "results.json").read_text())


def stream_of(balls, **values):
    settings = Settings.combine(data=balls, **values)
    data = cases.load(settings)
    return pairs.TrainingPairs(pairs.TrainingCases(data, None), data, settings, 0), data, settings


def test_other_prescribed_pairs_are_a_change_of_the_data(balls, tmp_path):
    scans = [str(balls / f"scan{number}.nii") for number in range(8)]

    def contents(moving, fixed):
        pair = {"moving": scans[moving], "fixed": scans[fixed]}
        listing = {"training": [{"image": each} for each in scans], "registration_val": [pair]}
        (tmp_path / "dataset.json").write_text(json.dumps(listing))
        return cases.load(Settings(data=tmp_path / "dataset.json")).contents

    assert contents(0, 1) == contents(0, 1) != contents(1, 0)


def test_training_improves_on_no_registration(run):
    variants = run[1]["variants"]
    assert list(variants) == ["unregistered", "bpca", "avg"]
    assert variants["unregistered"]["sdlogj"] == pytest.approx(0, abs=1e-12)
    for name in ("bpca", "avg"):
        row = variants[name]
        assert row["gain"]["value"] > 0.1 and row["hd95"] < variants["unregistered"]["hd95"]
        assert row["folding"] < 1


def test_the_files_agree_and_pairs_are_held_out_strangers(run):
    out, results = run
    splits = json.loads((out / "splits.json").read_text())
    subject = {case["case"]: case["subject"] for case in splits["test"]}
    assert len({case["subject"] for case in splits["validation"]}) == 2
    assert [pair["fixed"] for pair in results["pairs"]] == list(subject)
    assert all(subject[pair["moving"]] != subject[pair["fixed"]] for pair in results["pairs"])
    rows = list(csv.DictReader((out / "scores.csv").read_text("utf-8-sig").splitlines()))
    dice = [float(row["dice"]) for row in rows if row["training"].startswith("avg")]
    assert np.mean(dice) == pytest.approx(results["variants"]["avg"]["dice"]["value"])
    report = (out / "report.html").read_text()
    assert all(word in report for word in ("unregistered", "SDlogJ", "by area", "label 300"))
    assert "SYNTHETIC" not in report


def test_a_saved_run_gives_the_tested_field(run, balls):
    out, results = run
    registrar = load_registrar(out, "avg")
    placement = registrar.placement
    images = [read_volume(balls / f"{name}.nii") for name in results["pairs"][0].values()]
    shape = placement.shape_for(*(image.grid for image in images))
    boxes = [(placement.prepare(x), placement.grid_for(x.grid, shape)) for x in images]
    field = registrar.displacement(*(placement.place(*each)[None] for each in boxes))
    tested = torch.load(out / "avg/seed0/test.pt", weights_only=True)[0]["slices"]
    across = 3 - sum(tested["axes"])
    slices = field[0, tested["axes"][0]].unbind(across)
    assert any(torch.allclose(each.T, tested["right"], atol=1e-5) for each in slices)
    with pytest.raises(ValueError, match=r"bpca/seed0.*got 'max'"):
        load_registrar(out, "max")


def test_training_aligns_its_pairs_as_register_does(tmp_path):
    """Five copies of one head, each turned and shifted within its field of view."""
    for number, subject in enumerate("abcde"):
        motion = affine((6 * number, 0, -5 * number), origin=(number, 2 - number, 0))
        for name, volume in zip(("t1", "seg"), head(), strict=True):
            moved = resample(Volume(volume.values, motion @ volume.affine), volume.grid)
            save(tmp_path / "data" / subject / f"{name}.nii", moved.values, volume.affine)
    options = TINY | {"align": "affine", "validation_share": 0, "test_share": 0.4}
    stream, _, settings = stream_of(tmp_path / "data", **options)
    for pair in map(stream.__getitem__, range(3)):
        assert (pair.moving_classes != pair.fixed_classes).sum() < 0.2 * (
            pair.fixed_classes > 0
        ).sum()
    results = train(settings, tmp_path / "run")
    assert (
        results["aligned"]["dice"]["value"]
        > 0.9
        > results["variants"]["unregistered"]["dice"]["value"]
    )
    assert "Aligned pairs" in (tmp_path / "run/report.html").read_text()
    moving, fixed = (
        tmp_path / "data" / name.partition("/")[0] for name in results["pairs"][0].values()
    )
    images = moving / "t1.nii", fixed / "t1.nii", "--out", tmp_path / "out"
    labels = "--labels", moving / "seg.nii", "--fixed-labels", fixed / "seg.nii"
    printed = invoke("register --no-refine", tmp_path / "run", *images, *labels).stdout
    dice = float(printed.partition("Mean Dice: ")[2].split()[0])
    assert dice == pytest.approx(results["variants"]["bpca"]["dice_by_pair"][0], abs=0.002)


def test_cases_that_nothing_aligns_are_named_and_centred(tmp_path):
    for name in "ab":
        save(tmp_path / f"{name}.nii", torch.rand(20, 20, 20))
    with pytest.warns(UserWarning, match="no affine map aligns"):
        stream, *_ = stream_of(tmp_path, validation_share=0, test_share=0, shape=(20, 20, 20))
    assert stream.prepared.pair(0, 1).moving.equal(stream.prepared.pair(1, 0).fixed)


def test_the_thesis_trains_each_pair_of_subjects_in_both_directions(balls):
    stream, data, settings = stream_of(balls, preset="thesis")
    count = len(data.parts["train"])
    assert (stream.steps_per_epoch, stream.steps, stream.mirror) == (2 * count, 1000 * count, False)
    epochs = np.array([stream.indices(i) for i in range(4 * count)]).reshape(2, count, 2, 2)
    assert (epochs[:, :, 0] == epochs[:, :, 1, ::-1]).all() and (epochs[0] != epochs[1]).any()
    assert all(sorted(epoch[:, 0, 1]) == list(range(count)) for epoch in epochs)
    assert (np.diff(stream.subjects[epochs]) != 0).all()

    task = Registration(settings, data, "bpca", stream.steps_per_epoch)
    group = task.optimizer().param_groups[0]
    assert (group["lr"], group["amsgrad"], group["weight_decay"]) == (1e-4, True, 0)
    rates = [1e-4 * task.lr_factor(step) for step in (2 * count - 1, 2 * count, stream.steps - 1)]
    assert rates == pytest.approx([1e-4, 9.982e-5, 3.7e-7], rel=1e-9)
    assert sum(each.numel() for each in task.parameters()) == 355_859
    pair = pairs.Pair(*(each[None] for each in stream[0]))
    assert task.training_step(pair).item() == pytest.approx(
        (pair.moving - pair.fixed).square().mean().item(), rel=1e-3
    )


def test_the_thesis_mirrors_the_atlas_with_its_subject(balls):
    stream, data, _ = stream_of(balls, preset="thesis", atlas="scan4")
    assert "s2" not in {case.subject for part in data.parts.values() for case in part}
    assert {moving.name for moving, _ in pairs.ScoredPairs(data, "test").cases} == {"scan4"}
    upright = stream.prepared.pair(*stream.indices(0))
    flips = [[axis for axis in (1, 2, 3) if bits >> (axis - 1) & 1] for bits in range(8)]

    def flip_of(pair):
        same = (
            [x.flip(axes).equal(y) for x, y in zip(upright, pair, strict=True)] for axes in flips
        )
        return [all(each) for each in same].index(True)

    assert len({flip_of(stream[0]) for _ in range(60)}) == 8


def test_only_the_scored_labels_are_kept(balls):
    _, data, _ = stream_of(balls, scored_labels="300", align="centres")
    case = data.parts["test"][0]
    classes = data.read(case)[1]
    assert classes.max() == 1 and classes.sum() == (case.read()[1].values == 300).sum()


def test_two_unlabelled_scans_train_when_nothing_is_held_out(balls, tmp_path):
    for name in ("scan0.nii", "scan2.nii"):
        shutil.copy(balls / name, tmp_path)
    with pytest.raises(ValueError, match="--validation-share 0 --test-share 0"):
        train(Settings(data=tmp_path, **TINY), tmp_path / "run")
    settings = Settings(data=tmp_path, validation_share=0, test_share=0, **TINY)
    assert 0 < train(settings, tmp_path / "run")["variants"]["bpca"]["ncc"] < 1
    assert "NO HELD-OUT CASES" in (tmp_path / "run/report.html").read_text()
    assert load_registrar(tmp_path / "run").name == "bpca/seed0"


def test_single_slices_are_registered(balls, tmp_path):
    for path in balls.glob("*.nii"):
        nib.save(nib.load(path).slicer[:, :, 7:8], tmp_path / path.name)
    lines = (balls / "cases.csv").read_text().splitlines()
    (tmp_path / "cases.csv").write_text("\n".join(lines[:9]))
    settings = Settings(data=tmp_path, **TINY | {"width": 8, "steps": 80, "label_weight": 3})
    bpca = train(settings, tmp_path / "run")["variants"]["bpca"]
    assert bpca["gain"]["value"] > 0.1 and not bpca["lost_labels"]
    assert "only the fixed images are held out" in (tmp_path / "run/report.html").read_text()


def test_a_comparison_resumes_to_the_same_scores(balls, tmp_path, monkeypatch):
    settings = Settings(
        data=balls, variant=("strided", "bpca-revert"), repeats=2, batch_size=2, **TINY
    )
    whole, fit = train(settings, tmp_path / "whole"), Run.fit

    def stop_at_the_second(self, name, *arguments):
        if name.startswith("bpca"):
            raise InterruptedError
        return fit(self, name, *arguments)

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(Run, "fit", stop_at_the_second)
        train(settings, tmp_path / "resumed")
    resumed = train(settings, tmp_path / "resumed")
    assert [each["name"][-5:] for each in whole["trainings"]] == ["seed0"] * 2 + ["seed1"] * 2
    assert "over seeds" in (tmp_path / "resumed/report.html").read_text()
    for name, row in whole["variants"].items():
        assert row["ncc"] == resumed["variants"][name]["ncc"]


def test_without_data_the_report_says_that_it_is_synthetic(tmp_path):
    result = invoke("train registration --preset thesis --max-steps 1 --spacing 12 --out", tmp_path)
    assert result.exit_code == 0 and "SYNTHETIC" in result.output
    assert "SYNTHETIC" in (tmp_path / "report.html").read_text()
    assert load_registrar(tmp_path).synthetic


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--window 4", "odd, got 4"),
        ("--shape 16,16", "three sizes"),
        ("--preset thesis --steps 5", "5 steps and 500 epochs"),
        ("--atlas nobody", "got 'nobody'"),
        ("--scored-labels 8", "[7, 300], got [8]"),
        ("--spacing 0.01", "past the limit"),
    ],
)
def test_bad_settings_leave_no_run(balls, tmp_path, flags, cause):
    result = invoke(f"train registration {flags} --data", balls, "--out", tmp_path / "run")
    assert result.exit_code == 1 and cause in result.stderr
    assert not (tmp_path / "run").exists()
