import io

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from imagecodecs import cms_profile, png_encode
from PIL import Image, ImageCms

from hpkern.data.images import find_images, read_image, read_mask

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
GREY = RGB[..., 0]
PLANES = RGB.transpose(2, 0, 1)


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("grey.png", GREY),
        ("deep.png", GREY.astype("<u2") * 257),
        ("shifted.tif", GREY.astype("<u2") << 8),
        ("big-endian.TIF", (GREY.astype("u2") * 257).astype(">u2")),
        ("twelve-bits.png", GREY.astype("<u2") << 4),
        ("ten-bits.tif", GREY.astype("<u2") << 2),
        ("eight-bits.tif", GREY.astype("<u2")),
        ("float.tif", GREY.astype("f4") / 255),
    ],
)
def test_grey_of_any_depth(name, stored, tmp_path):
    Image.fromarray(stored).save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), np.dstack([GREY] * 3), strict=True)


@given(
    bits=st.sampled_from([8, 10, 12, 14, 16]),
    picture=st.sampled_from([RGB, GREY[..., None]]),
    form=st.sampled_from(["png", "contig", "separate"]),
    hot=st.booleans(),
)
def test_neither_the_depth_nor_a_hot_pixel_changes_the_picture(tmp_path, bits, picture, form, hot):
    values, path = picture.astype("u2") << (bits - 8), tmp_path / "deep"
    if hot:
        values[0, 0] = 65535
    if form == "png":
        path.write_bytes(png_encode(values))
    elif picture is RGB:
        stored = values if form == "contig" else values.transpose(2, 0, 1)
        tifffile.imwrite(path, stored, photometric="rgb", planarconfig=form, compression="lzw")
    else:
        tifffile.imwrite(path, values[..., 0])
    assert (read_image(path) == picture)[1:].all()


