from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hpkern.cli.batch import flat_targets
from tests import tiny_resnet  # noqa: F401 (the stored run uses it)
from tests.commands import invoke
from tests.released import RELEASES

COMMANDS = {
    "jitter": ("stain jitter",),
    "normalize": ("stain normalize",),
    "explain": ("explain", RELEASES[-1] / "runs/transfer/finished"),
}


def names(inputs):
    return [target.name for target in flat_targets(map(Path, inputs), Path("o"), ".png").values()]


def test_only_equal_names_get_their_folders_and_suffixes():
    inputs = ["a/x.jpg", "b/c/x.jpg", "a/y.tif", "a/z.jpg", "a/z.png", "a/../a/y.tif"]
    assert names(inputs) == ["a_x.png", "b_c_x.png", "y.png", "z_jpg.png", "z_png.png"]


PARTS = ["", "a/", "a/b/"], ["x", "X", "a_x", "x-2", "b_x", "x_png"], [".png", ".jpg"]


@given(st.sets(st.tuples(*map(st.sampled_from, PARTS)).map("".join), min_size=1))
def test_no_two_inputs_share_a_target(inputs):
    assert len({name.casefold() for name in names(inputs)}) == len(inputs)


@pytest.fixture
def tiles(tmp_path):
    (tmp_path / "tiles/.cache").mkdir(parents=True)
    Image.new("RGB", (32, 32), (180, 100, 170)).save(tmp_path / "tiles/jitter.png")
    return tmp_path / "tiles"


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_every_skipped_file_is_listed(command, tiles, tmp_path):
    others = [tiles / f"slide{number}.jp2" for number in range(12)]
    for path in others:
        path.touch()
    result = invoke(*command, tiles, "--out", tmp_path / "out")
    assert result.exit_code == 0, result.output
    assert all(f"Skipped: {path}: it is not an image" in result.stderr for path in others)
    assert ".cache: it is hidden" in result.stderr and result.stderr.count("Skipped") == 13


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_overwrite_never_replaces_an_input(command, tiles):
    before = (tiles / "jitter.png").read_bytes()
    result = invoke(*command, tiles / "jitter.png", "--out", tiles, "--overwrite")
    assert result.exit_code == 1 and "one of the inputs" in result.stderr
    assert (tiles / "jitter.png").read_bytes() == before
