import gzip
import os
import pickle

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from hpkern.data.volumes import read_channels, read_labels, read_volume, write_volume
from hpkern.data.volumes.formats import pickles
from tests.data.volume_samples import affine, grids, noise, save

pytestmark = pytest.mark.filterwarnings("ignore:.*records no orientation")

VALUES = np.arange(120).reshape(4, 5, 6).astype(np.float32)


@given(
    grid=grids(),
    name=st.sampled_from(["a.nii", "A.NII.GZ", "a.nii.GZ", "é 1.2.mgz", "a.mgh", "a.npz", "a.mha"]),
)
def test_what_is_written_reads_back(tmp_path, grid, name):
    image = noise(grid)
    write_volume(tmp_path / name, image)
    assert torch.equal(read_volume(tmp_path / name).values, image.values)
    assert read_volume(tmp_path / name).grid.matches(grid)
    for top in (200, 70_000):
        labels = image.with_values((image.values * top).long())
        write_volume(tmp_path / name, labels)
        assert torch.equal(read_labels(tmp_path / name).values.long(), labels.values)


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image, nib.Nifti1Pair])
def test_scaled_big_endian_files_with_a_spare_axis(tmp_path, kind):
    image = kind(VALUES[..., None].astype(">i2"), np.eye(4), kind.header_class(endianness=">"))
    image.header.set_slope_inter(0.5, -1024)
    path = tmp_path / f"a{kind.valid_exts[0]}"
    image.to_filename(path)
    assert np.array_equal(read_volume(path).values, VALUES / 2 - 1024)


def test_results_are_placed_like_their_source_and_not_scaled_like_it(tmp_path):
    source = nib.Nifti1Image(VALUES.astype(np.int16), None)
    source.header.set_sform(affine((0, 30, 0), (200, 200, 300)), "mni")
    source.header.set_qform(affine((5, 0, 0), (-200, 200, 300), (1, 2, 3)), "scanner")
    source.header.set_xyzt_units("micron")
    source.header.set_slope_inter(3, 7)
    source.to_filename(tmp_path / "source.nii")
    image = read_volume(tmp_path / "source.nii")
    assert image.grid.spacing == pytest.approx((0.2, 0.2, 0.3))
    write_volume(tmp_path / "result.nii", image.with_values((image.values > 100).long()))
    result = nib.load(tmp_path / "result.nii")
    assert np.array_equal(result.dataobj, 3 * VALUES + 7 > 100)
    for form in ("get_qform", "get_sform"):
        np.testing.assert_equal(*(getattr(each.header, form)(True) for each in (result, source)))


@pytest.mark.parametrize(("offset", "filled"), [(5, 0), (-1000, -1000)])
def test_nan_is_background(tmp_path, offset, filled):
    values = np.where(VALUES == 119, np.nan, VALUES + offset)
    assert read_volume(save(tmp_path / "a.nii", values)).values[-1, -1, -1] == filled


@pytest.mark.parametrize(
    ("read", "values", "cause"),
    [
        (read_volume, np.stack([VALUES] * 2, -1), "got 2 in the 4D shape 4×5×6×2"),
        (read_volume, VALUES.astype(np.complex64), "real number"),
        (read_volume, np.zeros((4, 5, 6), [(each, "u1") for each in "RGB"]), "real number"),
        (read_volume, np.where(VALUES == 3, np.inf, VALUES), "1 of its values are infinite"),
        (read_volume, VALUES * np.nan, "all its values are NaN"),
        (read_labels, VALUES / 2, "whole numbers, got 0.5"),
        (read_labels, VALUES * np.nan, "whole numbers, got nan"),
        (read_labels, VALUES - 1, "got -1 to 118"),
    ],
)
def test_unusable_values_are_refused(tmp_path, read, values, cause):
    with pytest.raises(ValueError, match=rf"bad\.nii: .*{cause}"):
        read(save(tmp_path / "bad.nii", values))


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".mgz", ".npz", ".npy", ".pkl"])
@given(share=st.floats(0, 0.9))
def test_truncated_files_are_refused_by_name(tmp_path, suffix, share):
    path = tmp_path / f"cut{suffix}"
    values = np.random.default_rng(0).random((8, 8, 8), np.float32)
    if suffix == ".pkl":
        path.write_bytes(pickle.dumps((values,)))
    elif suffix in (".npz", ".npy"):
        (np.savez if suffix == ".npz" else np.save)(path, values)
    else:
        write_volume(path, read_volume(save(tmp_path / "whole.nii", values)))
    assert np.array_equal(read_volume(path).values, values)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=rf"cut{suffix}: .*(truncated|empty)"):
        read_volume(path)


