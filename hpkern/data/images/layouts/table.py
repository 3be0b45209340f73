"""Data sets whose images are the rows of a CSV file."""

from collections.abc import Sequence
from pathlib import Path

from hpkern.data.folders import first_few
from hpkern.data.images.record import Found, Record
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
_SUFFIXES = (".csv", ".tsv", ".txt")


def matches(data: Path, files: Sequence[Path]) -> bool:
    return not data.is_dir() and data.suffix.lower() in _SUFFIXES


def read(table: Path, _: Sequence[Path]) -> Found:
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
    return Found(records, [])


def _expanded(name: str) -> Path:
    """A file's own name may start with a tilde."""
    return Path(name).expanduser() if name.startswith("~/") else Path(name)
