"""`hpkern segment` and `explain`, with a run on sparsely labelled CT and a second channel."""

import csv
import json

import nibabel as nib
import numpy as np
import pytest
import torch

from hpkern.data.volumes import Volume, read_labels, read_volume, write_volume
from hpkern.recipes.segmentation import data, report
from hpkern.recipes.segmentation.settings import Settings
from tests.commands import invoke, python
from tests.data.volume_samples import ct_phantom, save, save_series
from tests.released import ROOT

LABELS = {"background": 0, "lung": 1, "<b>$organ$": 2, "ignore": 3}


def scan(seed):
    """A CT, a second channel that shows only the outline of the body, and the labels."""
    ct, labels = ct_phantom(seed)
    outline = 300.0 * (ct.values > -900) + 20 * torch.rand(ct.grid.shape)
    return ct, ct.with_values(outline.round()), labels


def write_scan(folder, name, channels, suffix=".nii"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, channel in enumerate(channels):
        write_volume(folder / f"{name}_{number:04}{suffix}", channel)
    return folder / f"{name}_0000{suffix}"


def write_set(folder, channel_names=("first", "second")):
    for case in range(5):
        *channels, labels = scan(case)
        write_scan(folder / "imagesTr", f"c{case}", channels)
        labels.values[:, :, case % 2 :: 2] = LABELS["ignore"]
        save(folder / f"labelsTr/c{case}.nii", labels.values.numpy(), labels.affine)
    listing = {"channel_names": dict(enumerate(channel_names)), "labels": LABELS}
    (folder / "dataset.json").write_text(json.dumps(listing))
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, out = write_set(tmp_path_factory.mktemp("data")), tmp_path_factory.mktemp("run")
    flags = "--preset quick --pool max --steps 120 --validations 1 --batch-size 1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hpkern.recipes.reporting.page._plot_address", lambda figure: "")
        result = invoke(f"train segmentation {flags} --data", folder, "--out", out)
    assert result.exit_code == 0, result.stderr
    return out


def segment(run, *arguments):
    result = invoke("segment --cpu", run, *arguments)
    assert result.exit_code == 0, result.stderr
    return result


def test_the_ignore_label_is_neither_learnt_nor_scored(run):
    results = json.loads((run / "results.json").read_text())
    assert results["labels"] == ["lung", "<b>$organ$"]
    assert min(results["pools"]["max"]["dice_by_label"]) > 0.8


@pytest.mark.parametrize(
    ("names", "modality", "windowed"),
    [
        (("first", "second"), "auto", [True, False]),
        (("zscore", "CT_venous"), "auto", [False, True]),
        (("CT", "MR"), "other,ct", [False, True]),
    ],
)
def test_ct_is_told_by_the_flag_the_name_or_the_values(tmp_path, names, modality, windowed):
    loaded = data.load(Settings(data=write_set(tmp_path, names), modality=modality))
    assert [each.window is not None for each in loaded.segmenter.channels] == windowed
    if windowed[0]:  # from air to the organ's 200 HU, and a fifth of that range more
        assert loaded.segmenter.channels[0].window == pytest.approx((-1000, 440), abs=15)


def test_the_background_starts_ahead_only_where_it_is_common(tmp_path):
    settings = Settings(data=write_set(tmp_path))
    assert data.load(settings).background_lead == pytest.approx(np.log(9 * 2), abs=0.1)
    assert data.load(settings, run_format=1).background_lead == 0
    for path in (tmp_path / "labelsTr").iterdir():
        save(path, np.ones((24, 24, 20), np.uint8), nib.load(path).affine)
    assert data.load(settings).background_lead == 0


