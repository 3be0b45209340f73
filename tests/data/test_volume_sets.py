import json
import pickle
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpkern.data import subjects
from hpkern.data.images.image_set import load_images
from hpkern.data.volumes import (
    Volume,
    check_volumes,
    find_volumes,
    read_volume,
    split_volumes,
    write_volume,
)
from tests.data.test_image_sets import draw
from tests.data.volume_samples import affine, save, save_series

IMAGE = np.arange(120, dtype=np.float32).reshape(4, 5, 6)


def make(root, *names):
    for name in names:
        is_labels = "seg" in Path(name).name or "label" in Path(name).parent.name
        save(root / name, IMAGE % 3 if is_labels else IMAGE + zlib.crc32(name.encode()) % 2**20)


def checked(path, need_labels=True):
    found = find_volumes(path)
    check_volumes(found, need_labels, allow_channels=True)
    return found


def decathlon(root, numbers):
    records = [
        {kind: f"./{kind}sTr/hippocampus_{number:03}.nii.gz" for kind in ("image", "label")}
        for number in numbers
    ]
    make(root, *(name for record in records for name in record.values()))
    listing = {"labels": {"0": "background", "1": "Tête", "2": "Tail"}, "training": records}
    (root / "dataset.json").write_text(json.dumps(listing))
    return listing


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_decathlon(tmp_path, encoding):
    text = json.dumps(decathlon(tmp_path, [1, 2, 4, 5]), ensure_ascii=False, indent=1)
    (tmp_path / "dataset.json").write_text(text, encoding, newline="\r\n")
    for junk in ("._dataset.json", "imagesTr/._hippocampus_001.nii.gz"):
        (tmp_path / junk).write_bytes(b"\0\5\26\7")
    found = find_volumes(tmp_path)
    assert [case.subject[-7:] for case in found.cases] == ["001+002"] * 2 + ["003+004", "005+006"]
    assert found.label_names[1] == "Tête"
    survey = check_volumes(found, need_labels=True)
    assert (survey.label_ids, survey.spacing) == ((1, 2), (1, 1, 1))
    assert survey.shapes((2, 1, 0.5)) == [(2, 5, 12)] * 4
    (tmp_path / "dataset.json").unlink()
    make(tmp_path, "imagesTs/hippocampus_009.nii.gz")
    assert checked(tmp_path).cases == found.cases


def test_learn2reg_holds_out_its_validation_pairs(tmp_path):
    def name(kind, case, modality):
        return f"./{kind}sTr/Task_{case:04}_{modality:04}.nii.gz"

    training = {
        modality: [{k: name(k, case, modality) for k in ("image", "label")} for case in range(5)]
        for modality in range(2)
    }
    make(tmp_path, *(p for each in training.values() for record in each for p in record.values()))
    pair = {"fixed": name("image", 3, 0), "moving": name("image", 4, 0)}
    listing = {
        "training": training,
        "registration_val": [pair],
        "labels": {"0": {"1": "liver", "2": "spleen"}},
    }
    listing["modality"] = {"0": "MR", "1": "CT"}
    (tmp_path / "Task_dataset.json").write_text(json.dumps(listing))
    found = checked(tmp_path)
    split = split_volumes(found, seed=0)
    assert sorted(case.subject for case in split["test"]) == ["Task_0003"] * 2 + ["Task_0004"] * 2
    [(moving, fixed)] = found.pairs
    assert {moving, fixed} <= set(split["test"])
    assert (moving.name, fixed.name) == ("Task_0004_0000", "Task_0003_0000")
    assert found.label_names == {1: "liver", 2: "spleen"}


def test_a_set_is_found_in_the_folder_it_was_unpacked_into(tmp_path):
    decathlon(tmp_path / "Task04", [1, 3])
    assert checked(tmp_path).label_names[2] == "Tail"
    decathlon(tmp_path / "Task05", [1, 3])
    with pytest.raises(ValueError, match=r"several lists.*Task04.*Task05"):
        find_volumes(tmp_path)


