from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpkern._files import png_for_each


def names(inputs, out):
    return [target.name for target in png_for_each(map(Path, inputs), out, False).values()]


def test_only_equal_names_get_their_folders_and_suffixes(tmp_path):
    inputs = ["a/x.jpg", "b/c/x.jpg", "a/y.tif", "a/z.jpg", "a/z.png", "a/../a/y.tif"]
    assert names(inputs, tmp_path) == ["a_x.png", "b_c_x.png", "y.png", "z_jpg.png", "z_png.png"]


PARTS = ["", "a/", "a/b/"], ["x", "X", "a_x", "x-2", "b_x", "x_png"], [".png", ".jpg"]


@given(st.sets(st.tuples(*map(st.sampled_from, PARTS)).map("".join), min_size=1))
def test_no_two_inputs_share_a_picture(tmp_path, inputs):
    assert len({name.casefold() for name in names(inputs, tmp_path)}) == len(inputs)


def test_an_input_is_never_a_target_under_any_name(tmp_path):
    (tmp_path / "x.png").touch()
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(FileExistsError, match="one of the inputs"):
        png_for_each([tmp_path / "x.png"], tmp_path / "link", overwrite=True)
    with pytest.raises(FileExistsError, match="--overwrite"):
        png_for_each([tmp_path / "x.jpg"], tmp_path, overwrite=False)
