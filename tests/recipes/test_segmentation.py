import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import torch

from hpkern.data.volumes import Grid
from hpkern.data.volumes.cache import CaseCache
from hpkern.recipes.runner import load_run
from hpkern.recipes.segmentation import data
from hpkern.recipes.segmentation.network import unet
from hpkern.recipes.segmentation.segmenter import Segmenter
from hpkern.recipes.segmentation.settings import Settings
from hpkern.recipes.segmentation.summary import compare_pools
from hpkern.recipes.segmentation.train import train
from tests.commands import invoke

QUICK = "train segmentation --preset quick --learning-rate 0.03 --accelerator cpu"


def blocks(seed):
    """A dim block labelled 5 and a bright one labelled 300, in noise."""
    random = np.random.default_rng(seed)
    labels = np.zeros((24, 28 + seed % 3, 26), np.int16)
    i, j, k = random.integers(1, 4, 3)
    labels[i : i + 9, j : j + 20, k : k + 14] = 5
    labels[i + 11 : i + 20, j : j + 14, k : k + 20] = 300
    image = 400 * (labels == 5) + 900 * (labels == 300) + random.normal(0, 20, labels.shape)
    return image.astype(np.float32), labels


def write_set(folder):
    rows = ["image,label,subject"]
    for number in range(8):
        for kind, values in zip(("image", "label"), blocks(number), strict=True):
            nib.save(nib.Nifti1Image(values, np.eye(4)), folder / f"{kind}{number}.nii.gz")
        rows.append(f"image{number}.nii.gz,label{number}.nii.gz,=s<b>{number // 2}")
    (folder / "cases.csv").write_text("\n".join(rows))
    return folder / "cases.csv"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    table, out = write_set(tmp_path_factory.mktemp("data")), tmp_path_factory.mktemp("run")
    result = invoke(
        f"{QUICK} --pool bpca --width 4 --steps 80 --validations 1 --batch-size 1 --data",
        table,
        "--out",
        out,
    )
    assert result.exit_code == 0, result.stderr
    return out


def test_it_learns_and_splits_by_subject(run):
    results = json.loads((run / "results.json").read_text())
    assert min(results["pools"]["bpca"]["dice_by_label"]) > 0.9
    splits = json.loads((run / "splits.json").read_text())
    parts = [splits[part] for part in ("train", "validation", "test")]
    subjects = [{case["subject"] for case in part} for part in parts]
    assert sum(map(len, subjects)) == len(set.union(*subjects)) == 4
    assert "<b>" not in (run / "report.html").read_text()
    assert ",=s" not in (run / "scores.csv").read_text(encoding="utf-8")


def test_segment_labels_a_volume_in_its_own_grid(run, tmp_path):
    image, labels = (each.repeat(2, 1).transpose(2, 0, 1)[::-1] for each in blocks(20))
    affine = np.array([[0, 1, 0, 3], [0, 0, 0.5, -7], [-1, 0, 0, 2], [0, 0, 0, 1.0]])
    source, out = tmp_path / "new.nii", tmp_path / "labels.nii.gz"
    nib.save(nib.Nifti1Image(3 * image - 1000, affine), source)
    assert invoke("segment", run, source, "--out", out).exit_code == 0
    found = nib.load(out)
    assert np.allclose(found.affine, affine) and (found.get_fdata() == labels).mean() > 0.97

    assert "--overwrite" in invoke("segment", run, source, "--out", out).stderr
    assert "one of the inputs" in invoke("segment --overwrite", run, source, "--out", source).stderr
    assert "not a run" in invoke("segment --overwrite", tmp_path, source, "--out", out).stderr
    assert (
        "bpca/seed0" in invoke("segment --overwrite --model max", run, source, "--out", out).stderr
    )