def test_nnunet(tmp_path):
    make(tmp_path, "imagesTr/a_1_0000.nii", "imagesTr/a_11_0000.nii")
    make(tmp_path, "labelsTr/a_1.nii", "labelsTr/a_11.nii")
    (tmp_path / "dataset.json").write_text('{"labels": {"background": 0, "liver": 1, "tumour": 2}}')
    found = checked(tmp_path)
    assert [case.labels.name for case in found.cases] == ["a_11.nii", "a_1.nii"]
    assert found.label_names[1] == "liver"


@pytest.mark.parametrize("name", ["patient{}_frame{}", "BraTS-GLI-0000{}-00{}", "UW_Case-{}_day{}"])
def test_scans_whose_names_number_one_person_stay_together(tmp_path, name):
    stems = [name.format(person, scan) for person in (1, 2, 11) for scan in (0, 1)]
    make(tmp_path, *(f"{kind}Tr/{stem}.nii" for kind in ("images", "labels") for stem in stems))
    found = find_volumes(tmp_path)
    parts = sorted(sorted(case.name for case in part) for part in split_volumes(found, 0).values())
    assert parts == sorted([stems[:2], stems[2:4], stems[4:]])
    assert f"{stems[1]} with {stems[0]}" in found.notes[0]


def nnunet(root, channels=("T1", "CT"), **listing):
    for case in "abc":
        make(root, f"labelsTr/{case}.nii", *(f"imagesTr/{case}_{n:04}.nii" for n in range(2)))
    listing = {"channel_names": dict(enumerate(channels)), **listing}
    (root / "dataset.json").write_text(json.dumps(listing))
    return root


@pytest.mark.parametrize(
    "listing",
    [
        {},
        {
            "training": [
                {"image": f"./imagesTr/{n}.nii", "label": f"labelsTr/{n}.nii"} for n in "abc"
            ]
        },
        {
            "dataset": {
                n: {
                    "images": [f"imagesTr/{n}_000{c}.nii" for c in "01"],
                    "label": f"labelsTr/{n}.nii",
                }
                for n in "abc"
            }
        },
    ],
)
def test_nnunets_numbered_files_are_channels(tmp_path, listing):
    found = checked(nnunet(tmp_path, **listing))
    assert (len(found.cases), found.channel_names, found.skipped) == (3, ("T1", "CT"), ())
    files = [read_volume(tmp_path / f"imagesTr/b_000{n}.nii").values for n in "01"]
    assert torch.equal(found.cases[1].read()[0].values, torch.stack(files))
    with pytest.raises(ValueError, match="2 channels, but only one is taken"):
        check_volumes(found, need_labels=True)
    (tmp_path / "imagesTr/c_0000.nii").unlink()
    with pytest.raises(ValueError, match=r"c(_000.)?\.nii"):
        checked(tmp_path)


def test_the_ignore_label_is_no_label(tmp_path):
    found = find_volumes(nnunet(tmp_path, labels={"liver": [1], "Ignore": "2", "cyst": 3}))
    survey = check_volumes(found, True, allow_channels=True)
    assert (found.ignore_label, survey.label_ids) == (2, (1,))
    assert "left out: cyst" in survey.notes[0]


@pytest.mark.parametrize(
    ("listing", "cause"),
    [
        ({"labels": {"background": 0, "liver": 1}}, "undeclared labels: 2"),
        ({"labels": {"whole": [1, 2], "core": 2}}, r"regions \['whole'\]"),
        ({"labels": {"background": 1, "liver": 2}}, "background the id 0"),
        ({"labels": {"liver": "one"}}, "'liver' needs a whole number"),
        ({"channels": ["T1", "T2", "CT"]}, "2 channels, but the set names"),
        ({"channels": ["T1"]}, "2 channels, but the set names"),
    ],
)
def test_the_files_must_be_as_declared(tmp_path, listing, cause):
    with pytest.raises(ValueError, match=cause):
        checked(nnunet(tmp_path, **listing))


