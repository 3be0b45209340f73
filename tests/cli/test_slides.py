"""`hpkern stain normalize` and `hpkern explain` on whole slides."""

import csv
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hpkern import stain
from hpkern.bench.normalizers import TEMPLATE_STAINS, template
from hpkern.data.images import read_image, resize_image
from hpkern.data.slides import Slide, normalize_slide, sample_tissue
from hpkern.data.slides.pyramids import PyramidWriter
from hpkern.recipes.classification.predictor import load_predictor
from tests import tiny_resnet  # noqa: F401 (the stored run uses it)
from tests.commands import invoke
from tests.data.slides import samples
from tests.data.slides.samples import HEIGHT, WIDTH, picture, write
from tests.data.slides.test_reading import WITH_TISSUE, error, whole
from tests.released import RELEASES
from tests.stain.images import DAB, HAEMATOXYLIN

RUN = RELEASES[-1] / "runs/transfer/finished"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    return Path("in")


def normalize(line, status=0):
    result = invoke(f"stain normalize {line}")
    assert result.exit_code == status, result.output
    return result


def written():
    return sorted(path.name for path in Path("out").glob("*"))


def by_library(normalizer, path):
    slide = Slide(path)
    return normalizer.fit_source(sample_tissue(slide))(whole(slide))


@pytest.mark.parametrize("name", ["rgb-jpeg.svs", "philips.tiff", "strips.ome.tiff", "tiled.tif"])
def test_the_result_is_a_pyramid_that_two_readers_agree_on(name, folder):
    path, (_, pixel_size, loss) = write(folder, name), samples.KINDS[name]
    assert "100%" in normalize("in --out out").stderr
    stem = name.partition(".")[0]
    assert written() == [f"{stem}.before-after.png", f"{stem}.ome.tiff"]
    result, expected = Path("out", written()[1]), by_library(stain.Macenko().fit(), path)
    assert error(expected, picture()) > 5 and samples.PATIENT.encode() not in result.read_bytes()
    with tifffile.TiffFile(result) as tiff:
        [series], pixels = (
            tiff.series,
            tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"],
        )
        levels = [level.asarray() for level in series.levels]
        assert series.keyframe.is_tiled and len(levels) == 3 and len(tiff.pages) == 1
    assert error(levels[0], expected) <= loss and error(levels[2], samples.reduced(expected, 4)) < 3
    other = openslide.OpenSlide(result)
    assert error(other.read_region((0, 0), 0, (WIDTH, HEIGHT)).convert("RGB"), levels[0]) == 0
    for stated in pixels.get("PhysicalSizeX"), other.properties.get("openslide.mpp-x"):
        assert (stated and float(stated)) == (pixel_size and pytest.approx(pixel_size))


@given(size=st.tuples(*[st.integers(1, 100)] * 2), seed=st.integers(0, 100))
def test_blocks_in_any_order_make_the_pyramid(size, seed):
    random = np.random.default_rng(seed)
    pixels = random.integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    corners = [(x, y) for x in range(0, size[0], 32) for y in range(0, size[1], 32)]
    with PyramidWriter(Path("a.ome.tiff"), size, 16, None, "deflate") as writer:
        for x, y in random.permutation(corners).tolist():
            writer.add(x, y, pixels[y : y + 32, x : x + 32])
    with tifffile.TiffFile("a.ome.tiff") as tiff:
        for page in tiff.pages.first, *(tiff.pages.first.pages or ()):
            assert np.array_equal(page.asarray(), pixels)
            pixels = samples.reduced(pixels, 2)
        assert max(page.shape[:2]) <= 16


