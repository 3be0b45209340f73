"""`hpkern nnunet`."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from tests.commands import invoke, python
from tests.integrations.nnunet import tiny

SMALL = (9, 14, 15)
CUT_SHORT = "a.nii", "b.nii.gz", "c.nrrd", "d.mha"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model(tmp_path):
    return tiny.model_folder(tmp_path / "model", tiny.plans(), tiny.dataset())


def predict(line=""):
    return invoke(f"nnunet predict model scans --out out --cpu {line}")


def write_scans(tmp_path, *names):
    return [
        tiny.write(tmp_path / "scans" / f"{name}.nii.gz", tiny.scan(SMALL, seed))
        for seed, name in enumerate(names)
    ]


def predict_stock(tmp_path, files, **options):
    (tmp_path / "stock").mkdir()
    predictor = tiny.predictor(tmp_path / "model")
    predictor.predict_from_files_sequential([[*map(str, files)]], "stock", **options)


def names_in(folder):
    return {path.name for path in folder.iterdir()} - {"dataset.json", "plans.json"}


def assert_refused(result, message):
    assert result.exit_code == 1 and message in result.stderr, result.output


def test_writes_the_files_that_nnunet_does(tmp_path):
    tiny.model_folder(tmp_path / "model", tiny.plans(), tiny.dataset(channels=2), (0, 1, "all"))
    files = write_scans(tmp_path, "a_0000", "a_0001")
    assert "with fold 0, 1\n" in predict("--probabilities").stdout
    predict_stock(tmp_path, files, save_probabilities=True)

    def in_both(name, load):
        return [load(tmp_path / folder / name) for folder in ("out", "stock")]

    tiny.assert_agree(*in_both("a.nii.gz", tiny.read))
    assert tiny.sitk.ReadImage("out/a.nii.gz").GetOrigin() == (3, -4, 5)
    np.testing.assert_allclose(*in_both("a.npz", lambda p: np.load(p)["probabilities"]), atol=0.02)
    for name, loads in ("a.pkl", pickle), ("plans.json", json), ("dataset.json", json):
        ours, theirs = in_both(name, lambda path: path.read_bytes())
        assert loads.loads(ours) == loads.loads(theirs)


@pytest.mark.parametrize("reader", ["NibabelIOWithReorient", "SimpleITKIOWithReorient"])
def test_readers_that_reorient(reader, tmp_path):
    tiny.model_folder(tmp_path / "model", tiny.plans(reader=reader), tiny.dataset())
    files = write_scans(tmp_path, "a_0000")
    assert predict().exit_code == 0
    predict_stock(tmp_path, files)
    tiny.assert_agree(tiny.read("out/a.nii.gz"), tiny.read("stock/a.nii.gz"))


def test_a_format_of_two_files_is_refused(tmp_path):
    tiny.model_folder(tmp_path / "model", tiny.plans(), tiny.dataset(ending=".mhd"))
    assert_refused(predict(), "the file_ending .mhd splits")


def test_a_cascade_takes_the_earlier_labels(tmp_path):
    tiny.model_folder(tmp_path / "model", tiny.plans(previous_stage="3d_lowres"), tiny.dataset())
    files = write_scans(tmp_path, "a_0000")
    assert_refused(predict(), "needs 3d_lowres's labels as --previous-stage")
    assert_refused(predict("--previous-stage low"), "low/a.nii.gz does not exist")
    tiny.write(tmp_path / "low/a.nii.gz", np.digitize(tiny.scan(SMALL, 5), [0, 0.05]).astype("u1"))
    assert predict("--previous-stage low").exit_code == 0
    predict_stock(tmp_path, files, folder_with_segs_from_prev_stage="low")
    tiny.assert_agree(tiny.read("out/a.nii.gz"), tiny.read("stock/a.nii.gz"))


def test_colour_pictures(tmp_path):
    plans, dataset = (
        tiny.plans(2, reader="NaturalImage2DIO"),
        tiny.dataset(channels=3, ending=".png"),
    )
    tiny.model_folder(tmp_path / "model", plans, dataset)
    (tmp_path / "scans").mkdir()
    Image.fromarray((tiny.scan((20, 30, 3)) * 300 + 128).astype("u1")).save("scans/a_0000.png")
    assert predict().exit_code == 0
    predict_stock(tmp_path, ["scans/a_0000.png"])
    tiny.assert_agree(*(np.array(Image.open(f"{each}/a.png")) for each in ("out", "stock")))


def test_a_tiff_keeps_its_spacing_file(tmp_path):
    tiny.model_folder(
        tmp_path / "model", tiny.plans(reader="Tiff3DIO"), tiny.dataset(ending=".tif")
    )
    (tmp_path / "scans").mkdir()
    for name in "a_0000", "b":
        tifffile.imwrite(f"scans/{name}.tif", tiny.scan(SMALL))
    (tmp_path / "scans/a.json").write_text('{"spacing": [0.9, 0.8, 0.8]}')
    result = predict()
    assert_refused(result, "b.tif: nnU-Net finds a TIFF's spacing only if the name ends in _0000")
    assert "a.json" not in result.stderr
    assert names_in(tmp_path / "out") == {"a.tif", "a.json"}
    assert json.loads((tmp_path / "out/a.json").read_text()) == {"spacing": [0.9, 0.8, 0.8]}


def test_bad_scans_and_other_files_are_listed_and_the_rest_is_done(tmp_path, model):
    write_scans(tmp_path, "good_0000", "plain", "visit_2021", "deeper/x_0000")
    scans = tmp_path / "scans"
    cut = [tiny.write(scans / name, tiny.scan(SMALL)) for name in CUT_SHORT]
    for path in cut:
        path.write_bytes(path.read_bytes()[:3000])
    (scans / "text.nii.gz").write_text("no image")
    (scans / "notes.txt").touch()
    tiny.write(scans / "blank.nii", np.full(SMALL, 7, "i2"))
    tiny.write(scans / "nan.nrrd", np.where(tiny.scan(SMALL) > 0.1, np.nan, 1))
    result = predict()
    assert names_in(tmp_path / "out") == {"good.nii.gz", "plain.nii.gz", "visit_2021.nii.gz"}
    for line in (
        *(f"cannot read scans/{name}" for name in (*CUT_SHORT, "text.nii.gz")),
        "blank.nii: it is blank",
        "nan.nrrd: it holds NaN",
        "notes.txt: it is not a scan",
        "x_0000.nii.gz: it is not a scan directly in the folder",
    ):
        assert_refused(result, line)


def test_results_are_kept_unless_overwritten_and_inputs_always(tmp_path, model):
    [image] = write_scans(tmp_path, "a")
    original = image.read_bytes()
    assert_refused(
        invoke("nnunet predict model scans --out scans --overwrite"), "one of the inputs"
    )
    assert image.read_bytes() == original
    assert predict().exit_code == 0
    assert_refused(predict(), "out/a.nii.gz exists; pass --overwrite")
    (tmp_path / "out/a.nii.gz").write_text("earlier")
    write_scans(tmp_path, "b")
    assert "Wrote 1 of 1" in predict("--resume").stdout
    assert (tmp_path / "out/a.nii.gz").read_text() == "earlier"
    assert "Wrote 2 of 2" in predict("--overwrite").stdout


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd"])
def test_a_file_that_a_full_disk_cuts_short_is_not_kept(ending, tmp_path, monkeypatch):
    def write_part(image, name, *options, write=tiny.sitk.WriteImage):
        write(image, name, *options)
        os.truncate(name, Path(name).stat().st_size - 40)

    tiny.model_folder(tmp_path / "model", tiny.plans(), tiny.dataset(ending=ending))
    write_scans(tmp_path, "a")
    monkeypatch.setattr(tiny.sitk, "WriteImage", write_part)
    assert_refused(predict(), f"cannot write out/a{ending}")
    assert not names_in(tmp_path / "out")


def test_namesakes_in_two_folders_get_two_results(tmp_path, model):
    write_scans(tmp_path, "x/a_0000", "y/a_0000")
    assert invoke("nnunet predict model scans/x scans/y scans/x --out out").exit_code == 0
    assert names_in(tmp_path / "out") == {"x_a.nii.gz", "y_a.nii.gz"}


@pytest.mark.parametrize(
    ("names", "line", "message"),
    [
        (["a_0000", "a_0001"], "", "numbered _0000 to _0000, but the files of a are"),
        (["a_0000", "a"], "", "are called a; rename one"),
        ([], "", "scans does not exist"),
        (["a"], "--fold 2", "fold_2 has no checkpoint_final.pth"),
        (["a"], "--checkpoint best.pth", "no fold in model has a best.pth"),
        (["a"], "--step-size 0", "--step-size must be"),
        (["a"], "--previous-stage low", "no cascade"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(names, line, message, tmp_path, model):
    write_scans(tmp_path, *names)
    assert_refused(predict(line), message)
    assert not (tmp_path / "out").exists()


def test_damaged_models_are_named(tmp_path, model):
    write_scans(tmp_path, "a")
    assert_refused(invoke("nnunet predict model/fold_0 scans --out out"), "has no plans.json")
    (model / "fold_1").mkdir()
    assert "fold_1: it has no checkpoint_final.pth" in predict().stderr
    path = model / "fold_0/checkpoint_final.pth"
    checkpoint = torch.load(path)
    checkpoint["network_weights"]["decoder.seg_layers.1.bias"][0] = torch.nan
    torch.save(checkpoint, path)
    assert_refused(predict(), "fold_0/checkpoint_final.pth holds NaN")
    path.write_bytes(path.read_bytes()[:5000])
    assert_refused(predict(), "nnU-Net cannot load model")


def test_the_trainers_folder_is_printed_without_importing_torch():
    result = python("-X", "importtime", "-m", "hpkern", "nnunet", "trainers")
    assert result.stdout.strip().endswith("ext_trainer") and " torch\n" not in result.stderr