def test_the_lists_of_a_json_file_are_the_split(tmp_path):
    listing = decathlon(tmp_path, range(1, 12, 2))
    *training, tested = records = listing["training"]
    records[0]["Patient ID"] = 7
    listing |= {"training": training, "validation": [records[1], records[2]["image"]]}
    listing["test"] = [tested, "./imagesTs/unlabelled.nii.gz"]
    (tmp_path / "dataset.json").write_text(json.dumps(listing))
    split = split_volumes(checked(tmp_path), seed=0)
    numbers = [[int(case.name[-3:]) for case in part] for part in split.values()]
    assert numbers == [[1, 7, 9], [3, 5], [11]] and split["train"][0].subject == "7"


@pytest.mark.parametrize(
    ("image", "labels"),
    [("images/#", "labels/#.nrrd"), ("#/dicom", "#/seg.mha"), ("#", "#/liver_mask.nii")],
)
def test_a_dicom_series_is_a_case(tmp_path, image, labels):
    for number, name in enumerate(["anna", "ben"]):
        scan = Volume(torch.from_numpy(IMAGE + number), np.eye(4))
        save_series(tmp_path / image.replace("#", name), scan)
        (path := tmp_path / labels.replace("#", name)).parent.mkdir(exist_ok=True)
        write_volume(path, scan.with_values(scan.values.byte() % 3))
    found = checked(tmp_path)
    assert [case.subject for case in found.cases] == ["anna", "ben"] and not found.skipped


def test_files_without_an_orientation_do_not_mix_with_others(tmp_path):
    np.save(tmp_path / "a.npy", IMAGE)
    assert "no orientation" in check_volumes(find_volumes(tmp_path), False).notes[0]
    make(tmp_path, "b.nii")
    with pytest.raises(ValueError, match=r"a\.npy records no orientation, but .*b\.nii does"):
        checked(tmp_path, need_labels=False)


def test_twin_folders_keep_their_own_test_cases(tmp_path):
    cases = [f"Tr/{n}" for n in "abcd"] + [f"Ts/{n}" for n in "efg"] + ["Va/h"]
    make(tmp_path, *(f"{kind}{case}.nii" for case in cases for kind in ("images", "labels")))
    split = split_volumes(checked(tmp_path), seed=0)
    assert ["".join(case.name for case in part) for part in split.values()] == ["abcd", "h", "efg"]


def test_a_copied_scan_is_not_two_subjects(tmp_path):
    make(tmp_path, "a.nii", "b.nii")
    (tmp_path / "c.nii").symlink_to(tmp_path / "a.nii")
    with pytest.raises(ValueError, match=r"a\.nii and .*c\.nii hold the same voxels"):
        checked(tmp_path, need_labels=False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"training": [', "not valid JSON"),
        ("[]", "JSON object"),
        ('{"training": ["a.nii"]}', "needs a path for 'image', got 'a.nii'"),
        ('{"training": []}', "no cases"),
    ],
)
def test_bad_json(tmp_path, text, cause):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(ValueError, match=rf"dataset\.json.*{cause}"):
        find_volumes(tmp_path)


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    make(tmp_path, *(f"{folder}/{name}.nii" for folder in "abcd" for name in ("t1", "seg")))
    lines = [
        "Patient ID;Image;Mask;Split",
        r"007;a\t1.nii;a\seg.nii;Training",
        f"007;{tmp_path}/b/t1.nii;b/seg.nii;",
        "7;c/t1.nii;c/seg.nii;TEST",
        "mean;d/t1.nii;;atlas",
    ]
    (tmp_path / "Cases.CSV").write_text("\r\n".join(lines), "utf-8-sig")
    (tmp_path / "ages.csv").write_text("id,age\n7,60")
    found = checked(tmp_path)
    assert [(case.name, case.subject, case.part) for case in found.cases] == [
        ("a", "007", "train"),
        ("b", "007", None),
        ("c", "7", "test"),
    ]
    assert found.atlas.name == "d"


def table(folder, *lines):
    (folder / "cases.csv").write_text("\n".join(lines), "utf-8")
    return folder / "cases.csv"


