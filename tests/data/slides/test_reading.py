import pickle

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader

import hpkern
from hpkern import stain
from hpkern.data.images import read_image
from hpkern.data.slides import Slide, SlideTiles, sample_tissue
from hpkern.data.slides.finding import find_images_and_slides
from tests.data.slides import samples
from tests.data.slides.samples import HEIGHT, KINDS, TILE, WIDTH, picture, planes, write

WITH_TISSUE = 2 * 9 + 3  # The index of the tile at x=384, y=256.


def error(a, b):
    return np.abs(np.asarray(a, np.int16) - np.asarray(b)).mean()


def whole(slide):
    return slide.read(0, 0, slide.width, slide.height)


@pytest.fixture(scope="module")
def tiled(tmp_path_factory):
    return Slide(write(tmp_path_factory.mktemp("slide"), "nanometres.ome.tif"))


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_file_gives_its_pixels_and_their_size(name, tmp_path):
    path, (_, pixel_size, allowed) = write(tmp_path, name), KINDS[name]
    assert find_images_and_slides([tmp_path]) == ([], [path], [])
    slide = Slide(path)
    assert (slide.width, slide.height, slide.scenes) == (WIDTH, HEIGHT, 1)
    assert slide.pixel_size == (pixel_size and pytest.approx((pixel_size,) * 2))
    assert error(slide.read(190, 90, 300, 200), picture()[90:290, 190:490]) <= allowed
    overview, factor = slide.overview(8)
    assert factor == 8 and error(overview, samples.reduced(picture(), 8)) <= 2 * allowed


def test_a_real_slide_is_read_as_openslide_reads_it(real_data):
    path = real_data / "slides/cmu-1-small-region.svs"
    expected = openslide.OpenSlide(path).read_region((900, 1900), 0, (700, 500)).convert("RGB")
    assert error(Slide(path).read(900, 1900, 700, 500), expected) == 0
    assert Slide(path).pixel_size == (0.499, 0.499)


@given(
    x=st.integers(-50, 1150), y=st.integers(-50, 650), size=st.tuples(*[st.integers(1, 300)] * 2)
)
def test_any_region_is_the_pictures_and_white_outside(tiled, x, y, size):
    padded = np.pad(picture(), [(50, 400), (50, 400), (0, 0)], constant_values=255)
    assert np.array_equal(tiled.read(x, y, *size), padded[y + 50 :, x + 50 :][: size[1], : size[0]])


@pytest.mark.parametrize("name", ["tiled.tif", "rgb-jpeg.svs", "philips.tiff", "16-bit.ome.tif"])
def test_a_missing_tile_is_white(name, tmp_path):
    samples.drop_tile(path := write(tmp_path, name), WITH_TISSUE)
    region = Slide(path).read(384, 256, 2 * TILE, TILE)
    assert (region[:, :TILE] == 255).all() and region[:, TILE:].mean() < 200


def test_what_is_transparent_is_white(tmp_path):
    rgba = np.dstack([picture(), np.full((HEIGHT, WIDTH), 255, np.uint8)])
    rgba[:, :300] = 0
    samples.generic(tmp_path / "a.tif", rgba, extrasamples=["unassalpha"])
    assert np.array_equal(whole(Slide(tmp_path / "a.tif")), np.where(rgba[..., 3:], picture(), 255))


@pytest.mark.parametrize("name", ["rgb-jpeg.svs", "philips.tiff", "no-size.ome.tif"])
def test_a_damaged_tile_is_named_and_the_others_can_be_read(name, tmp_path):
    samples.spoil_tile(path := write(tmp_path, name), WITH_TISSUE)
    slide = Slide(path)
    with pytest.raises(ValueError, match=rf"{name}: the tile at x=384, y=256 .* is damaged"):
        whole(slide)
    assert error(slide.read(512, 256, TILE, TILE), picture()[256:384, 512:640]) < 3


@pytest.mark.parametrize("name", ["tiled.tif", "rgb-jpeg.svs", "ycbcr-2000.svs", "12-bit.ome.btf"])
@pytest.mark.parametrize("kept", [0, 0.2])
def test_a_truncated_file_is_named(name, kept, tmp_path):
    path = write(tmp_path, name)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"cannot read .*{name}"):
        whole(Slide(path))


@pytest.mark.parametrize("codec", [7, 33003], ids=["tifffile", "OpenSlide"])
def test_colours_follow_the_icc_profile(codec, tmp_path):
    profile = imagecodecs.cms_profile("adobergb")
    samples.aperio(tmp_path / "a.svs", picture(), codec, iccprofile=profile)
    Image.fromarray(crop := picture()[200:300, 300:400]).save(
        tmp_path / "a.png", icc_profile=profile
    )
    region = Slide(tmp_path / "a.svs").read(300, 200, 100, 100)
    assert error(region, read_image(tmp_path / "a.png")) < 3 < error(region, crop)


