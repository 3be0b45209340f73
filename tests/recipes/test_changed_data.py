"""Resuming a run whose data have moved or changed."""

import os
import shutil

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from hpkern.data.images.image_set import load_images
from hpkern.data.volumes import check_volumes, find_volumes
from hpkern.recipes.runner import open_run
from tests.recipes.toy.settings import Settings


def write_volume(path, seed, spacing=1):
    values = np.random.default_rng(seed).integers(0, 3, (4, 5, 6), np.uint8)
    nib.save(nib.Nifti1Image(values, np.diag([spacing, 1, 1, 1.0])), path)


def write_image(path, seed):
    Image.fromarray((np.arange(48, dtype=np.uint8) % (seed + 2)).reshape(4, 4, 3)).save(path)


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    for seed, name in enumerate(["a", "a_seg", "b", "b_seg"]):
        write_volume(folder / f"{name}.nii.gz", seed)
        write_image(folder / f"{name}.png", seed)
    (folder / "images.csv").write_text("path,label,mask\na.png,x,a_seg.png\nb.png,y,b_seg.png")
    return folder


def images(data):
    return load_images(data / "images.csv", 2, image_level=True)


def work(data, out, result):
    """What the run's one piece of work gave, which is an earlier `result` if it resumed."""
    contents = {**check_volumes(find_volumes(data), True).contents, **images(data).contents()}
    with open_run(Settings(data=data), out, None, contents) as run:
        return run.cached("work", lambda: result)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("a.nii.gz", lambda path: write_volume(path, 9)),
        ("b_seg.nii.gz", lambda path: write_volume(path, 9)),
        ("b.png", lambda path: write_image(path, 9)),
        ("a_seg.png", lambda path: Image.new("L", (4, 4)).save(path)),
    ],
)
def test_a_changed_file_is_named(data, tmp_path, name, change):
    work(data, tmp_path / "run", 1)
    original = (data / name).read_bytes()
    change(data / name)
    with pytest.raises(ValueError, match=rf"began: {data / name} differs\. "):
        work(data, tmp_path / "run", 2)
    (data / name).write_bytes(original)
    assert work(data, tmp_path / "run", 3) == 1


def test_another_voxel_size_and_a_missing_case_are_changes(data, tmp_path):
    work(data, tmp_path / "run", 1)
    for seed, name in enumerate(["a", "a_seg"]):
        write_volume(data / f"{name}.nii.gz", seed, spacing=2)
        (data / f"{name.replace('a', 'b')}.nii.gz").unlink()
    with pytest.raises(ValueError, match=r"a\.nii\.gz differs, the image of b is gone"):
        work(data, tmp_path / "run", 2)


def test_data_and_run_may_be_moved_copied_and_touched(data, tmp_path):
    work(data, tmp_path / "run", 1)
    moved = data.rename(tmp_path / "moved")
    os.utime(moved / "a.png", (0, 0))
    nib.save(nib.load(moved / "b.nii.gz"), moved / "b.nii")
    (moved / "b.nii.gz").unlink()
    assert work(moved, shutil.copytree(tmp_path / "run", tmp_path / "copy"), 2) == 1


def test_a_folder_from_version_0_2_0_resumes_and_is_then_guarded(data, tmp_path):
    work(data, tmp_path / "run", 1)
    (tmp_path / "run/contents.json").unlink()
    with pytest.raises(ValueError, match="data was"):  # nothing shows that the copy is one
        work(shutil.copytree(data, tmp_path / "copy"), tmp_path / "run", 2)
    assert work(data, tmp_path / "run", 2) == 1
    write_volume(data / "a.nii.gz", 9)
    with pytest.raises(ValueError, match=r"a\.nii\.gz differs"):
        work(data, tmp_path / "run", 3)


def test_the_fingerprint_in_the_splits_is_that_of_version_0_2_0(data):
    assert images(data).describe([])["fingerprint"].startswith("6db758a358721f3a")
