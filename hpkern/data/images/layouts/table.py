"""Data sets whose images are the rows of a CSV file."""

from collections.abc import Sequence
from pathlib import Path

from hpkern.data import subjects
from hpkern.data.folders import first_few, listed_path
from hpkern.data.images.record import Found, Record
from hpkern.data.tables import Row, Table, read_table

COLUMNS = {
    "path": ("image path", "file path", "file", "file name", "image file", "image", "image name"),
    "label": ("class", "class name", "diagnosis", "category", "target"),
    "group": ("group id", *subjects.SUBJECT_HEADINGS),
    "person": subjects.PERSON_HEADINGS,
    "split": subjects.SPLIT_HEADINGS,
    "site": ("site id", "centre", "center", "hospital", "lab"),
    "mask": ("mask path", "mask file", "segmentation", "annotation"),
}
_SUFFIXES = (".csv", ".tsv", ".txt")


def matches(data: Path, files: Sequence[Path]) -> bool:
    return not data.is_dir() and data.suffix.lower() in _SUFFIXES


def read(table: Path, _: Sequence[Path]) -> Found:
    records, missing = [], []
    rows = read_table(table, COLUMNS, required=["path"])
    has_split = any(subjects.part_named(row.get("split", "")) for row in rows)
    if not has_split:  # such a column may number folds, or name a part of the body
        rows.positions.pop("split", None)
    for row, group in zip(rows, _groups(rows), strict=True):
        files = {
            column: listed_path(table, row[column])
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
                group=group or None,
                site=row.get("site") or None,
                mask=files.get("mask"),
                part=_part(row) if has_split else None,
            )
        )
    if missing:
        raise FileNotFoundError(first_few(missing, "\n"))
    return Found(records, list(rows.notes("group")))


def _groups(rows: Table) -> list[str]:
    """Where a table has both, groups that hold the same person are one."""
    groups = [row.get("group", "") for row in rows]
    if rows.positions.get("person") in (None, rows.positions.get("group")):
        return groups
    people = (row["group"] and subjects.plain_spelling(row["person"]) for row in rows)
    return subjects.merged(groups, subjects.repeats(people))


def _part(row: Row) -> str | None:
    split = row.get("split", "")
    part = subjects.part_named(split)
    if split and not part:
        raise ValueError(f"{row.place}: the split must be train, validation or test, got {split!r}")
    return part