def test_bad_data_is_named_before_a_folder_is_made(tmp_path):
    table = write_set(tmp_path)
    cut = tmp_path / "image3.nii.gz"
    cut.write_bytes(cut.read_bytes()[:5000])
    (tmp_path / "label5.nii.gz").unlink()
    result = invoke(f"{QUICK} --data", table, "--out", tmp_path / "run")
    assert result.exit_code == 1 and not (tmp_path / "run").exists()
    assert "image3.nii.gz" in result.stderr and "label5.nii.gz" in result.stderr


def test_a_run_does_not_resume_on_other_labels(run, tmp_path):
    table = write_set(tmp_path)
    settings = load_run(run, Settings).settings.model_copy(update={"data": table})
    shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("results.json"))
    nib.save(nib.Nifti1Image(blocks(3)[1][::-1], np.eye(4)), tmp_path / "label3.nii.gz")
    with pytest.raises(ValueError, match=r"data have changed.*: \S*label3\.nii\.gz differs\. "):
        train(settings, tmp_path / "run")


def test_patches_move_with_their_labels(tmp_path):
    settings = Settings(data=write_set(tmp_path), spacing=0.5, patch=32, mirror=True, augment=False)
    loaded = data.load(settings)
    patches = data.Patches(loaded.parts["train"], loaded.segmenter, settings, tmp_path / "cache")
    for image, classes in (patches[0] for _ in range(20)):
        assert image.shape == classes.shape == (1, 32, 32, 32)
        assert (
            torch.bucketize(image.contiguous(), torch.tensor([0.25, 0.7])) == classes
        ).float().mean() > 0.9


def test_cases_past_the_cache_are_prepared_once(tmp_path):
    calls = []
    prepared = CaseCache([3, 4], lambda n: calls.append(n) or (torch.arange(n),), 0, tmp_path)
    assert [item[0].tolist() for item in [*prepared, *prepared]] == 2 * [[0, 1, 2], [0, 1, 2, 3]]
    assert calls == [3, 4]


def test_the_pools_start_from_the_same_weights():
    networks = []
    for pool in ("max", "avg", "bpca", "bpca-running"):
        torch.manual_seed(0)
        networks.append(unet(2, 2, "group", pool))
    kinds = [type(each.down_4.max_pooling).__name__ for each in networks]
    assert kinds == ["MaxPool3d", "AvgPool3d", "BPCAPool3d", "BPCAPool3d"]
    assert networks[3].down_1.max_pooling.track_running_stats
    assert all(each.final_conv.weight.equal(networks[0].final_conv.weight) for each in networks)


def test_a_huge_volume_is_refused():
    with pytest.raises(ValueError, match="limit"):
        Segmenter((1, 1, 1), (32, 32, 32), (0, 1)).working_grid(
            Grid((64, 64, 64), np.diag([100, 100, 100, 1]))
        )


def test_a_case_that_is_too_large_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"the case image0.*limit"):
        data.load(Settings(data=write_set(tmp_path), spacing=0.0245))  # 1.2e9 voxels


def test_the_median_of_two_is_not_the_better_one():
    trainings = [
        {"pool": "max", "dice": [[1, 1]], "hd95": [[each, np.nan]], "seconds_per_step": each}
        for each in (1, 9)
    ]
    pool = compare_pools(trainings, ["a"])["max"]
    assert pool["hd95"] == pool["seconds_per_step"] == 5


def test_the_comparison_pairs_cases_and_skips_absent_labels():
    def training(pool, gain):
        dice = [[0.5 + gain, np.nan], [0.6 + gain, 0.8 + gain], [np.nan, np.nan]]
        return {"pool": pool, "dice": dice, "hd95": dice, "seconds_per_step": 1}

    trainings = [training("max", 0), training("bpca", 0.1), training("max", 0), training("bpca", 0)]
    pools = compare_pools(trainings, ["a", "b", "c"])
    assert pools["max"]["dice"]["value"] == pytest.approx(0.6)
    assert pools["bpca"]["gain"]["value"] == pytest.approx(0.05)
    assert np.isnan(pools["max"]["dice"]["low"])  # two subjects are too few for an interval
    assert pools["bpca"]["gain_over_seeds"]["low"] < 0
