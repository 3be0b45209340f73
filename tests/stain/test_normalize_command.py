from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hpkern import stain
from hpkern.bench.normalizers import template, tissue
from hpkern.cli import stain_files
from hpkern.cli.stain_files import SHEET_NAME
from hpkern.data.images import read_image
from hpkern.data.slides.finding import find_images_and_slides
from tests.commands import invoke
from tests.stain.images import h_dab


def save(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image.movedim(0, -1).numpy()).save(path)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def plan(named, out):
    results = stain_files.plan(named, find_images_and_slides(named), out)
    return {path: target for path, [target] in results.items()}


def normalize(line):
    return invoke(f"stain normalize {line}")


@pytest.fixture(autouse=True)
def tiles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(template(), "template.png")
    for index, name in enumerate(["tiles/a/x.png", "tiles/b/x.png", "tiles/b/x.JPG"]):
        save(tissue((1, 40, 48), strengths=(1 + index / 2, 1))[0], name)


@pytest.mark.parametrize(
    "kind", [stain.Macenko, stain.Vahadane, stain.Reinhard, stain.LUT, stain.Grayscale]
)
def test_results_are_the_librarys(kind):
    options = "" if kind is stain.Grayscale else "--template template.png"
    result = normalize(f"tiles --out out --method {kind.__name__.lower()} {options}")
    assert result.exit_code == 0 and "3/3" in result.stderr, result.output
    names = {"a/x.png": "a/x.png", "b/x.png": "b/x.png", "b/x.JPG.png": "b/x.JPG"}
    assert set(contents("out")) == {*names, SHEET_NAME}
    for target, source in names.items():
        expected = kind().fit(template())(read_image(f"tiles/{source}"))
        assert np.array_equal(read_image(f"out/{target}"), expected)


def test_the_sheet_shows_before_and_after():
    assert normalize("tiles/a/x.png --out out").exit_code == 0
    row = read_image(f"out/{SHEET_NAME}")[22:62]
    assert np.array_equal(row[:, 4:52], read_image("tiles/a/x.png"))
    assert np.array_equal(row[:, 200:248], read_image("out/x.png"))


def test_a_saved_slide_gives_the_same_results():
    fit = "--method lut --template template.png"
    assert normalize(f"tiles --out one {fit} --one-slide --save lut.pt").exit_code == 0
    assert normalize(f"tiles --out each {fit}").exit_code == 0
    assert "one slide" in normalize("tiles --out loaded --load lut.pt").output
    assert normalize("tiles --out loaded-each --load lut.pt --each-image").exit_code == 0
    assert contents("loaded") == contents("one") != contents("each") == contents("loaded-each")


@pytest.mark.parametrize("options", ["", "--one-slide"])
def test_bad_and_blank_files_are_reported_and_the_rest_is_written(options):
    Path("tiles/a/cut.png").write_bytes(Path("template.png").read_bytes()[:500])
    Image.new("RGB", (30, 30), "white").save("tiles/a/[glass]\nå.png")
    result = normalize(f"tiles/a missing.png --out out {options}")
    assert result.exit_code == 1 and "cut.png" in result.stderr and "missing.png" in result.stderr
    assert "unchanged: tiles/a/[glass]" in result.stdout and "2 of 4" in result.stdout
    assert set(contents("out")) == {"a/x.png", "a/[glass]\nå.png", SHEET_NAME}


def test_images_of_other_stains_are_copied_and_listed():
    save(h_dab(1), "tiles/a/dab.png")
    result = normalize("tiles/a --out out")
    assert result.exit_code == 0 and "not H&E, so left unchanged: tiles/a/dab.png" in result.stdout
    assert result.stdout.count("unchanged") == 1
    assert np.array_equal(read_image("out/dab.png"), read_image("tiles/a/dab.png"))


def test_an_image_that_exhausts_memory_does_not_lose_the_rest(monkeypatch):
    def read(path):
        if path.suffix == ".JPG":
            raise MemoryError("cannot allocate")
        return read_image(path)

    monkeypatch.setattr("hpkern.cli.stain_files.read_image", read)
    result = normalize("tiles --out out")
    assert result.exit_code == 1 and "x.JPG: cannot allocate" in result.stderr
    assert set(contents("out")) == {"a/x.png", "b/x.png", SHEET_NAME}


