"""Public data sets as they unpack, and what their file names say about patients and sites."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from hpkern.data.folders import files_below, first_few
from hpkern.data.images.files import is_image
from hpkern.data.images.layouts.class_folders import require_images, subfolders_of
from hpkern.data.images.record import Found, Record, relative_name
from hpkern.data.tables import read_table

GLAS_TABLE = "grade.csv"
_GLAS_COLUMNS = {"name": (), "patient ID": (), "grade (GlaS)": ()}
BREAKHIS_SUBTYPES = {
    "A": "adenosis",
    "F": "fibroadenoma",
    "PT": "phyllodes_tumor",
    "TA": "tubular_adenoma",
    "DC": "ductal_carcinoma",
    "LC": "lobular_carcinoma",
    "MC": "mucinous_carcinoma",
    "PC": "papillary_carcinoma",
}
# Letters after the case number tell one patient's slides apart.
BREAKHIS_NAME = re.compile(
    rf"SOB_(?P<kind>[BM])_(?P<subtype>{'|'.join(BREAKHIS_SUBTYPES)})"
    r"[-_](?P<patient>\d+-\d+)[A-Z]*-(?P<magnification>\d+)-\d+",
    re.IGNORECASE,
)
KATHER_NAME = re.compile(r"CRC-Prim-HE-(?P<slide>\d\d).*_Row_\d+_Col_\d+", re.IGNORECASE)
_TCGA_NAME = re.compile(r"TCGA-(?P<site>[A-Z\d]{2})-[A-Z\d]{4}", re.IGNORECASE)
_KATHER_LARGE_IMAGE = re.compile(r"CRC-Prim-HE-\d\d_APPLICATION", re.IGNORECASE)


def with_facts_from_name(record: Record) -> Record:
    """Fill in the group, site and magnification that a BreakHis, Kather or TCGA name gives."""
    if match := BREAKHIS_NAME.search(record.path.name):
        group = record.group or match["patient"]
        return replace(record, group=group, magnification=f"{match['magnification']}x")
    if match := KATHER_NAME.search(record.path.name):
        return replace(record, group=record.group or match["slide"])
    if match := _TCGA_NAME.search(record.path.name):
        group, site = record.group or match[0].upper(), record.site or match["site"].upper()
        return replace(record, group=group, site=site)
    return record


def is_glas(data: Path, files: Sequence[Path]) -> bool:
    return any(file.name.casefold() == GLAS_TABLE for file in files)


def read_glas(data: Path, files: Sequence[Path]) -> Found:
    tables = (file for file in files if file.name.casefold() == GLAS_TABLE)
    table = min(tables, key=lambda each: len(each.parts))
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
        records.append(Record(image, relative_name(image, folder), label, group=patient, mask=mask))
    listed = {file for record in records for file in (record.path, record.mask)}
    if unlisted := [relative_name(file, folder) for file in files if file not in listed]:
        notes.append(f"Left out, as {table.name} does not list them: {first_few(unlisted)}.")
    return Found(records, notes)


def is_breakhis(data: Path, files: Sequence[Path]) -> bool:
    return data.is_dir() and _mostly_named(BREAKHIS_NAME, files)


def read_breakhis(folder: Path, files: Sequence[Path]) -> Found:
    records = []
    for image in filter(is_image, files):
        match = _matched(BREAKHIS_NAME, image, "BreakHis")
        label = "benign" if match["kind"].upper() == "B" else "malignant"
        subtype = BREAKHIS_SUBTYPES[match["subtype"].upper()]
        records.append(Record(image, relative_name(image, folder), label, subtype))
    return Found(records, [])


def is_kather(data: Path, files: Sequence[Path]) -> bool:
    return data.is_dir() and _mostly_named(KATHER_NAME, files)


def read_kather(folder: Path, files: Sequence[Path]) -> Found:
    images = filter(is_image, files)
    tiles = [image for image in images if not _KATHER_LARGE_IMAGE.search(image.name)]
    for tile in tiles:
        _matched(KATHER_NAME, tile, "Kather 2016")
    tiles, notes = _one_copy_each(tiles, folder)
    for parent in {tile.parent.parent for tile in tiles if tile.parent != folder}:
        require_images(subfolders_of(parent))
    records = [
        Record(
            tile, relative_name(tile, folder), None if tile.parent == folder else tile.parent.name
        )
        for tile in tiles
    ]
    return Found(records, notes)


def _one_copy_each(images: Iterable[Path], folder: Path) -> tuple[list[Path], list[str]]:
    """Of files that share a stem, as conversions do, keep the one in the fullest top folder."""
    tops = {image: image.relative_to(folder).parts[:-1][:1] for image in images}
    sizes = Counter(tops.values())
    kept: dict[str, Path] = {}
    for image in sorted(tops, key=lambda image: -sizes[tops[image]]):
        kept.setdefault(image.stem.casefold(), image)
    copies = [
        relative_name(image, folder) for image in tops if kept[image.stem.casefold()] != image
    ]
    notes = [f"Left out, as second copies: {first_few(copies)}."] if copies else []
    return sorted(kept.values()), notes


def _mostly_named(pattern: re.Pattern[str], files: Sequence[Path]) -> bool:
    images = list(filter(is_image, files))
    return 2 * sum(bool(pattern.search(image.name)) for image in images) > len(images)


def _matched(pattern: re.Pattern[str], image: Path, set_name: str) -> re.Match[str]:
    if not (match := pattern.search(image.name)):
        raise ValueError(
            f"{image} lies among {set_name} images but is not named like them; "
            "move it away, or list the images in a CSV file"
        )
    return match