def test_padding_and_the_way_channels_are_given_change_nothing(run, tmp_path):
    ct, outline, truth = scan(9)
    padded = ct.with_values(ct.values.where(ct.values > -1024, -3024))
    save_series(tmp_path / "series", padded)
    write_volume(tmp_path / "outline.mha", outline)
    inputs = [
        [write_scan(tmp_path, "a", [ct, outline])],
        [save(tmp_path / "4d.nii", np.stack([padded.values, outline.values], -1), ct.affine)],
        [tmp_path / "series", tmp_path / "outline.mha"],
    ]
    found = []
    for number, files in enumerate(inputs):
        segment(run, *files, "--out", tmp_path / f"{number}.nrrd")
        found.append(read_labels(tmp_path / f"{number}.nrrd", image=(files[0], ct.grid)).values)
    assert all(torch.equal(each, found[0]) for each in found)
    assert (found[0] == truth.values).float().mean() > 0.98
    lone = invoke("segment", run, tmp_path / "series", "--out", tmp_path / "lone.nii")
    assert "takes the channels ['first', 'second']" in lone.stderr


def test_the_runs_own_scores_are_never_replaced(run, tmp_path):
    *channels, truth = scan(9)
    write_volume(tmp_path / "truth.nii", truth)
    arguments = write_scan(tmp_path, "a", channels), "--labels", tmp_path / "truth.nii"
    result = invoke("segment --overwrite --out", run, run, *arguments)
    assert result.exit_code == 1 and "scores.csv is one of the inputs" in result.stderr


def test_a_folder_is_labelled_in_its_own_formats_and_scored(run, tmp_path):
    (tmp_path / "truth").mkdir()
    formats = {"=a": ".nii.gz", "b": ".nrrd", "c": ".mhd"}
    for seed, (name, suffix) in enumerate(formats.items(), start=10):
        *channels, truth = scan(seed)
        write_scan(tmp_path / "scans", name, channels, suffix)
        write_volume(tmp_path / f"truth/{name}_seg.nii", truth)
    (tmp_path / "scans/notes.txt").touch()
    arguments = tmp_path / "scans", "--out", tmp_path / "out", "--labels", tmp_path / "truth"
    result = segment(run, *arguments)
    assert result.stdout.count("Mean Dice") == 3 and result.stderr.count("Skipped") == 1
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written == {"=a.nii.gz", "b.nrrd", "c.mhd", "scores.csv"}
    rows = list(csv.DictReader((tmp_path / "out/scores.csv").read_text().splitlines()))
    assert [row["case"] for row in rows[::2]] == ["'=a", "b", "c"]
    found, truth = read_labels(tmp_path / "out/c.mhd").values == 2, truth.values == 2
    dice = 2 * (found & truth).sum() / (found.sum() + truth.sum())
    assert float(rows[-1]["dice"]) == pytest.approx(dice) and float(rows[-1]["hd95_mm"]) <= 16

    (tmp_path / "out/c.mhd").unlink()
    result = segment(run, *arguments, "--shard", "1/2", "--resume")
    assert "Kept" in result.stdout and (tmp_path / "out/c.mhd").exists()
    whole = (tmp_path / "out/scores.csv").read_text()
    assert list(csv.DictReader(whole.splitlines())) == rows

    shared = *arguments[:2], tmp_path / "shared", *arguments[3:]
    for shard in "2/2", "1/2":
        segment(run, *shared, "--shard", shard)
    assert (tmp_path / "shared/scores.csv").read_text() == whole
    (tmp_path / "shared/b.nrrd").unlink()
    assert "scores.csv exists" in invoke("segment --shard 2/2", run, *shared).stderr
    segment(run, *shared, "--shard", "2/2", "--overwrite")
    assert (tmp_path / "shared/scores.csv").read_text() == whole

    (tmp_path / "scans/b_0001.nrrd").write_bytes(b"NRRD")
    result = invoke("segment --overwrite", run, *arguments)
    assert result.exit_code == 1 and "b_0001.nrrd" in result.stderr and "c.mhd" in result.stdout
    (tmp_path / "truth/c_seg.nii").unlink()
    assert "c_0000.mhd" in invoke("segment --overwrite", run, *arguments).stderr


