import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hpkern.data.volumes import read_labels, read_volume, resample
from hpkern.recipes.registration import predict
from hpkern.recipes.registration.trained import Registrar
from tests.commands import invoke
from tests.data.volume_samples import affine, centred, head, itk_resample, noise, save

GRIDS = {
    "plain": centred((32, 36, 30)),
    "oblique": centred((41, 29, 23), (20, -15, 35), (0.8, 1.3, 1.6)),
    "left-handed": centred((27, 40, 33), (80, 10, 0), (-1.2, 0.9, 1.1), (1, -2, 0.5)),
}


def save_head(path, grid, motion=None):
    """The image in CT-like units, and its labels beside it. `motion` changes only the header."""
    image, labels = (resample(each, grid).values for each in head())
    placement = grid.affine if motion is None else motion @ grid.affine
    return save(path, 900 * image - 100, placement), save(
        path.with_name(f"seg_{path.name}"), 7 * labels, placement
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("register")
    for shift, subject in enumerate("abcde"):
        grid = centred((12, 14, 12), spacing=(2.5,) * 3, centre=(shift / 4, 0, 0))
        save_head(folder / "data" / subject / "t1.nii", grid)
    line = "train registration --width 4 --steps 1 --validations 1 --passes 1 --data"
    result = invoke(line, folder / "data", "--out", folder / "run")
    assert result.exit_code == 0, result.output
    return folder / "run"


@pytest.fixture
def pair(tmp_path):
    return [save_head(tmp_path / f"{name}.nii", GRIDS["plain"])[0] for name in ("moving", "fixed")]


@pytest.fixture
def bending(monkeypatch):
    """One step of training moves little, so give the network a field worth testing."""

    def displacement(self, moving, fixed):
        return F.interpolate(2 * torch.rand(1, 3, 4, 4, 4) - 1, fixed.shape[2:], mode="trilinear")

    monkeypatch.setattr(Registrar, "displacement", displacement)


@pytest.mark.parametrize(
    ("moving_grid", "fixed_grid"),
    [("oblique", "oblique"), ("left-handed", "oblique"), ("plain", "left-handed")],
)
def test_itk_applies_the_field_with_the_same_result(
    run, tmp_path, bending, moving_grid, fixed_grid
):
    motion = affine((8, 0, -5), origin=(40, 3, -20))
    moving, labels = save_head(tmp_path / "moving.nii.gz", GRIDS[moving_grid], motion)
    fixed, _ = save_head(tmp_path / "fixed.nii.gz", GRIDS[fixed_grid])
    out = tmp_path / "out"
    result = invoke("register", run, moving, fixed, "--labels", labels, "--out", out)
    assert result.exit_code == 0, result.output
    warped, target = read_volume(out / "warped.nii.gz"), read_volume(fixed)
    assert warped.grid.matches(target.grid)
    assert 0.5 < np.corrcoef(warped.values.flatten(), target.values.flatten())[0, 1] < 0.98
    by_itk = itk_resample(moving, fixed, out / "field.nii.gz")
    torch.testing.assert_close(warped.values, by_itk, rtol=0, atol=900e-4)
    by_itk = itk_resample(labels, fixed, out / "field.nii.gz", labels=True)
    assert (read_labels(out / "warped_labels.nii.gz").values != by_itk).sum() <= 1  # a tie at most


@pytest.mark.parametrize("name", GRIDS)
def test_the_result_is_what_the_network_meant(run, tmp_path, monkeypatch, name):
    def displacement(self, moving, fixed):
        return torch.tensor([1.0, 0, -2]).view(1, 3, 1, 1, 1).expand(1, 3, *fixed.shape[2:])

    monkeypatch.setattr(Registrar, "displacement", displacement)
    image, _ = save_head(tmp_path / "a.nii", GRIDS[name])
    assert invoke("register --align headers", run, image, image, "--out", tmp_path).exit_code == 0
    axes = GRIDS[name].canonical().with_spacing([2.5] * 3).affine[:3, :3]
    vectors = nib.load(tmp_path / "field.nii.gz").get_fdata()
    assert np.allclose(vectors, axes @ [1, 0, -2] * [-1, -1, 1], atol=1e-4)


def test_a_pair_far_apart_is_aligned_or_refused(run, tmp_path):
    motion = affine((0, 25, 0), origin=(100, 0, 0))
    moving, labels = save_head(tmp_path / "moving.nii", GRIDS["oblique"], motion)
    fixed, truth = save_head(tmp_path / "fixed.nii", GRIDS["plain"])
    arguments = (run, moving, fixed, "--labels", labels, "--fixed-labels", truth)
    refused = invoke("register --align headers", *arguments, "--out", tmp_path / "out")
    assert refused.exit_code == 1 and "not roughly aligned" in refused.stderr
    assert not (tmp_path / "out").exists()
    result = invoke("register", *arguments, "--out", tmp_path / "out")
    assert float(result.stdout.partition("Mean Dice: ")[2].split()[0]) > 0.88


@pytest.mark.parametrize("shape", [(1, 1, 2), (33, 35, 1), (3, 50, 7)])
def test_any_size_works(run, tmp_path, shape):
    image = save(tmp_path / "a.nii", noise(centred(shape)).values)
    result = invoke("register --align centres --any-size", run, image, image, "--out", tmp_path)
    assert result.exit_code == 0, result.output
    warped = read_volume(tmp_path / "warped.nii.gz")
    by_itk = itk_resample(image, image, tmp_path / "field.nii.gz")
    torch.testing.assert_close(warped.values, by_itk, rtol=0, atol=1e-4)
    vectors = nib.load(tmp_path / "field.nii.gz").get_fdata()
    assert not vectors[..., np.equal(shape, 1)].any()


@pytest.mark.parametrize("scale", [0.3, 3])
def test_a_pair_unlike_the_training_data_in_size_is_refused(run, tmp_path, pair, scale):
    other, _ = save_head(tmp_path / "other.nii", GRIDS["plain"], affine(spacing=[scale] * 3))
    out = ("--overwrite", "--out", tmp_path / "out")
    refused = invoke("register", run, other, other, *out)
    assert f"35 mm long, but these are {36 * scale:.3g}" in refused.stderr
    assert refused.exit_code == 1 and not (tmp_path / "out").exists()
    assert invoke("register --align headers --any-size", run, other, other, *out).exit_code == 0
    assert invoke("register --align headers", run, other, pair[1], *out).exit_code == 0


@pytest.mark.parametrize("shape", [None, [12, 14, 12]])
def test_a_run_from_version_0_2_0_is_judged_by_its_box_unless_that_was_set(run, tmp_path, shape):
    old = shutil.copytree(run, tmp_path / "old")
    paths = old / "results.json", old / "settings.json"
    results, header = (json.loads(path.read_text()) for path in paths)
    del results["lengths"]
    header["settings"]["shape"] = shape
    for path, content in zip(paths, (results, header), strict=True):
        path.write_text(json.dumps(content))
    large, _ = save_head(tmp_path / "large.nii", GRIDS["plain"], affine(spacing=[3] * 3))
    result = invoke("register --align headers", old, large, large, "--out", tmp_path / "out")
    assert result.exit_code == 0 if shape else "35 mm long" in result.stderr


def test_results_are_replaced_only_on_request_and_as_a_whole(run, tmp_path, pair, monkeypatch):
    out = tmp_path / "out"
    arguments = ("register --align headers", run, *pair, "--out", out)
    assert invoke(*arguments, "--labels", tmp_path / "seg_moving.nii").exit_code == 0
    before = {path: path.read_bytes() for path in out.iterdir()}
    assert "--overwrite" in invoke(*arguments).stderr
    chained = invoke("register --overwrite", run, out / "warped.nii.gz", pair[1], "--out", out)
    assert "one of the inputs" in chained.stderr

    def fail(*_):
        raise OSError("no space left")

    with monkeypatch.context() as patch:
        patch.setattr(predict, "write_field", fail)
        assert invoke(*arguments, "--overwrite").exit_code == 1
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    assert invoke(*arguments, "--overwrite").exit_code == 0
    assert sorted(path.name for path in out.iterdir()) == ["field.nii.gz", "warped.nii.gz"]


def test_bad_input_is_refused_with_its_cause(run, tmp_path, pair):
    moving, fixed = pair
    values, sheared = noise(GRIDS["plain"]).values, np.eye(4)
    sheared[0, 1] = 0.3
    cases = {
        "not roughly aligned": (run, save(tmp_path / "noise.nii", values), fixed),
        "blank": (run, moving, save(tmp_path / "blank.nii", 0 * values)),
        "right angles": (run, save(tmp_path / "sheared.nii", values, sheared), fixed),
        "past the limit": (
            run,
            moving,
            save(tmp_path / "vast.nii", values, affine(spacing=[99] * 3)),
        ),
        "different grids": (run, *pair, "--labels", save(tmp_path / "seg.nii")),
        "needs --labels": (run, *pair, "--fixed-labels", tmp_path / "seg_fixed.nii"),
        "'nothing'": (run, *pair, "--model", "nothing"),
        "no such file": (run, tmp_path / "absent.nii", fixed),
    }
    for cause, arguments in cases.items():
        result = invoke("register", *arguments, "--out", tmp_path / "out")
        assert result.exit_code == 1 and cause in result.stderr, result.output
    assert not (tmp_path / "out").exists()
    assert "must be a folder" in invoke("register", run, *pair, "--out", fixed).stderr