def test_a_file_that_ends_early_says_what_it_lacks(tmp_path):
    path = save(tmp_path / "a.nii", np.ones((4, 5, 40), np.float32))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"truncated.*Expected 3200 bytes"):
        read_volume(path)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mgz"])
def test_a_written_file_does_not_hold_its_name(tmp_path, suffix):
    image = read_volume(save(tmp_path / "a.nii"))
    paths = [tmp_path / f"{name}{suffix}" for name in ("Smith", "Jones")]
    for path in paths:
        write_volume(path, image)
    assert paths[0].read_bytes() == paths[1].read_bytes()


def test_a_changed_byte_is_noticed(tmp_path):
    plain = save(tmp_path / "a.nii", np.zeros((40, 40, 40), np.float32)).read_bytes()
    stored = bytearray(gzip.compress(plain, compresslevel=0))
    stored[5000] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(stored)
    with pytest.raises(ValueError, match=r"damaged \(CRC"):
        read_volume(tmp_path / "a.nii.gz")


def test_the_size_limit_needs_only_the_header(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    (tmp_path / "huge.nii").write_bytes(header.binaryblock + bytes(4))
    with (tmp_path / "huge.npy").open("wb") as file:
        layout = {"descr": "<f4", "fortran_order": False, "shape": (2000, 2000, 2000)}
        np.lib.format.write_array_header_1_0(file, layout)
    for name in ("huge.nii", "huge.npy"):
        with pytest.raises(ValueError, match="2000×2000×2000 voxels are past the limit"):
            read_volume(tmp_path / name)


def test_other_files_are_refused_with_the_cause(tmp_path):
    nib.AnalyzeImage(VALUES, np.eye(4)).to_filename(tmp_path / "old.hdr")
    nib.Nifti1Pair(VALUES, np.eye(4)).to_filename(tmp_path / "half.hdr")
    (tmp_path / "half.img").unlink()
    flat = nib.Nifti1Image(VALUES, None)
    flat.header.set_sform(np.diag([1, 1, 0, 1]))
    flat.to_filename(tmp_path / "flat.nii")
    for name in ("a.dcm", "a.png", "text.nii", "text.mgh", "text.npz", "old.Nii"):
        (tmp_path / name).write_text("Not found " * 99)
    causes = {
        "old.hdr": "no orientation",
        "half.hdr": r"half\.img is missing",
        "flat.nii": "affine",
        "old.Nii": "capitals",
        "a.dcm": "DICOM",
        "a.png": r"\.nii\.gz",
        "text.nii": "NIfTI",
        "text.mgh": "header",
        "text.npz": "damaged",
        "absent.nii": "no such file",
        "": "no DICOM image",
    }
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
            read_volume(tmp_path / name)


@given(
    array=arrays.arrays(
        st.sampled_from(["u1", ">i2", "<f4", "f8", "?"]),
        arrays.array_shapes(min_dims=3, max_dims=3),
    ),
    axes=st.permutations(range(3)),
    protocol=st.integers(0, 5),
)
def test_pickled_arrays_load_as_numpy_loads_them(tmp_path, array, axes, protocol):
    content = (array.transpose(axes), array[::2], array)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, protocol))
    np.testing.assert_equal(pickles.read_pickle(tmp_path / "a.pkl"), list(content))


def test_pickles_run_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    contents = {
        "mkdir": (VALUES, MakesFolder()),
        "object": (np.array([MakesFolder()]),),
        "got dict": {"image": VALUES},
        "torch": (torch.zeros(2, 2, 2),),
    }
    for cause, content in contents.items():
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(content))
        with pytest.raises(ValueError, match=rf"a\.pkl: .*{cause}"):
            read_volume(tmp_path / "a.pkl")
    np.savez(tmp_path / "a.npz", vol=np.array([MakesFolder()]))
    with pytest.raises(ValueError, match="got object"):
        read_volume(tmp_path / "a.npz")
    assert not (tmp_path / "made").exists()


