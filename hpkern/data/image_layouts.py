"""Finding the images of a data set, with their labels, groups and masks. No image is opened."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hpkern.data.folders import files_below, first_few, visible_entries
from hpkern.data.image_records import (
    BREAKHIS_NAME,
    BREAKHIS_SUBTYPES,
    KATHER_NAME,
    Record,
    with_facts_from_name,
)
from hpkern.data.images import SUFFIXES, is_image
from hpkern.data.tables import read_table

COLUMNS = {
    "path": ("image path", "file path", "file", "file name", "image file", "image", "image name"),
    "label": ("class", "class name", "diagnosis", "category", "target"),
    "group": (
        *("group id", "patient", "patient id", "patient number", "patient no"),
        *("subject", "subject id", "case", "case id", "animal", "animal id", "slide", "slide id"),
    ),
    "site": ("site id", "centre", "center", "hospital", "lab"),
    "mask": ("mask path", "mask file", "segmentation", "annotation"),
}
_GLAS_TABLE = "grade.csv"
_GLAS_COLUMNS = {"name": (), "patient ID": (), "grade (GlaS)": ()}
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_PARTITIONS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_MASK_ENDING = re.compile(r"[-_](anno|mask|seg|segmentation)$", re.IGNORECASE)
_KATHER_LARGE_IMAGE = re.compile(r"CRC-Prim-HE-\d\d_APPLICATION", re.IGNORECASE)


class Found(NamedTuple):
    records: list[Record]
    notes: list[str]
    """What a user should know about how the data were read."""


def find_records(data: Path) -> Found:
    """Read a table of paths, a public set (GlaS, BreakHis, Kather 2016) or class folders.

    Class folders may stand in `images/`, beside `masks/`. Images in no class folder have no label.
    """
    if data.is_dir():
        records, notes = _from_folder(data)
    elif not data.exists():
        raise FileNotFoundError(f"there is no folder or file {data}")
    elif data.name.casefold() == _GLAS_TABLE:
        records, notes = _glas(data)
    elif data.suffix.lower() in _TABLE_SUFFIXES:
        records, notes = _from_table(data), []
    else:
        raise ValueError(f"expected a folder of images or a CSV file, got {data}")
    return Found([with_facts_from_name(record) for record in records], notes)


def _from_table(table: Path) -> list[Record]:
    records, missing = [], []
    for row in read_table(table, COLUMNS, required=["path"]):
        files = {
            column: table.parent / _expanded(row[column].replace("\\", "/"))
            for column in ("path", "mask")
            if row.get(column)
        }
        missing += [f"{row.place}: no file {file}" for file in files.values() if not file.is_file()]
        if row.get("label") == "":
            raise ValueError(f"{row.place}: {row['path']} has no label")
        records.append(
            Record(
                files["path"],
                name=row["path"].replace("\\", "/"),
                label=row.get("label"),
                group=row.get("group") or None,
                site=row.get("site") or None,
                mask=files.get("mask"),
            )
        )
    if missing:
        raise FileNotFoundError(first_few(missing, "\n"))
    return records


def _expanded(name: str) -> Path:
    """A file's own name may start with a tilde."""
    return Path(name).expanduser() if name.startswith("~/") else Path(name)


def _from_folder(folder: Path) -> Found:
    files = list(files_below(folder))
    if tables := [file for file in files if file.name.casefold() == _GLAS_TABLE]:
        return _glas(min(tables, key=lambda table: len(table.parts)))
    images = [file for file in files if is_image(file)]
    if not images:
        raise ValueError(f"the folder {folder} holds no file that ends in one of {SUFFIXES}")
    if _mostly_named(BREAKHIS_NAME, images):
        return _breakhis(images, folder)
    if _mostly_named(KATHER_NAME, images):
        return _kather(images, folder)
    return _class_folders(folder)


def _glas(table: Path) -> Found:
    folder = table.parent
    rows = read_table(table, _GLAS_COLUMNS, required=_GLAS_COLUMNS)
    files, notes = _one_copy_each(filter(is_image, files_below(folder)), folder)
    by_stem = {file.stem.casefold(): file for file in files}
    if missing := [row["name"] for row in rows if row["name"].casefold() not in by_stem]:
        raise FileNotFoundError(
            f"{table} lists images that are not in {folder}: {first_few(missing)}"
        )
    records = []
    for row in rows:
        stem = row["name"].casefold()
        image, mask = by_stem[stem], by_stem.get(f"{stem}_anno")
        label, patient = row["grade (GlaS)"], row["patient ID"]
        records.append(Record(image, _name(image, folder), label, group=patient, mask=mask))
    listed = {file for record in records for file in (record.path, record.mask)}
    if unlisted := [_name(file, folder) for file in files if file not in listed]:
        notes.append(f"Left out, as {table.name} does not list them: {first_few(unlisted)}.")
    return Found(records, notes)


def _breakhis(images: Sequence[Path], folder: Path) -> Found:
    records = []
    for image in images:
        match = _matched(BREAKHIS_NAME, image, "BreakHis")
        label = "benign" if match["kind"].upper() == "B" else "malignant"
        subtype = BREAKHIS_SUBTYPES[match["subtype"].upper()]
        records.append(Record(image, _name(image, folder), label, subtype))
    return Found(records, [])


def _kather(images: Sequence[Path], folder: Path) -> Found:
    tiles = [image for image in images if not _KATHER_LARGE_IMAGE.search(image.name)]
    for tile in tiles:
        _matched(KATHER_NAME, tile, "Kather 2016")
    tiles, notes = _one_copy_each(tiles, folder)
    for parent in {tile.parent.parent for tile in tiles if tile.parent != folder}:
        _require_images(_subfolders(parent))
    records = [
        Record(tile, _name(tile, folder), None if tile.parent == folder else tile.parent.name)
        for tile in tiles
    ]
    return Found(records, notes)


