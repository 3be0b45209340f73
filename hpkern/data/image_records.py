"""What is known about an image file before it is opened, and what public sets' names tell."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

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


@dataclass(frozen=True, slots=True)
class Record:
    path: Path
    name: str
    """The path below the data's folder, or as a table gives it."""
    label: str | None = None
    subtype: str | None = None
    """A finer label: the BreakHis subtype, or the folder within the class's folder."""
    group: str | None = None
    site: str | None = None
    mask: Path | None = None
    magnification: str | None = None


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
