"""Data sets that list their cases: a CSV file, or the JSON of the Decathlon or Learn2Reg."""

import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpkern.data import tables
from hpkern.data.volume_cases import Case, VolumeSet, case_names, part_named, subject_in
from hpkern.data.volume_folders import from_folder

_COLUMNS = {
    "image": ("images", "image path", "image file", "img", "volume", "scan", "path", "file"),
    "label": ("labels", "label path", "label file", "seg", "segmentation", "mask", "mask path"),
    "subject": (
        *("subject id", "subj", "patient", "patient id", "pid", "participant", "participant id"),
        *("case", "case id", "id"),
    ),
    "split": ("part", "set"),
}


def from_table(path: Path) -> VolumeSet:
    rows = tables.read_table(path, _COLUMNS, required=["image"])
    images = [_beside(path, row["image"]) for row in rows]
    cases, problems = [], []
    spellings: dict[str, str] = {}
    for row, image, name in zip(rows, images, case_names(images), strict=True):
        if row.get("subject") == "":
            problems.append(f"{row.place}: the cell for 'subject' is empty")
        split = row.get("split", "")
        part = "atlas" if split.casefold() == "atlas" else part_named(split)
        if split and not part:
            problems.append(
                f"{row.place}: the split must be train, validation, test or atlas, got {split!r}"
            )
        labels = _beside(path, row["label"]) if row.get("label") else None
        subject = row.get("subject") or subject_in(name) or name
        # Typed two ways, one person could otherwise be both trained and tested on.
        plain = " ".join(unicodedata.normalize("NFKC", subject).casefold().split())
        subject = spellings.setdefault(plain, subject)
        cases.append(Case(name, subject, image, labels, part))
    atlases = [case for case in cases if case.part == "atlas"]
    if len(atlases) > 1:
        problems.append(f"{path} may name one atlas, got {[case.name for case in atlases]}")
    others = tuple(case for case in cases if case.part != "atlas")
    return VolumeSet(path, others, atlas=next(iter(atlases), None), problems=tuple(problems))


def from_json(path: Path) -> VolumeSet:
    try:
        listing = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(listing, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(listing).__name__}")
    names = _label_names(listing.get("labels"))
    if "training" not in listing:  # nnU-Net names only the labels
        return replace(from_folder(path.parent), label_names=names)
    records = list(_records(path, listing, "training", ["image"]))
    pairs = {
        key: [
            (_beside(path, pair["moving"]), _beside(path, pair["fixed"]))
            for pair in _records(path, listing, key, ["moving", "fixed"])
        ]
        for key in ("training_paired_images", "registration_val")
    }
    # Learn2Reg's test labels are secret, so its validation pairs are what can be scored.
    tested = {image for pair in pairs["registration_val"] for image in pair}
    is_learn2reg = "registration_val" in listing or path.name.lower() != "dataset.json"
    files = [(_beside(path, each["image"]), _labels_of(path, each)) for each in records]
    paired = [image for group in pairs.values() for pair in group for image in pair]
    listed = {image for image, _ in files}
    files += [(each, _twin_labels(each)) for each in dict.fromkeys(paired) if each not in listed]
    cases = []
    for (image, labels), name in zip(files, case_names([each for each, _ in files]), strict=True):
        numbered = re.fullmatch(r"(.+_\d{4})_\d{4}", name) if is_learn2reg else None
        cases.append(
            Case(name, numbered[1] if numbered else subject_in(name) or name, image, labels)
        )
    held = {case.subject for case in cases if case.image in tested}
    cases = [replace(case, part="test") if case.subject in held else case for case in cases]
    by_image = {case.image: case for case in cases}
    official = tuple((by_image[a], by_image[b]) for group in pairs.values() for a, b in group)
    return VolumeSet(path, tuple(cases), names, official)


def _records(path: Path, listing: dict, key: str, needed: list[str]) -> Iterator[dict[str, Any]]:
    """Learn2Reg's tasks with several modalities keep one list for each."""
    entry = listing.get(key) or []
    for records in entry.values() if isinstance(entry, dict) else [entry]:
        for record in records if isinstance(records, list) else [records]:
            fields = record if isinstance(record, dict) else {}
            if not all(fields.get(name) and isinstance(fields[name], str) for name in needed):
                raise ValueError(
                    f"{path}: each record of {key!r} needs a path for "
                    f"{' and '.join(map(repr, needed))}, got {record!r:.200}"
                )
            yield fields


def _labels_of(path: Path, record: dict[str, Any]) -> Path | None:
    return _beside(path, str(record["label"])) if record.get("label") else None


def _twin_labels(image: Path) -> Path | None:
    labels = image.parent.with_name(image.parent.name.replace("images", "labels")) / image.name
    return labels if labels != image and labels.exists() else None


def _label_names(entry: Any) -> dict[int, str]:
    """From {id: name}, nnU-Net's {name: id}, or Learn2Reg's {modality: {id: name}}."""
    names: dict[int, str] = {}
    for key, value in entry.items() if isinstance(entry, dict) else ():
        if isinstance(value, dict):
            names |= _label_names(value)
        elif key.isdecimal():
            names[int(key)] = str(value)
        elif str(value).isdecimal():
            names[int(value)] = key
    return names


def _beside(listing: Path, text: str) -> Path:
    return listing.parent / Path(text.strip().replace("\\", "/")).expanduser()
