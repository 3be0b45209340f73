"""Whatever a table, a listing or a folder holds, it is read or refused with a message."""

import contextlib
import csv
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from hpkern.data.folders import files_below
from hpkern.data.images import read_image, read_mask
from hpkern.data.images.layouts import find_records
from hpkern.data.tables import read_table
from hpkern.data.volumes import Volume, find_volumes, read_volume, write_volume
from hpkern.data.volumes.case import files_read_for
from hpkern.data.volumes.scans import find_scans
from hpkern.recipes.segmentation.settings import Settings

MANY = settings(max_examples=40)
FILES = ["a.nii", "a_seg.nii", "b_0000.nii", "b_0001.nii", "images/c.nii", "a.png", "sub/b.png"]
ODD_PATHS = ["", ".", "..", "/", "~/", "sub", "a.nii/", "x" * 300 + ".nii", "a\0.nii", "\ud800.nii"]


def words(*known):
    return st.sampled_from(known) | st.text(max_size=6)


@contextlib.contextmanager
def refusals_naming(place):
    """The commands turn these two kinds of error into one line, which must say where to look."""
    try:
        yield
    except (ValueError, OSError) as error:
        assert place.name in str(error), repr(error)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("arbitrary")
    for name in FILES:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    return root


def write_rows(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


@MANY
@given(
    st.lists(st.tuples(*[st.text(st.characters(exclude_categories=["C", "Z"]), min_size=1)] * 2)),
    st.sampled_from(",;\t|"),
)
def test_any_text_in_a_cell_comes_back(folder, rows, separator):
    rows = [("a.png", "first"), *rows]
    path = write_rows(folder / "t.csv", [("path", "label"), *rows], delimiter=separator)
    table = read_table(path, {"path": (), "label": ()}, ["path"])
    assert [(row["path"], row["label"]) for row in table] == rows


HEADINGS = words("image", "t1", "path", "label", "mask", "subject", "split")
CELLS = words(*FILES, *ODD_PATHS, "train", "test", "atlas", "p1", '"')
TABLE_READERS = {
    "images": find_records,
    "volumes": find_volumes,
    "scans": lambda path: find_scans([path], ["t1", "image"], path.parent / "out"),
}


@pytest.mark.parametrize("kind", TABLE_READERS)
@MANY
@given(st.lists(HEADINGS, max_size=2), st.data())
def test_any_table(folder, kind, headings, data):
    header = ["image", "subject", *headings]
    rows = data.draw(st.lists(st.tuples(*[CELLS] * len(header)), max_size=3))
    path = write_rows(folder / "t.csv", [header, *rows])
    path.write_bytes(path.read_bytes() + data.draw(st.just(b"") | st.binary(max_size=20)))
    with refusals_naming(path):
        assert TABLE_READERS[kind](path)


KEYS = words("image", "images", "label", "moving", "fixed", "patient", "0", "1", "ignore")
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | CELLS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
RECORDS = st.lists(
    st.fixed_dictionaries({"image": CELLS | JSON}, optional={"label": CELLS | JSON})
    | st.fixed_dictionaries({"moving": CELLS, "fixed": CELLS}),
    max_size=2,
)
SECTIONS = st.sampled_from(
    ["training", "validation", "test", "labels", "modality", "dataset", "registration_val"]
)


@MANY
@given(st.dictionaries(SECTIONS, RECORDS | JSON, max_size=3))
@example({"training": [{"image": "a\0.nii"}]})
def test_any_dataset_json(folder, listing):
    path = folder / "listing.json"
    path.write_text(json.dumps({"training": [{"image": "a.nii"}], **listing}))
    with refusals_naming(path):
        assert find_volumes(path).cases


@MANY
@given(
    st.dictionaries(words(*Settings.model_fields, "preset"), JSON, max_size=3).map(yaml.dump)
    | st.text("seed:-?[]{}&*!,. \n01", max_size=30)
)
def test_any_config(folder, text):
    (folder / "c.yaml").write_text(text, "utf-8")
    try:
        assert isinstance(Settings.combine(None, folder / "c.yaml"), Settings)
    except ValueError as error:
        assert any(word in str(error) for word in ("c.yaml", "got ", "no setting")), error


TREES = st.sets(
    st.tuples(
        st.lists(st.sampled_from(["images", "labels", "masks", "train", "test", "p"]), max_size=2),
        st.sampled_from(["a", "a_seg", "a_0000", "a_0001", "seg", "atlas", "sub-1_b", "_"]),
    ).map(lambda parts: Path(*parts[0], parts[1])),
    min_size=1,
    max_size=6,
)


@pytest.mark.parametrize("suffix", [".nii", ".png"])
@MANY
@given(TREES)
def test_no_file_of_any_folder_is_dropped_in_silence(suffix, names):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for path in (root / f"{each}{suffix}" for each in names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        with refusals_naming(root):
            if suffix == ".nii":
                found = find_volumes(root)
                used = files_read_for([*found.cases, *filter(None, [found.atlas])])
            else:
                found = find_records(root)
                used = [file for each in found.records for file in (each.path, each.mask) if file]
            assert sorted([*used, *found.skipped]) == sorted(files_below(root))


EDITS = st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=4)


def damage(path, edits):
    content = bytearray(path.read_bytes())
    for place, value in edits:
        content[place % len(content)] = value
    path.write_bytes(content)


@pytest.mark.parametrize("suffix", [".nii", ".mgh", ".nrrd", ".mha", ".npy", ".npz"])
@pytest.mark.filterwarnings("ignore")
@given(EDITS)
@example([(71, 0)])
def test_any_damage_to_a_volume(tmp_path, suffix, edits):
    path = tmp_path / f"scan{suffix}"
    write_volume(path, Volume(torch.arange(60.0).view(3, 4, 5), np.eye(4)))
    damage(path, edits)
    with refusals_naming(path):
        volume = read_volume(path)
        assert volume.values.isfinite().all() and np.isfinite(volume.affine).all()


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg", ".bmp", ".webp"])
@pytest.mark.filterwarnings("ignore")
@given(EDITS)
@example([(134, 0)])
def test_any_damage_to_an_image(tmp_path, suffix, edits):
    path = tmp_path / f"picture{suffix}"
    Image.fromarray(np.arange(72, dtype=np.uint8).reshape(4, 6, 3)).save(path)
    damage(path, edits)
    with refusals_naming(path):
        assert read_image(path).shape == (*read_mask(path).shape, 3)