@pytest.mark.parametrize("kind", [stain.Vahadane, stain.Reinhard, stain.LUT, stain.Grayscale])
def test_no_method_leaves_seams_even_beside_tiles_without_eosin(kind, folder):
    pixels = picture()
    pixels[:, 1024:] = picture(strengths=(1, 0))[:, 1024:]
    path = write(folder, "tiled.tif", pixels)
    Image.fromarray(template().movedim(0, -1).numpy()).save("template.png")
    options = "" if kind is stain.Grayscale else "--template template.png"
    normalize(f"in --out out --method {kind.__name__.lower()} {options}")
    result = tifffile.imread("out/tiled.ome.tiff")
    assert np.array_equal(result, by_library(kind().fit(template()), path))


def test_marker_ink_keeps_its_colour_across_blocks(folder):
    pixels = picture()
    pixels[250:350] = pixels[250:350] * (0.3, 0.4, 0.85)
    write(folder, "tiled.tif", pixels)
    normalize("in --out out")
    result = tifffile.imread("out/tiled.ome.tiff")
    assert error(result[250:350], pixels[250:350]) < 1
    assert error(result[360:500], pixels[360:500]) > 5


def test_a_network_leaves_no_seams(folder):
    network = stain.Network(width=1, steps=2).fit(template())
    pixels = picture()[100:164]
    normalize_slide(Slide(write(folder, "tiled.tif", pixels)), network, "a.ome.tiff")
    expected = network.normalize_part(torch.from_numpy(pixels).movedim(-1, 0)[None])
    difference = tifffile.imread("a.ome.tiff").astype(int) - expected[0].movedim(0, -1).numpy()
    assert np.abs(difference).max() <= 1


def test_a_large_slides_table_holds_the_profile_and_the_normaliser(folder, monkeypatch):
    profile = imagecodecs.cms_profile("adobergb")
    samples.generic(path := folder / "a.tif", picture(), iccprofile=profile)
    monkeypatch.setattr("hpkern.data.slides.normalizing._MIN_PIXELS_FOR_TABLE", 0)
    normalize("in --out out")
    assert np.array_equal(whole(Slide("out/a.ome.tiff")), by_library(stain.Macenko().fit(), path))


def test_a_slide_may_be_the_template(folder):
    target = picture(stains=TEMPLATE_STAINS, strengths=(1.3, 0.8))
    write(folder, "tiled.tif")
    write(Path(), "pyramid.tif", target)
    normalize("in --out out --template pyramid.tif --method vahadane --compression jpeg")
    assert error(tifffile.imread("out/tiled.ome.tiff"), target) < 0.5 * error(picture(), target)


def test_a_mixed_folder_is_done_but_for_the_damaged_slide(folder):
    samples.spoil_tile(write(folder, "rgb-jpeg.svs"), WITH_TISSUE)
    write(folder, "tiled.tif", h_dab := picture(stains=(HAEMATOXYLIN, DAB)))
    write(folder, "72-dpi.TIFF", np.full((520, 520, 3), 243, np.uint8))
    Image.fromarray(picture()[200:264, 300:364]).save("in/tiled.png")
    result = normalize("in --out out", status=1)
    assert "rgb-jpeg.svs: the tile at x=384, y=256" in result.stderr
    assert "Wrote 1 of 1 images" in result.stdout and "Wrote 2 of 3 slides" in result.stdout
    assert "not H&E, so left unchanged: in/tiled.tif" in result.stdout
    assert "Blank, so left unchanged: in/72-dpi.TIFF" in result.stdout
    assert len(written()) == 6 and np.array_equal(tifffile.imread("out/tiled.ome.tiff"), h_dab)
    write(folder, "rgb-jpeg.svs")
    assert "Wrote 1 of 1 slides" in normalize("in --out out --resume").stdout


@pytest.mark.slow
def test_under_torchrun_a_damaged_slide_does_not_stop_the_other_process(folder):
    (folder / "a.svs").touch()
    write(folder, "tiled.tif", np.tile(picture(), (6, 6, 1)))
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = f"{launch} -m hpkern stain normalize in --out out".split()
    assert subprocess.run([sys.executable, *command], capture_output=True).returncode == 1
    assert written() == ["tiled.before-after.png", "tiled.ome.tiff"]


