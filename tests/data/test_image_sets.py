import shutil
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from hpkern.data.images import read_image, read_mask, resize_image
from hpkern.data.images.image_set import ImageSet, load_images
from hpkern.data.images.layouts import find_records

TWO_CLASSES = [f"{label}/{label}{number}.png" for label in "ab" for number in range(4)]


def draw(folder, *names):
    """A different picture for each name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(zlib.crc32(name.encode()))
        Image.fromarray(random.integers(0, 256, (12, 16, 3), dtype=np.uint8)).save(folder / name)
    return folder


def facts(data, *fields):
    return [tuple(getattr(each, field) for field in fields) for each in find_records(data).records]


def test_items_are_resized_uint8_images_with_their_class(tmp_path):
    images = load_images(draw(tmp_path, *TWO_CLASSES), 8, image_level=True)
    image, label = images.dataset([0, 5])[1]
    assert (images.classes, label, images.mask(5)) == (["a", "b"], 1, None)
    expected = resize_image(read_image(tmp_path / "b/b1.png"), 8)
    assert torch.equal(image, torch.from_numpy(expected).permute(2, 0, 1))


def test_16_bit_images_share_one_depth(tmp_path):
    """A dim image that was judged alone would become as bright as the others."""
    random = np.random.default_rng(0)
    draw(tmp_path, "a/eight.png")
    for name in TWO_CLASSES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        top = 1000 if name.startswith("a") else 4000
        Image.fromarray(random.integers(top - 50, top, (8, 8), "u2")).save(tmp_path / name)
    images = load_images(tmp_path, 8, image_level=True)
    levels = [round(images.image(index).float().mean().item(), -1) for index in (0, 5)]
    assert (levels, images.summary()["bits"]) == ([60, 250], 12)
    assert (
        read_image(tmp_path / "a/a0.png", images.bits) == images.image(0)[0, ..., None].numpy()
    ).all()
    assert (read_image(tmp_path / "a/eight.png", 12) == read_image(tmp_path / "a/eight.png")).all()
    with pytest.raises(ValueError, match="need 12 bits, and the other images were scaled from 10"):
        read_image(tmp_path / "b/b0.png", 10)


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_loader_workers_share_the_cache(tmp_path, start):
    images = load_images(draw(tmp_path, *TWO_CLASSES), 8, image_level=True)
    shutil.rmtree(tmp_path / "a")
    loader = torch.utils.data.DataLoader(
        images.dataset(range(8)), 8, num_workers=1, multiprocessing_context=start
    )
    ((batch, _),) = loader
    assert torch.equal(batch, torch.stack([images.image(index) for index in range(8)]))


def test_without_groups_the_flag_is_named(tmp_path):
    with pytest.raises(ValueError, match="--image-level"):
        load_images(draw(tmp_path, *TWO_CLASSES), 8)


def test_nested_folders_give_top_classes_or_subtypes(tmp_path):
    draw(tmp_path, "zip/set/a/x/1.png", "zip/set/a/y/1.PNG", "zip/set/b/z/1.jpg", "__MACOSX/1.png")
    assert load_images(tmp_path, 8, image_level=True).classes == ["a", "b"]
    assert load_images(tmp_path, 8, classes=3, image_level=True).classes == ["a/x", "a/y", "b/z"]
    with pytest.raises(ValueError, match=r"--classes must be 2 or 3 for .*, got 4"):
        load_images(tmp_path, 8, classes=4)


@pytest.mark.parametrize("mask", ["a/a0_Mask.png", "a/masks/a0.png"])
def test_masks_in_class_folders_are_not_taken_for_images(tmp_path, mask):
    assert len(facts(draw(tmp_path, *TWO_CLASSES, "b/lung_seg.png"), "name")) == 9
    with pytest.raises(ValueError, match=f"look like masks: .*{mask}"):
        find_records(draw(tmp_path, mask))


def test_a_patients_number_outranks_the_slide(tmp_path):
    table = draw(tmp_path, "~1.png") / "set.csv"
    table.write_text("path,label,slide,Patient No.\n~1.png,a,s,p")
    assert facts(table, "group") == [("p",)]


def split_folders(folder, *parts, pattern="{part}/{label}/{number}.png"):
    names = (
        pattern.format(part=part, label=label, number=number)
        for part in parts
        for label in "ab"
        for number in range(6)
    )
    return draw(folder, *names)


def folders_in(images, split):
    """For each part of the split, the parts that the data set gave its images."""
    return [{images.records[index].part for index in indices} for indices in split]


@pytest.mark.parametrize(
    "pattern", ["{part}/{label}/{number}.png", "x/{label}/{part}/{number}.png"]
)
@pytest.mark.parametrize(
    ("parts", "sources"),
    [
        (["Train", "val", "test_set"], ["train", "validation", "test"]),
        (["training", "Testing"], ["train", "train", "test"]),
        (["train", "valid"], ["train", "validation", "train"]),
    ],
)
def test_folders_keep_their_split(tmp_path, pattern, parts, sources):
    images = load_images(split_folders(tmp_path, *parts, pattern=pattern), 8, image_level=True)
    assert images.classes == ["a", "b"]
    [fold] = images.folds(5, seed=0)
    for split in [fold, *images.hold_outs(0.3, 2, seed=1)]:
        assert folders_in(images, split) == [{each} for each in sources]
        assert sorted(index for part in split for index in part) == list(range(len(images)))
    assert len(load_images(tmp_path, 8, image_level=True, resplit=True).folds(3, seed=0)) == 3


def test_a_given_split_does_not_leak(tmp_path):
    split_folders(tmp_path, "train", "test")
    shutil.copy(tmp_path / "test/a/0.png", tmp_path / "train/a/copy.png")
    images = load_images(tmp_path, 8, image_level=True)
    [split] = images.hold_outs(0.3, 1, seed=0)
    assert sum(map(len, split)) == len(images) - 1 and "train/a/copy.png" in images.notes[-1]
    rows = ["train/a/0.png,a,p,train", "train/b/0.png,b,q,", "test/a/0.png,a,P,Test"]
    (tmp_path / "set.csv").write_text("\n".join(["path,label,patient,split", *rows]))
    with pytest.raises(ValueError, match=r"more than one part: p\. Pass --resplit"):
        load_images(tmp_path / "set.csv", 8)
    with pytest.raises(ValueError, match="unlabelled must not lie beside"):
        find_records(draw(tmp_path, "unlabelled/1.png"))


def test_a_table_keeps_both_groups_and_patients_whole_and_names_other_columns(tmp_path):
    rows = ["1.png,a,x,p,60,arm", "2.png,b,y,P,60,leg", "3.png,b,z,q,70,arm"]
    table = draw(tmp_path, "1.png", "2.png", "3.png") / "set.csv"
    table.write_text("\n".join(["path,label,group,patient,Age,part", *rows]))
    assert facts(table, "group") == [("x",), ("x",), ("z",)]
    assert find_records(table).notes == ["Columns that are not used: 'Age', 'part'."]


def test_linked_folders_are_followed_once(tmp_path):
    draw(tmp_path, "set/a/1.png", "elsewhere/1.png")
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/a/again").symlink_to(tmp_path / "set/a")
    assert facts(tmp_path / "set", "name") == [("a/1.png",), ("b/1.png",)]


def test_a_table_gives_labels_groups_sites_and_masks(tmp_path):
    draw(tmp_path, "x/1.png", "x/2.png", "m.png")
    table = tmp_path / "set.CSV"
    table.write_text("File;Class;Patient;Centre;Mask\nx\\1.png;0;p1;A;m.png\nx/2.png;1;P1;B;\n")
    assert facts(table, "name", "label", "site", "mask") == [
        ("x/1.png", "0", "A", tmp_path / "m.png"),
        ("x/2.png", "1", "B", None),
    ]
    images = load_images(table, 8)
    assert images.groups == ["p1", "p1"]
    assert images.mask(0).all()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1.png,a,p\n3.png,b,q", r"line 3: no file .*3\.png"),
        ("1.png,a,p\n2.png,,q", r"line 3: 2\.png has no label"),
        ("1.png,a,p\n2.png,b,", r"which patient or slide 2\.png"),
        ("1.png,a,p\n2.png,A,q", "both 'A' and 'a'"),
        ("1.png,in situ,p\n2.png,InSitu.,q", "spells one class as both"),
        ("1.png,a,p\n2.png,a,q", "has 1: a"),
    ],
)
def test_bad_rows_are_named(tmp_path, rows, message):
    (draw(tmp_path, "1.png", "2.png") / "set.csv").write_text(f"path,label,group\n{rows}")
    with pytest.raises((ValueError, OSError), match=message):
        load_images(tmp_path / "set.csv", 8)


def test_glas_as_it_is_published(tmp_path):
    folder = draw(tmp_path / "Warwick QU", "train_1.bmp", "train_1_anno.bmp", "testA_1.bmp")
    (folder / "Grade.csv").write_bytes(
        b"name,patient ID, grade (GlaS), grade (Sirinukunwattana et al. 2015)\r"
        b"train_1,4, benign, healthy\rtestA_1,7, malignant, poorly differentiated"
    )
    expected = [("benign", "4", folder / "train_1_anno.bmp"), ("malignant", "7", None)]
    for data in (tmp_path, folder, folder / "Grade.csv"):
        assert facts(data, "label", "group", "mask") == expected


def test_breakhis_as_it_is_published(tmp_path):
    draw(
        tmp_path / "histology_slides/breast",
        "benign/SOB/adenosis/SOB_B_A_14-22549AB/40X/SOB_B_A-14-22549AB-40-001.png",
        "benign/SOB/fibroadenoma/SOB_B_F_14-22549G/100X/SOB_B_F-14-22549G-100-001.png",
        "malignant/SOB/ductal_carcinoma/SOB_M_DC_14-13412/40X/SOB_M_DC-14-13412-40-001.png",
    )
    assert facts(tmp_path, "label", "group", "magnification") == [
        ("benign", "14-22549", "40x"),
        ("benign", "14-22549", "100x"),
        ("malignant", "14-13412", "40x"),
    ]
    subtypes = load_images(tmp_path, 8, classes=3)
    assert subtypes.classes == ["adenosis", "fibroadenoma"]
    assert "14-13412" in subtypes.notes[0]


def test_kather_as_it_is_published(tmp_path):
    draw(
        tmp_path,
        "tiles_5000/01_TUMOR/1A_CRC-Prim-HE-07_022.tif_Row_1_Col_151.tif",
        "tiles_5000/02_STROMA/2B_CRC-Prim-HE-03.tif_Row_451_Col_1.tif",
        "larger_images_10/CRC-Prim-HE-01_APPLICATION.tif",
    )
    assert facts(tmp_path, "label", "group") == [("01_TUMOR", "07"), ("02_STROMA", "03")]
    with pytest.raises(ValueError, match=r"mine\.png lies among Kather"):
        find_records(
            draw(tmp_path, "tiles_5000/01_TUMOR/3_CRC-Prim-HE-01_Row_1_Col_1.tif", "mine.png")
        )


def test_images_and_masks_without_labels(tmp_path):
    draw(tmp_path, "images/TCGA-18-5592-01Z.png", "masks/TCGA-18-5592-01Z_mask.bmp")
    (record,) = find_records(tmp_path).records
    assert (record.group, record.site, record.mask.suffix) == ("TCGA-18-5592", "18", ".bmp")
    Image.new("L", (5, 7)).save(record.mask)
    with pytest.raises(ValueError, match=r"_mask\.bmp is 5×7, but its image is 16×12"):
        ImageSet([record], 8, image_level=False)


@pytest.mark.parametrize(
    ("name", "mode", "value"),
    [("ids.png", "L", 1), ("ids.tif", "I;16", 300), ("red.png", "RGB", "red"), ("m.jpg", "L", 255)],
)
def test_masks_as_people_save_them(tmp_path, name, mode, value):
    mask = Image.new(mode, (20, 20))
    mask.paste(Image.new(mode, (9, 5), value), (3, 2))
    mask.save(tmp_path / name)
    expected = np.zeros((20, 20), dtype=bool)
    expected[2:7, 3:12] = True
    assert np.array_equal(read_mask(tmp_path / name), expected)


def test_duplicates_never_straddle_a_split(tmp_path):
    draw(tmp_path, *TWO_CLASSES)
    Image.open(tmp_path / "a/a0.png").save(tmp_path / "b/copy.bmp")
    images = load_images(tmp_path, 8, image_level=True)
    assert "different labels" in images.notes[0]
    for seed in range(5):
        for split in images.folds(3, seed):
            assert all((0 in part) == (8 in part) for part in split)


def test_a_duplicate_joins_two_patients_and_a_lone_class_is_reported(tmp_path):
    draw(tmp_path, *TWO_CLASSES)
    rows = ["a/a0.png,a,p", "a/a0.png,a,q", "a/a1.png,a,q", "b/b0.png,b,r", "b/b1.png,b,s"]
    (tmp_path / "set.csv").write_text("\n".join(["path,label,group", *rows]))
    images = load_images(tmp_path / "set.csv", 8)
    assert (images.groups, images.untested) == (list("ppprs"), ["a"])
    assert "left out of the test metrics" in images.summary()["notes"][-1]


def test_the_description_changes_with_the_pixels(tmp_path):
    def description():
        images = load_images(tmp_path, 8, image_level=True)
        return images.describe(images.folds(2, 0))

    draw(tmp_path, *TWO_CLASSES)
    before = description()
    assert description() == before
    Image.new("RGB", (16, 12)).save(tmp_path / "a/a0.png")
    assert description() != before


def test_every_unreadable_image_is_named(tmp_path):
    draw(tmp_path, *TWO_CLASSES)
    (tmp_path / "a/a1.png").write_bytes((tmp_path / "a/a1.png").read_bytes()[:200])
    (tmp_path / "b/gone.png").symlink_to(tmp_path / "nowhere")
    with pytest.raises(ValueError, match=r"a1\.png.*\n.*gone\.png"):
        load_images(tmp_path, 8, image_level=True)


def test_an_empty_class_and_a_loose_image_are_named(tmp_path):
    (draw(tmp_path, *TWO_CLASSES) / "c").mkdir()
    with pytest.raises(ValueError, match="the class 'c' is empty"):
        find_records(tmp_path)
    with pytest.raises(ValueError, match=r"in none: .*loose\.png"):
        find_records(draw(tmp_path, "loose.png"))


@pytest.mark.parametrize(
    ("name", "images", "classes", "groups", "masks"),
    [
        ("glas", 124, 2, 12, 124),
        ("breakhis", 31, 2, 19, 0),
        ("kather2016", 600, 8, 8, 0),
        ("kvasir_classes", 38, 3, 0, 0),
        ("monuseg", 33, 0, 33, 33),
    ],
)
def test_public_sets(real_data, name, images, classes, groups, masks):
    found = facts(real_data / name, "path", "label", "group", "mask")
    distinct = [len(set(column) - {None}) for column in zip(*found, strict=True)]
    assert distinct == [images, classes, groups, masks]