def test_archives_give_images_labels_and_an_affine(tmp_path):
    np.savez(tmp_path / "a.npz", seg=VALUES % 3, vol=VALUES[None], affine=affine(spacing=(1, 2, 3)))
    assert np.array_equal(read_volume(tmp_path / "a.npz").values, VALUES)
    assert np.array_equal(read_labels(tmp_path / "a.npz").values, VALUES % 3)
    assert read_volume(tmp_path / "a.npz").grid.spacing == (1, 2, 3)


def test_real_awkward_files(real_data):
    refused = {
        **dict.fromkeys(["made_analyze75.hdr", "made_analyze75.img"], "no orientation"),
        **dict.fromkeys(["example4d.nii.gz", "example_nifti2.nii.gz"], "4D"),
        **dict.fromkeys(["functional.nii", "test.mgz"], "4D"),
    }
    for path in (real_data / "awkward/volumes").iterdir():
        if path.name in refused:
            with pytest.raises(ValueError, match=f"{path.name}: .*{refused[path.name]}"):
                read_volume(path)
        elif path.suffix == ".dcm":
            expected = nib.load(path.with_name("made_ct_hu_offset.nii")).get_fdata()
            assert np.array_equal(read_volume(path).values, expected)
        else:
            image, expected = read_volume(path), nib.load(path)
            assert np.allclose(image.values, np.nan_to_num(expected.get_fdata(dtype="f4")))
            assert np.array_equal(image.affine, expected.affine)


def test_channels_come_from_a_fourth_axis_and_from_several_files(tmp_path):
    pair = save(tmp_path / "pair.nii", np.stack([VALUES, -VALUES], -1))
    flipped = save(
        tmp_path / "flipped.nii", 2 * VALUES[::-1], affine((0, 0, 0), (-1, 1, 1), (3, 0, 0))
    )
    assert np.array_equal(read_channels([pair, flipped]).values, [VALUES, -VALUES, 2 * VALUES])
    with pytest.raises(ValueError, match=r"far\.nii and .*pair\.nii are on different grids"):
        read_channels([pair, save(tmp_path / "far.nii", VALUES, affine(origin=(0, 0, 1)))])
    with pytest.raises(ValueError, match="got 65; is it a time series"):
        read_channels([save(tmp_path / "bold.nii", np.ones((2, 2, 2, 65), np.uint8))])
    np.save(tmp_path / "bare.npy", np.stack([VALUES] * 2))
    with pytest.raises(ValueError, match="which axis holds the channels"):
        read_channels([tmp_path / "bare.npy"])


def test_a_file_without_an_orientation_says_so_and_passes_none_on(tmp_path):
    nib.Nifti1Image(VALUES, None).to_filename(tmp_path / "a.nii")
    np.save(tmp_path / "a.npy", VALUES)
    mgh = bytearray(nib.MGHImage(VALUES, np.eye(4)).to_bytes())
    mgh[28:30] = bytes(2)
    (tmp_path / "a.mgh").write_bytes(mgh)
    for name in "a.nii", "a.npy", "a.mgh":
        with pytest.warns(UserWarning, match=f"{name} records no orientation"):
            image = read_volume(tmp_path / name)
        for result in "b.nii", "b.npz", "b.npy":
            write_volume(tmp_path / result, image.with_values(image.values.byte()))
            assert not read_labels(tmp_path / result).grid.is_oriented
            labels = read_labels(tmp_path / result, image=(name, image.grid))
            assert np.array_equal(labels.values, VALUES)


def test_only_the_thesis_pickles_are_oriented_by_their_shape(tmp_path):
    values = np.zeros((160, 192, 224), np.uint8)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps((values,)))
    np.savez(tmp_path / "a.npz", vol=values)
    assert nib.aff2axcodes(read_labels(tmp_path / "a.pkl").affine) == tuple("LIA")
    assert not read_labels(tmp_path / "a.npz").grid.is_oriented