def _class_folders(folder: Path) -> Found:
    root = _unwrapped(folder)
    partitions, notes = _subfolders(root), []
    if partitions and {each.name.casefold() for each in partitions} <= _PARTITIONS:
        names = first_few([each.name for each in partitions])
        notes.append(f"The folders {names} are pooled and split anew.")
        _refuse_loose_images(root)
    else:
        partitions = [root]
    records: list[Record] = []
    others: list[str] = []
    for partition in partitions:
        named = {each.name.casefold(): each for each in _subfolders(partition)}
        paired = "images" in named and named.keys() <= {"images", "masks"}
        classes = named["images"] if paired else partition
        files = list(files_below(classes))
        others += [_name(file, folder) for file in files if not is_image(file)]
        found = _labelled_by_folder(list(filter(is_image, files)), classes, folder)
        if "masks" in named and not paired:
            raise ValueError(f"{named['masks']} is no class; put the classes in {partition}/images")
        records += _with_masks(found, classes, named["masks"]) if "masks" in named else found
    if others:
        notes.append(f"Left out, as they are not images: {first_few(others)}.")
    return Found(records, notes)


def _labelled_by_folder(images: Sequence[Path], classes: Path, folder: Path) -> list[Record]:
    if subfolders := _subfolders(classes):
        _refuse_loose_images(classes)
        _require_images(subfolders)
    _refuse_masks(images, classes)
    records = []
    for image in images:
        parts = image.relative_to(classes).parts[:-1]
        label, subtype = (parts[0], "/".join(parts[:2])) if parts else (None, None)
        records.append(Record(image, _name(image, folder), label, subtype))
    return records


def _with_masks(records: Sequence[Record], images: Path, folder: Path) -> list[Record]:
    """A mask has its image's name, perhaps with `_mask` or the like, and any image suffix."""
    by_place: dict[tuple[Path, str], Path] = {}
    for mask in filter(is_image, files_below(folder)):
        place, stem = mask.parent.relative_to(folder), mask.stem.casefold()
        by_place.setdefault((place, _MASK_ENDING.sub("", stem)), mask)
        by_place[place, stem] = mask
    owners: dict[Path, Path] = {}
    masked = []
    for record in records:
        place, stem = record.path.parent.relative_to(images), record.path.stem.casefold()
        own = by_place.get((place, stem)) or by_place.get((Path(), stem))
        if own and (other := owners.setdefault(own, record.path)) != record.path:
            raise ValueError(f"the mask {own} fits both {other} and {record.path}")
        masked.append(replace(record, mask=own))
    if not owners:
        raise ValueError(f"no file in {folder} has the name of an image in {images}")
    return masked


def _one_copy_each(images: Iterable[Path], folder: Path) -> tuple[list[Path], list[str]]:
    """Of files that share a stem, as conversions do, keep the one in the fullest top folder."""
    tops = {image: image.relative_to(folder).parts[:-1][:1] for image in images}
    sizes = Counter(tops.values())
    kept: dict[str, Path] = {}
    for image in sorted(tops, key=lambda image: -sizes[tops[image]]):
        kept.setdefault(image.stem.casefold(), image)
    copies = [_name(image, folder) for image in tops if kept[image.stem.casefold()] != image]
    notes = [f"Left out, as second copies: {first_few(copies)}."] if copies else []
    return sorted(kept.values()), notes


def _mostly_named(pattern: re.Pattern[str], images: Sequence[Path]) -> bool:
    return 2 * sum(bool(pattern.search(image.name)) for image in images) > len(images)


def _matched(pattern: re.Pattern[str], image: Path, set_name: str) -> re.Match[str]:
    if not (match := pattern.search(image.name)):
        raise ValueError(
            f"{image} lies among {set_name} images but is not named like them; "
            "move it away, or list the images in a CSV file"
        )
    return match


def _unwrapped(folder: Path) -> Path:
    """Archives often unpack into a folder that holds just one folder of folders."""
    inner = _subfolders(folder)
    wraps = len(inner) == 1 and _subfolders(inner[0]) and not _loose_images(folder)
    return _unwrapped(inner[0]) if wraps else folder


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in visible_entries(folder) if entry.is_dir()]


def _loose_images(folder: Path) -> list[Path]:
    return [entry for entry in visible_entries(folder) if is_image(entry) and not entry.is_dir()]


def _refuse_loose_images(folder: Path) -> None:
    if loose := _loose_images(folder):
        raise ValueError(f"these images lie beside the class folders, in none: {first_few(loose)}")


def _refuse_masks(images: Sequence[Path], classes: Path) -> None:
    """Some public sets keep them in the class folders, where they would be trained on as images."""
    stems = {(image.parent, image.stem.casefold()) for image in images}

    def is_mask(image: Path) -> bool:
        stem, endings = _MASK_ENDING.subn("", image.stem.casefold())
        folders = [name.casefold() for name in image.relative_to(classes).parts[1:-1]]
        return "masks" in folders or (endings > 0 and (image.parent, stem) in stems)

    if masks := list(filter(is_mask, images)):
        raise ValueError(
            f"these files among the images look like masks: {first_few(masks)}. Keep the two "
            "in the folders images/ and masks/, or give a CSV file with the columns path and mask"
        )


def _require_images(classes: Iterable[Path]) -> None:
    for each in classes:
        if not any(map(is_image, files_below(each))):
            raise ValueError(
                f"the class {each.name!r} is empty: no file in {each} ends in one of {SUFFIXES}"
            )


def _name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix()