def ome(**metadata):
    return {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX", **metadata}}


def imagej(*colours):
    tables = [np.outer(each, range(256)).astype("u1") for each in colours]
    return {"imagej": True, "metadata": {"axes": "CYX", "mode": "composite", "LUTs": tables}}


@pytest.mark.parametrize(
    ("stored", "options", "shown"),
    [
        (PLANES, ome(), RGB),
        (PLANES[::-1], ome(Channel={"Name": ["Blue", "Green", "Red"]}), RGB),
        (PLANES[::-1], ome(Channel={"Color": [0xFFFF, 0xFF00FF, -0xFFFF01]}), RGB),
        (PLANES[::-1], imagej((0, 0, 1), (0, 1, 0), (1, 0, 0)), RGB),
        (PLANES.astype("u2"), ome(SignificantBits=12), RGB >> 4),
        (PLANES, {"photometric": "rgb", "planarconfig": "separate"}, RGB),
        (255 - GREY, {"photometric": "miniswhite"}, GREY[..., None]),
        (
            GREY.astype("u2") * 63,
            {"photometric": "miniswhite"},
            255 - (GREY[..., None] * 63.0) // 256,
        ),
        ((GREY >> 3).astype("u2") * 257, {}, GREY[..., None] >> 3),
        (GREY.astype("u2"), {"extratags": [(281, "H", 1, 1023)]}, GREY[..., None] >> 2),
        (GREY > 99, {"photometric": "minisblack"}, 255 * (GREY[..., None] > 99)),
        (np.dstack([RGB // 2, GREY * 0 + 128]), {"extrasamples": [1]}, RGB // 2 + 127),
    ],
)
def test_a_tiff_is_read_as_a_viewer_shows_it(tmp_path, stored, options, shown):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert (read_image(tmp_path / "a.tif") == shown).all()


@pytest.mark.parametrize(
    ("stored", "options", "cause"),
    [
        (PLANES, {"photometric": "minisblack"}, "3 pages"),
        (PLANES, ome(axes="ZYX"), "3 pages"),
        (np.stack([RGB] * 2), {}, "2 pages"),
        (PLANES[:2], ome(), "2 channels are not red, green and blue"),
        (PLANES, imagej((0, 1, 1), (1, 0, 1), (1, 1, 0)), "3 channels are not red"),
    ],
)
def test_a_tiff_that_is_no_one_picture_is_refused(tmp_path, stored, options, cause):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    with pytest.raises(ValueError, match=rf"a\.tif: .*{cause}"):
        read_image(tmp_path / "a.tif")


@given(share=st.floats(0, 0.8), compression=st.sampled_from([None, "lzw", "zlib"]))
def test_a_truncated_tiff_is_refused(tmp_path, share, compression):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, np.tile(PLANES, (1, 9, 9)), compression=compression, **ome())
    whole = path.read_bytes()
    path.write_bytes(whole[: int(share * whole.index(b"<?xml"))])
    with pytest.raises(ValueError, match=r"a\.tif"):
        read_image(path)


def test_a_thumbnail_is_passed_over(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(RGB[::2, ::2])
        tiff.write(RGB)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), RGB)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_colours_follow_the_profile(tmp_path, name):
    def read(image, profile):
        image.save(tmp_path / name, icc_profile=profile, lossless=True)
        return read_image(tmp_path / name)

    image, wide = Image.fromarray(RGB), cms_profile("adobergb")
    shown = ImageCms.profileToProfile(image, io.BytesIO(wide), ImageCms.createProfile("sRGB"))
    assert (read(image, wide) == shown).all() and (np.array(shown) != RGB).mean() > 0.5
    assert (read(image.convert("RGBA"), wide) == shown).all()
    assert (read(image, cms_profile("srgb")) == RGB).all()
    assert (read(image, cms_profile("gray", gamma=1.0)) == RGB).all()
    with pytest.raises(ValueError, match="ICC profile is damaged"):
        read(image, wide[:200])


def test_a_grey_profile(tmp_path):
    Image.new("L", (2, 2), 55).save(tmp_path / "a.png", icc_profile=cms_profile("gray", gamma=1.0))
    assert (read_image(tmp_path / "a.png") == 128).all()


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.bmp"])
def test_a_masks_palette_does_not_matter(tmp_path, name):
    mask = Image.fromarray(GREY % 3)
    mask.putpalette([255, 255, 255, 0, 0, 0, 200, 0, 0])
    mask.save(tmp_path / name)
    np.testing.assert_array_equal(read_mask(tmp_path / name), GREY % 3 > 0)


def test_masks_of_deep_colour_and_of_unclear_sign(tmp_path):
    (tmp_path / "a.png").write_bytes(png_encode(np.dstack([GREY % 2] * 3).astype("u2")))
    np.testing.assert_array_equal(read_mask(tmp_path / "a.png"), GREY % 2 > 0)
    tifffile.imwrite(tmp_path / "a.tif", GREY, photometric="miniswhite")
    with pytest.raises(ValueError, match="MinIsWhite"):
        read_mask(tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["turned.png", "turned.tif"])
def test_exif_orientation(name, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / name), RGB)


def test_cmyk_and_transparency(tmp_path):
    Image.fromarray(RGB).convert("CMYK").save(tmp_path / "print.tif")
    np.testing.assert_array_equal(read_image(tmp_path / "print.tif"), RGB)
    rgba = np.dstack([RGB, np.full_like(GREY, 255)])
    rgba[0] = 0
    Image.fromarray(rgba).save(tmp_path / "edge.png")
    result = read_image(tmp_path / "edge.png")
    assert (result[0] == 255).all() and (result[1:] == RGB[1:]).all()


def test_errors_name_the_file_and_the_cause(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:100])
    (tmp_path / "text.png").write_text("no picture")
    Image.fromarray(np.full((2, 2), 255, "f4")).save(tmp_path / "levels.tif")
    for name, cause in {
        "cut.png": "truncated",
        "text.png": "no format",
        "levels.tif": "got 255",
    }.items():
        with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
            read_image(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="absent"):
        read_image(tmp_path / "absent.png")


def test_find_images(tmp_path):
    for name in ("b.JPG", "sub/a.png", "._b.JPG", ".cache/c.png", "notes/d.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_images([tmp_path]) == [tmp_path / "b.JPG", tmp_path / "sub/a.png"]
    with pytest.raises(ValueError, match="holds no file"):
        find_images([tmp_path / "notes"])


def test_awkward_files(real_data):
    images = {path.name: read_image(path) for path in find_images([real_data / "awkward/images"])}
    assert all(each.dtype == np.uint8 and each.shape[2:] == (3,) for each in images.values())
    np.testing.assert_array_equal(images["16bit.cropped.tif"], images["16bit.MM.cropped.tif"])
    assert 128 < images["16bit.cropped.tif"].max() < 255
    upright = images["hopper_orientation_6.jpg"] @ [0.299, 0.587, 0.114]
    assert np.abs(upright - images["hopper_gray.jpg"][..., 0]).mean() < 8
