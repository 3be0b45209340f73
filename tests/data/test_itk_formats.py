"""NRRD, MetaImage and DICOM."""

import os
import resource
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset, uid

from hpkern.data.volumes import (
    Volume,
    read_channels,
    read_labels,
    read_volume,
    resample,
    write_volume,
)
from tests.data.volume_samples import centred, grids, noise, save_dicom, save_series

SCAN = noise(centred((6, 7, 5), (10, -20, 30), (0.8, -0.9, 2.5), (3, 40, -7)))
SCAN = SCAN.with_values((SCAN.values * 2000 - 1000).round())
NAMES = ["a.nrrd", "é 1.2.NRRD", "a.nhdr", "a.mha", "A.MHA", "a.mhd"]


@given(grid=grids(), name=st.sampled_from(NAMES))
def test_they_hold_the_volume_that_itk_finds_in_nifti(tmp_path_factory, grid, name):
    folder, image = tmp_path_factory.mktemp("files"), noise(grid)
    write_volume(folder / name, image)
    assert list(folder.iterdir()) == [folder / name]
    write_volume(folder / "a.nii", image)
    converted = folder / f"converted{name[name.rindex('.') :].lower()}"
    sitk.WriteImage(sitk.ReadImage(folder / "a.nii"), converted)
    for found in read_volume(folder / name), read_volume(converted):
        assert torch.equal(found.values, image.values)
        assert found.grid.matches(grid) and found.grid.is_oriented


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
@pytest.mark.parametrize("is_vector", [True, False])
def test_channels(tmp_path, name, is_vector):
    values = np.arange(240, dtype=np.float32).reshape(2, 4, 5, 6)
    stored = np.moveaxis(values.T, -1, -1 if is_vector else 0)
    sitk.WriteImage(sitk.GetImageFromArray(stored, is_vector), tmp_path / name)
    assert np.array_equal(read_channels([tmp_path / name]).values, values)


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
def test_damage_is_noticed(tmp_path, name):
    write_volume(path := tmp_path / name, noise(centred((12, 12, 12))))
    whole = path.read_bytes()
    changed = bytearray(whole)
    changed[len(whole) // 2] ^= 1
    for content in whole[:100], whole[:-50], changed:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"{name}: .*damaged"):
            read_volume(path)


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
def test_a_write_that_is_cut_short_raises(tmp_path, name):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match="disk full"):
            write_volume(tmp_path / name, noise(centred((9, 9, 9))))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_what_a_header_leaves_out_is_not_made_up(tmp_path):
    nrrd = "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 3 4\nencoding: raw\n{}\n\n"
    meta = "NDims = 3\nDimSize = 2 3 4\nElementType = MET_UCHAR\n{}\nElementDataFile = LOCAL\n"
    directions = "space directions: (1,0,0) (0,2,0) (0,0,3)"
    headers = {
        "spacings.nrrd": nrrd.format("spacings: 1 2 3"),
        "scanner.nrrd": nrrd.format(f"space: scanner-xyz\n{directions}"),
        "spacings.mha": meta.format("ElementSpacing = 1 2 3"),
        "ras.nrrd": nrrd.format(f'space: RAS\n{directions}\nspace units: "mm" "mm" "mm"'),
        "micro.nrrd": nrrd.format(f'space: RAS\n{directions}\nspace units: "um" "um" "um"'),
    }
    for name, header in headers.items():
        (tmp_path / name).write_bytes(header.encode() + bytes(range(24)))
    for name in list(headers)[:3]:
        with pytest.warns(UserWarning, match=f"{name} records no orientation"):
            assert read_volume(tmp_path / name).grid.spacing == (1, 2, 3)
    assert np.array_equal(read_volume(tmp_path / "ras.nrrd").affine, np.diag([1, 2, 3, 1]))
    with pytest.raises(ValueError, match="its unit is 'um'"):
        read_volume(tmp_path / "micro.nrrd")


def test_a_name_that_itk_cannot_take_is_refused(tmp_path):
    write_volume(tmp_path / "a.mha", SCAN)
    with pytest.raises(ValueError, match="UTF-8"):
        read_volume((tmp_path / "a.mha").rename(tmp_path / os.fsdecode(b"\xe9.mha")))


@pytest.mark.parametrize("tilt", [0, 0.6])
def test_a_series_is_ordered_scaled_and_placed_by_its_tags(tmp_path, tilt):
    scan = Volume(SCAN.values, SCAN.affine.copy())
    scan.affine[:, 2] += tilt * scan.affine[:, 1]
    files = save_series(tmp_path, scan)
    save_dicom(tmp_path / "contours.dcm", Dataset(), uid.RTStructureSetStorage)
    (tmp_path / "notes.txt").write_text("Not DICOM")
    for path in tmp_path, files[2]:
        found = read_volume(path)
        assert found.grid.canonical().matches(scan.grid.canonical())
        torch.testing.assert_close(resample(found, scan.grid).values, scan.values, atol=1, rtol=0)


def test_labels_that_a_converter_flipped_fit_their_series(tmp_path):
    save_series(tmp_path / "ct", SCAN)
    labels = resample(SCAN.with_values((SCAN.values > 0).byte()), SCAN.grid.canonical())
    write_volume(tmp_path / "seg.nii", labels)
    image = read_volume(tmp_path / "ct")
    found = read_labels(tmp_path / "seg.nii", image=(tmp_path / "ct", image.grid))
    assert torch.equal(found.values.bool(), image.values > 0)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda files: files[2].unlink(), r"unevenly spaced: most lie 2\.5 mm apart, .* 5 mm"),
        (lambda files: shutil.copy(files[1], files[1].with_name("copy")), "at one position"),
        (lambda files: os.truncate(files[-1], files[-1].stat().st_size - 9), "damaged .the slice"),
        (lambda files: files[0].with_name("last.dcm").touch(), r"damaged .the slice last\.dcm"),
        (lambda files: save_series(files[0].parent, SCAN, "other"), "2 DICOM series.*one file"),
    ],
)
def test_a_series_that_is_not_one_whole_volume_is_refused(tmp_path, spoil, cause):
    spoil(save_series(tmp_path, SCAN))
    with pytest.raises(ValueError, match=cause):
        read_volume(tmp_path)


def test_the_frames_of_one_file_are_placed_or_refused(tmp_path):
    def group(**tags):
        items = Dataset()
        items.update(tags)
        return [items]

    def read(heights):
        shared = group(
            PlaneOrientationSequence=group(ImageOrientationPatient=[1, 0, 0, 0, 1, 0]),
            PixelMeasuresSequence=group(PixelSpacing=[0.5, 0.7]),
        )
        positions = [group(ImagePositionPatient=[1, 2, each]) for each in heights]
        frames = [group(PlanePositionSequence=each)[0] for each in positions]
        [tags] = group(
            SharedFunctionalGroupsSequence=shared, PerFrameFunctionalGroupsSequence=frames
        )
        tags.set_pixel_data(np.ones((4, 5, 6), "u2"), "MONOCHROME2", 16)
        save_dicom(tmp_path / "a.dcm", tags, uid.EnhancedMRImageStorage)
        return read_volume(tmp_path / "a.dcm")

    assert read([6, 4, 2, 0]).affine[2].tolist() == [0, 0, -2, 6]
    with pytest.raises(ValueError, match="out of order"):
        read([0, 4, 2, 6])
