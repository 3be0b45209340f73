from pathlib import Path

import pytest

from hpkern.data.volumes.scans import find_scans, with_labels
from tests.data.volume_samples import centred, noise, save_series


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_a_folder_gives_neither_label_maps_nor_earlier_results(tmp_path):
    touch(tmp_path, "a.nii", "a_seg.nii", "b/t1.mhd", "b/t1.raw", "labels/c.nii", "out/a.nii")
    slices = save_series(tmp_path / "d", noise(centred((2, 2, 3))))
    for named in [tmp_path], [tmp_path, tmp_path / "a.nii", *slices]:
        found = find_scans(named, ["image"], tmp_path / "out")
        assert [case.name for case in found] == ["a", "t1", "d"]


def test_numbered_files_are_channels_only_for_a_network_that_takes_them(tmp_path):
    touch(tmp_path, "a_0000.nii", "a_0001.nii")
    assert [case.name for case in find_scans([tmp_path], ["T1"], Path())] == ["a_0000", "a_0001"]
    [case] = find_scans([tmp_path], ["T1", "T2"], Path())
    assert (case.name, case.more_channels) == ("a", (tmp_path / "a_0001.nii",))


def test_a_tables_columns_are_matched_to_the_channels_by_name(tmp_path):
    (tmp_path / "new.csv").write_text("FLAIR;t1;label\nb.nii;a.nii;c.nii")
    [case] = find_scans([tmp_path / "new.csv"], ["T1", "flair"], Path())
    assert [file.name for file in (*case.image_files, case.labels)] == ["a.nii", "b.nii", "c.nii"]
    with pytest.raises(ValueError, match="the network's names"):  # by position, FLAIR would be T1w
        find_scans([tmp_path / "new.csv"], ["T1w", "flair"], Path())


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("scans/#_0000.nii", "truth/#.nii.gz"),
        ("scans/volume-#.nii", "truth/segmentation-#.nii"),
        ("scans/#/t1.nii", "truth/#/t1.nii"),
        ("scans/#/t1.nii", "truth/#.nrrd"),
        ("scans/#/t1.nii", "scans/#/seg.nii"),
        ("scans/#.nii", "scans/#_mask.nii"),
    ],
)
def test_labels_are_found_by_name(tmp_path, image, labels):
    touch(tmp_path, *(each.replace("#", name) for each in (image, labels) for name in ("1", "11")))
    cases, folder = find_scans([tmp_path / "scans"], ["image"], Path()), tmp_path / labels[:5]
    pairs = {(case.image, case.labels) for case in with_labels(cases, folder)}
    assert pairs == {
        tuple(tmp_path / each.replace("#", name) for each in (image, labels))
        for name in ("1", "11")
    }
    (tmp_path / labels.replace("#", "1")).unlink()
    with pytest.raises(ValueError, match="does not hold one label map"):
        with_labels(cases, folder)