def scaled(volume, *factors):
    return Volume(volume.values, volume.affine @ np.diag([*factors, 1]))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda *both: [each.with_values(0 * each.values) for each in both], "is blank"),
        (
            lambda *both: [scaled(each, 0.001, 0.001, 0.001) for each in both],
            "sides measure 0.192×",
        ),
        (
            lambda *both: [
                scaled(each.with_values(each.values[..., ::4]), 1, 1, 4) for each in both
            ],
            "its voxels measure 8×8×32 mm, and those of the training data 8×8×8 mm",
        ),
        (lambda ct, other: [ct.with_values(ct.values + 1024), other], "in 'first' run from"),
        (lambda ct, other: [ct.with_values(ct.values / 1000), other], "in 'first' run from"),
        (lambda ct, other: [ct, ct], "in 'second' are those of a CT"),
        (lambda ct, other: [ct, other.with_values(torch.randn(24, 24, 20).exp())], "distributed"),
    ],
)
def test_a_scan_unlike_the_training_data_needs_force(run, tmp_path, spoil, cause):
    arguments = write_scan(tmp_path, "a", spoil(*scan(9)[:2])), "--out", tmp_path / "seg.nii"
    result = invoke("segment", run, *arguments)
    assert result.exit_code == 1 and cause in result.stderr and "--force" in result.stderr
    assert not (tmp_path / "seg.nii").exists()
    said = segment(run, *arguments, "--force").stdout
    assert ("is empty" in said) == (not nib.load(tmp_path / "seg.nii").get_fdata().any())


def test_a_scan_without_an_orientation_needs_force(run, tmp_path):
    result = invoke(
        "segment", run, write_scan(tmp_path, "a", scan(9)[:2], ".npy"), "--out", tmp_path
    )
    assert "it records no orientation" in result.stderr


def test_explain_writes_the_whole_map_in_the_scans_grid(run, tmp_path):
    ct, outline, truth = (
        Volume(each.values.repeat(1, 1, 2).flip(0), each.affine @ np.diag([-1, 1, 1, 1]))
        for each in scan(9)
    )
    image = write_scan(tmp_path, "a", [ct, outline], ".mha")
    for flags, shown, hidden in [("", 2, 0), ("--label Lung", 1, 2), ("--label 2", 2, 1)]:
        result = invoke(f"explain --overwrite {flags}", run, image, "--out", tmp_path / "maps")
        assert result.exit_code == 0, result.stderr
        evidence = read_volume(tmp_path / "maps/a.nii.gz")
        assert evidence.grid.matches(ct.grid) and evidence.values.max() == 1
        inside, outside = (evidence.values[truth.values == each].mean() for each in (shown, hidden))
        assert inside > 3 * outside
    assert "lung (1)" in invoke("explain --label liver", run, image, "--out", tmp_path).stderr


def test_the_report_shows_the_worst_cases_with_a_legend(run, tmp_path):
    results = json.loads((run / "results.json").read_text())
    [case] = torch.load(run / "max/seed0/test.pt")
    dice = [0.9, 0.2, 0.8, np.nan, 0.5, 0.7]
    (tmp_path / "max/seed0").mkdir(parents=True)
    torch.save(
        [case | {"dice": [each] * 2} for each in map(float, dice)], tmp_path / "max/seed0/test.pt"
    )
    figure = report.pictures(results | {"test": [{"case": name} for name in "abcdef"]}, tmp_path)
    assert [axes.get_title() for axes in figure.axes[::3]] == list("befc")
    assert [text.get_text() for text in figure.legends[0].texts] == results["labels"]


def test_segment_does_not_import_monai(tmp_path):
    old = ROOT / "0.3.0"
    files = old / "runs/segmentation/finished", old / "data/volumes/s0.nii.gz"
    done = python("-X", "importtime", "-m", "hpkern", "segment", *files, "--out", tmp_path)
    assert (tmp_path / "s0.nii.gz").exists()
    assert not any(name in done.stderr for name in ("monai", "SimpleITK", "lightning"))