def test_a_tile_that_fails_while_writing_leaves_no_file(folder):
    samples.spoil_tile(path := write(folder, "rgb-jpeg.svs"), 0)  # It is glass, and not sampled.
    assert "the tile at x=0, y=0" in normalize("in --out out", status=1).stderr and not written()
    with pytest.raises(ValueError, match="damaged"):
        normalize_slide(Slide(path), None, "a.ome.tiff")
    with pytest.raises(FileExistsError):
        normalize_slide(Slide(path), None, path)
    assert path.exists() and not Path("a.ome.tiff").exists()


def test_every_scene_is_written_and_no_label_is(folder):
    scenes = [("a", picture()), ("", samples.label()), ("b", picture()[:200, ::-1])]
    samples.ome_series(folder / "two.ome.tif", [*scenes, ("macro image", samples.label(1100))])
    assert "340×300 pixels may be a label" in normalize("in --out out").stderr
    shapes = [tifffile.imread(f"out/two.scene{number}.ome.tiff").shape for number in range(2)]
    assert shapes == [(HEIGHT, WIDTH, 3), (200, WIDTH, 3)] and len(written()) == 4


def test_the_missing_extra_is_named(folder, monkeypatch):
    write(folder, "tiled.tif")
    monkeypatch.setitem(sys.modules, "openslide", None)
    for name in [name for name in sys.modules if name.startswith("hpkern.data.slides.formats")]:
        monkeypatch.delitem(sys.modules, name)
    for name in "hpkern.cli.slides", "hpkern.data.slides.slide":
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert 'pip install ".[slides]"' in normalize("in --out out", status=1).stderr


def test_explain_gives_each_tiles_probabilities_and_maps_on_one_scale(folder):
    write(folder, "nanometres.ome.tif")
    result = invoke("explain --cpu", RUN, "in", "--out", "out", "--tile", 50, "--pixel-size", 0.5)
    assert result.exit_code == 0 and "36 tiles of 25 µm" in result.stdout, result.output
    assert written() == ["nanometres.csv", "nanometres.maps.ome.tiff", "nanometres.png"]
    assert read_image("out/nanometres.png").shape[1] > 1000

    predictor, slide = load_predictor(RUN), Slide("in/nanometres.ome.tif")
    rows = list(csv.DictReader(Path("out/nanometres.csv").read_text().splitlines()))
    boxes = [[int(row[key]) for key in ("x", "y", "width", "height")] for row in rows]
    tiles = [resize_image(slide.read(*box, (50, 50)), predictor.size) for box in boxes]
    logits, maps = predictor(torch.from_numpy(np.stack(tiles)).movedim(-1, 1))
    listed = [[float(row[f"p_{name}"]) for name in predictor.classes] for row in rows]
    np.testing.assert_allclose(listed, logits.softmax(1), atol=1e-5)

    with tifffile.TiffFile("out/nanometres.maps.ome.tiff") as tiff:
        evidence, side = tiff.asarray(), maps.shape[-1]
        pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
        assert tiff.series[0].is_pyramidal and pixels["PhysicalSizeX"] == 25 / side
    assert [each["Name"] for each in pixels["Channel"]] == predictor.classes
    expected = np.zeros(evidence.shape)
    for (x, y, *_), own in zip(boxes, maps.relu() * 255 / maps.max(), strict=True):
        expected[:, y * side // 100 :, x * side // 100 :][:, :side, :side] = own
    assert evidence.max() == 255 and np.abs(evidence - expected).max() < 0.51


def test_explain_lists_a_slide_without_tissue_or_pixel_size(folder):
    write(folder, "tiled.tif")
    write(folder, "nanometres.ome.tif", np.full((520, 520, 3), 243, np.uint8))
    result = invoke("explain --cpu", RUN, "in", "--out", "out", "--pixel-size", 1)
    assert result.exit_code == 1 and "has no tissue" in result.stderr
    assert "tiled.tif does not say how large its pixels are" in result.stderr and not written()