def test_earlier_results_are_kept_unless_asked():
    normalize("tiles --out out")
    Path("out/a/x.png").unlink()
    before = contents("out")
    result = normalize("tiles --out out --method grayscale")
    assert result.exit_code == 1 and "--overwrite" in result.output and contents("out") == before
    assert normalize("tiles --out out --method grayscale --overwrite").exit_code == 0
    assert contents("out")["b/x.png"] != before["b/x.png"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tiles --out tiles", "inputs too"),
        ("tiles --out tiles/b", "inputs too"),
        ("tiles/a/x.png --out tiles/a", "one of the inputs"),
        ("tiles/a/x.png --out link", "one of the inputs"),
        ("tiles/a/x.png --out tiles/b --template tiles/b/x.png", "one of the inputs"),
        ("tiles --out out --save tiles/b/x.JPG", "one of the inputs"),
        ("tiles --out out --save out/a/x.png", "state_dict"),
        ("tiles --out template.png", "must be a folder"),
        ("tiles --out out --template white.png", "template has no tissue"),
        ("white.png --out out --one-slide", "source has no tissue"),
        ("tiles --out out --template missing.png", "missing.png"),
        ("tiles --out out --method reinhard", "needs --template"),
        ("tiles --out out --method grayscale --template template.png", "no --template"),
        ("tiles --out out --steps 3", "network only"),
        ("tiles --out out --device tpu", "device must be"),
        ("tiles --out out --load unfitted.pt --method lut", "leave out"),
        ("tiles --out out --load unfitted.pt", "before it was fitted"),
        ("tiles --out out --load linear.pt", "stain normaliser's state_dict"),
        ("tiles --out out --load template.png", "cannot read template.png"),
    ],
)
def test_a_refusal_touches_nothing(line, message):
    Path("link").symlink_to("tiles/a")
    Image.new("RGB", (30, 30), "white").save("white.png")
    torch.save(stain.LUT().state_dict(), "unfitted.pt")
    torch.save(torch.nn.Linear(1, 1).state_dict(), "linear.pt")
    before = contents(".")
    result = normalize(f"{line} --overwrite")
    assert result.exit_code == 1 and message in result.output
    assert contents(".") == before and not Path("out").exists()


def test_files_keep_as_much_of_their_path_as_tells_them_apart():
    def names(*named):
        return [each.as_posix() for each in plan(list(map(Path, named)), Path("o")).values()]

    assert names("tiles/a/x.png", "template.png") == ["o/x.png", "o/template.png"]
    assert names("tiles/a/x.png", "tiles/b/x.png") == ["o/a/x.png", "o/b/x.png"]
    assert names("tiles/a", "tiles/b/../a/x.png") == ["o/a/x.png"]


@given(
    st.sets(
        st.tuples(
            st.sampled_from(["", "a/", "A/", "../"]),
            st.sampled_from(["x", "X", "x.jpg", "x.jpg-2", "before-after"]),
            st.sampled_from([".png", ".PNG", ".jpg"]),
        ).map(lambda parts: Path("".join(parts))),
        min_size=1,
        max_size=25,
    )
)
def test_no_two_results_share_a_name(paths):
    targets = plan(sorted(paths), Path("out"))
    names = {str(each).lower() for each in [*targets.values(), Path("out", SHEET_NAME)]}
    assert set(targets) == paths and len(names) == len(paths) + 1
    assert not any(".." in each.parts for each in targets.values())


def test_a_network_is_trained_saved_and_loaded():
    fit = "--method network --template template.png --steps 2"
    assert normalize(f"tiles --out trained {fit} --save network.pt").exit_code == 0
    assert normalize("tiles --out loaded --load network.pt").exit_code == 0
    assert contents("loaded") == contents("trained")
    assert not np.array_equal(read_image("loaded/a/x.png"), read_image("tiles/a/x.png"))