@given(st.sampled_from(subjects.SUBJECT_HEADINGS), st.sampled_from(["P1\u200b", "p 1", "Ｐ1."]))
def test_both_tables_find_the_same_subjects(tmp_path, heading, spelling):
    draw(tmp_path, "a.png", "b.png")
    rows = [f"{heading.title()},image,label", "P1,a.png,x", f"{spelling},b.png,y"]
    assert load_images(table(tmp_path, *rows), 2).groups == ["P1", "P1"]
    found = find_volumes(table(tmp_path, *(row.replace(".png", ".nii") for row in rows)))
    assert [case.subject for case in found.cases] == ["P1", "P1"]


def test_a_table_must_say_whose_scans_it_lists(tmp_path):
    path = table(tmp_path, "id,image,who", "1,a.nii,anna", "2,b.nii,anna")
    with pytest.raises(ValueError, match=r"--one-row-per-subject.*not used: 'id', 'who'"):
        find_volumes(path)
    assert [case.subject for case in find_volumes(path, True).cases] == ["a", "b"]
    assert find_volumes(table(tmp_path, "image", "sub-1_T1w.nii")).cases[0].subject == "sub-1"


@pytest.mark.parametrize("headings", [("image", "Image 2"), ("T1ce", "flair_path"), ("ct", "path")])
def test_columns_of_a_table_are_channels(tmp_path, headings):
    header = f"subject,{','.join(headings)},label,scan date,rater2_seg"
    found = find_volumes(table(tmp_path, header, f"anna,a.nii,b.mha,c.nii,{'long ' * 99},d.nii"))
    assert [file.name for file in found.cases[0].image_files] == ["a.nii", "b.mha"]
    assert found.channel_names == headings
    assert found.notes == ("Columns that are not used: 'scan date', 'rater2_seg'.",)


def test_an_unknown_column_of_volumes_is_not_guessed_at(tmp_path):
    with pytest.raises(ValueError, match="volumes under 'tumour'"):
        find_volumes(table(tmp_path, "subject,image,tumour", "anna,a.nii,b.nii"))
    with pytest.raises(ValueError, match="line 3: cell 3 is empty"):
        find_volumes(table(tmp_path, "subject,t1,t2", "anna,a.nii,b.nii", "ben,c.nii,"))


def test_the_faults_of_a_table(tmp_path):
    make(tmp_path, "a.nii", "b.nii", "c.nii")
    rows = ["image,subject,split", "a.nii,x,train", "b.nii,X,test", "c.nii,,later", "./a.nii,y,"]
    (tmp_path / "cases.csv").write_text("\n".join(rows))
    with pytest.raises(ValueError) as caught:
        checked(tmp_path / "cases.csv", need_labels=False)
    for cause in ("line 4: the cell for 'subject'", "'later'", "a.nii is listed 2", "subject x is"):
        assert cause in str(caught.value)


def test_the_thesis_pickles(tmp_path):
    contents = {
        **{
            f"{name}.pkl": (IMAGE - number, IMAGE % 3)
            for number, name in enumerate(("atlas", "Train/s1", "Train/s2", "Val/s3"))
        },
        "Test/p_0438_0439.pkl": (IMAGE, IMAGE + 1, IMAGE % 2, IMAGE % 4),
    }
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(pickle.dumps(content))
    found = checked(tmp_path)
    subjects = {part: [c.subject for c in cases] for part, cases in split_volumes(found, 0).items()}
    assert subjects == {"train": ["s1", "s2"], "validation": ["s3"], "test": ["p_0438", "p_0439"]}
    [pair] = found.pairs
    tops = [[each.values.max() for each in case.read()] for case in (*pair, found.atlas)]
    assert tops == [[119, 1], [120, 3], [119, 2]]
    with pytest.raises(ValueError, match="holds 4 arrays"):
        read_volume(pair[0].image)