@pytest.mark.parametrize(
    ("values", "axes", "metadata", "message"),
    [
        (planes, "CYX", {"Channel": {"EmissionWavelength": [450, 520, 600]}}, "fluorescence"),
        (lambda x: planes(255 - x) // 4, "CYX", {}, "dark background"),
        (lambda x: planes(x)[:2], "CYX", {}, "2 channel"),
        (lambda x: x[..., 0], "YX", {}, "1 channel"),
        (lambda x: np.stack([x, x]), "ZYXS", {}, "2 focal planes"),
    ],
)
def test_what_is_not_one_brightfield_picture_is_refused(values, axes, metadata, message, tmp_path):
    samples.ome(tmp_path / "a.ome.tif", values(picture()), axes, metadata)
    for use in SlideTiles, lambda path: sample_tissue(Slide(path)):
        with pytest.raises(ValueError, match=rf"a\.ome\.tif.* {message}"):
            use(tmp_path / "a.ome.tif")


@pytest.mark.parametrize("is_ome", [False, True])
def test_an_unnamed_macro_image_is_not_taken_for_a_scan_however_large(is_ome, tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=is_ome) as writer:
        writer.write(np.zeros((300, 4200, 3), np.uint8))
        writer.write(picture(), tile=(128, 128))
    slide = Slide(tmp_path / "a.tif")
    assert slide.scenes == 1 and np.array_equal(whole(slide), picture())


def test_small_tiffs_stay_images_and_a_slides_parts_are_neither(tmp_path):
    samples.ome(tmp_path / "patch.ome.tif", picture()[:256, :256])
    tifffile.imwrite(tmp_path / "photo.tif", picture())
    (tmp_path / "m").mkdir()
    for name in "m.mrxs", "m/label.jpg", "v_macro.jpg":
        (tmp_path / name).touch()
    (tmp_path / "v.vms").write_text("[Virtual Microscope Specimen]\nMacroImage=v_macro.jpg\n")
    samples.dicom(tmp_path / "d0.dcm", picture()[:256, :256])
    samples.dicom(tmp_path / "d1.dcm", picture()[:128, :128])
    images, slides, parts = ([x.name for x in each] for each in find_images_and_slides([tmp_path]))
    assert images == ["patch.ome.tif", "photo.tif"] and slides == ["d0.dcm", "m.mrxs", "v.vms"]
    assert parts == ["d1.dcm", "label.jpg", "v_macro.jpg"]


@pytest.mark.parametrize("glass", [(243, 243, 243), (205, 188, 200), (255, 255, 255)], ids=str)
def test_tiles_are_the_tissue_and_not_glass_or_ink(glass, tmp_path):
    pixels = (picture() / 243 * glass).clip(max=255).astype(np.uint8)
    pixels[:100, :300], pixels[:100, 300:600], pixels[500:] = (40, 120, 70), (40, 70, 180), 0
    tiles = SlideTiles(write(tmp_path, "tiled.tif", pixels), size=100)
    expected = [[x, y] for y in range(100, 500, 100) for x in range(200, 1100, 100)]
    assert tiles.positions.tolist() == expected
    assert np.array_equal(tiles[10].movedim(0, -1), pixels[200:300, 300:400])


@pytest.mark.parametrize("name", ["nanometres.ome.tif", "pyramid.tif", "ycbcr-2000.svs"])
@pytest.mark.parametrize("pixel_size", [0.4, 1])
def test_tiles_have_the_chosen_pixel_size(name, pixel_size, tmp_path):
    tiles = SlideTiles(write(tmp_path, name), 50, pixel_size, min_tissue=0.9)
    (x, y), side = tiles.positions[1].tolist(), 50 * pixel_size / samples.PIXEL_SIZE
    expected = Image.fromarray(picture()).resize((50, 50), 2, (x, y, x + side, y + side))
    assert tiles.extent == (side, side) and error(tiles[1].movedim(0, -1), expected) < 8


def test_a_pixel_size_is_never_guessed(tmp_path):
    with pytest.raises(ValueError, match="does not say how large its pixels are"):
        SlideTiles(write(tmp_path, "72-dpi.TIFF"), pixel_size=0.5)


@pytest.mark.parametrize("name", ["rgb-jpeg.svs", "philips.tiff"])
def test_tiles_work_with_workers_fits_and_transforms(name, tmp_path):
    tiles = SlideTiles(write(tmp_path, name), 64, pixel_size=1)
    expected = torch.stack(list(tiles))
    assert torch.equal(torch.cat([*DataLoader(tiles, 2, num_workers=2)]), expected)
    assert torch.equal(pickle.loads(pickle.dumps(tiles))[-1], expected[-1])
    jitter = hpkern.HEDJitter(stains=stain.estimate_stains(sample_tissue(tiles.slide)))
    steps = stain.Macenko().fit().fit_source(tiles), jitter, stain.augmentation("hed-light")
    tiles.transform = torch.nn.Sequential(*steps)
    assert tiles[0].shape == expected[0].shape and not torch.equal(tiles[0], expected[0])


@pytest.mark.parametrize("name", ["tiled.tif", "pyramid.tif"])
def test_the_sample_finds_scarce_tissue_at_full_resolution(name, tmp_path):
    pixels = np.full((1500, 1500, 3), 243, np.uint8)
    pixels[1280:1400, 1280:1400] = picture()[200:320, 300:420]
    first, *_ = sample_tissue(Slide(write(tmp_path, name, pixels)))
    assert error(first.movedim(0, -1), pixels[1280:, 1280:]) < 3