@pytest.mark.parametrize(
    ("patterns", "subjects"),
    [
        (["S#/S#.nii", "S#/S#_seg.nii"], ["S1", "S2"]),
        (["S#/t1.nii.gz", "S#/segmentation.nii"], ["S1", "S2"]),
        (["S#/a/t1.nii", "S#/a/seg.nii", "S#/b/t1.nii", "S#/b/seg.nii"], ["S1", "S1", "S2", "S2"]),
        (["S#/aligned_norm.nii", "S#/aligned_seg35.nii", "S#/aligned_seg4.nii"], ["S1", "S2"]),
        (["all/S#.nii", "all/S#_seg.nii"], ["S1", "S2"]),
        (["data/S#/t1.nii", "data/S#/seg.nii"], ["S1", "S2"]),
        (["data/images/S#.nii", "data/labels/S#.nii.gz"], ["S1", "S2"]),
        (["volume-#.nii", "segmentation-#.nii"], ["volume-1", "volume-2"]),
        (["img/img000#.nii", "label/label000#.nii"], ["img0001", "img0002"]),
        (["sub-1_ses-#_T1w.nii", "sub-1_ses-#_dseg.nii"], ["sub-1", "sub-1"]),
    ],
)
def test_folders(tmp_path, patterns, subjects):
    make(tmp_path, *(each.replace("#", number) for each in patterns for number in "12"))
    cases = checked(tmp_path).cases
    assert [case.subject for case in cases] == subjects
    assert len({case.name for case in cases}) == len({case.labels for case in cases}) == len(cases)
    for case in cases:
        paths = (str(each.relative_to(tmp_path)) for each in (case.image, case.labels))
        assert len({"2" in each for each in paths}) == 1


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a/t1.nii", "a/t2.nii", "a/seg.nii"], r"seg\.nii could belong to any of"),
        (["a/t1.nii", "a/seg4.nii", "a/seg35.nii"], "two label maps"),
        (["a.nii", "b.nii", "a_seg.nii", "b_seg.nii", "c_seg.nii"], r"c_seg\.nii have no image"),
        (["images/a.nii", "labels/b.nii"], r"b\.nii have no image"),
        (["a.nii", "b.nii"], "no image has labels"),
        ([], "no cases"),
    ],
)
def test_folders_are_not_guessed_at(tmp_path, names, cause):
    make(tmp_path, *names)
    with pytest.raises(ValueError, match=cause):
        checked(tmp_path)


def test_all_bad_files_are_reported_together(tmp_path):
    listing = decathlon(tmp_path, range(1, 9))
    image, labels = (
        [tmp_path / each[key] for each in listing["training"]] for key in ("image", "label")
    )
    image[0].write_bytes(image[0].read_bytes()[:-30])
    labels[1].unlink()
    save(labels[2], IMAGE % 3, affine(spacing=(1, 1, 2)))
    save(labels[3], IMAGE[1:] % 3)
    save(image[4], IMAGE * 0)
    save(labels[4], IMAGE / 7)
    del listing["training"][5]["label"]
    (tmp_path / "dataset.json").write_text(json.dumps(listing))
    with pytest.raises(ValueError) as caught:
        checked(tmp_path, need_labels=False)
    expected = [
        (image[0], "truncated"),
        (labels[1], "no such file"),
        (labels[2], "different grids: 4×5×6 voxels of 1×1×2 mm"),
        (labels[3], "different grids: 3×5×6"),
        (image[4], "blank"),
        (labels[4], "whole numbers"),
        (image[5], "no labels"),
    ]
    for line, (path, cause) in zip(str(caught.value).splitlines()[1:], expected, strict=True):
        assert str(path) in line and cause in line


@pytest.mark.parametrize(
    ("name", "cases", "labels", "spacing"),
    [
        ("msd_hippocampus", 195, 2, (1, 1, 1)),
        pytest.param("ibsr18", 11, 3, (0.9375, 1.5, 0.9375), marks=pytest.mark.slow),
        ("oasis", 2, 35, (1, 1, 1)),
        ("voxelmorph_npz", 1, 45, (1, 1, 1)),
    ],
)
def test_real_sets(real_data, name, cases, labels, spacing):
    survey = check_volumes(find_volumes(real_data / name), need_labels=True)
    assert (len(survey.grids), len(survey.label_ids), survey.spacing) == (cases, labels, spacing)
