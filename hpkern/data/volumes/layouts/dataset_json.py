"""Data sets with a dataset.json: those of the Decathlon, Learn2Reg and nnU-Net."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpkern.data.folders import is_hidden, visible_entries
from hpkern.data.volumes.case import Case, VolumeSet
from hpkern.data.volumes.layouts import folders
from hpkern.data.volumes.layouts.names import case_names, listed_path, subject_in


def find(data: Path) -> list[Path]:
    """The JSON file itself, or those at the top of the folder."""
    if not data.is_dir():
        return [data] if data.suffix.lower() == ".json" else []
    return [each for each in visible_entries(data) if each.name.lower().endswith("dataset.json")]


def find_below(data: Path) -> list[Path]:
    """Those one level down, since an archive unpacks into a folder of its own."""
    return sorted(each for each in data.glob("*/*dataset.json") if not is_hidden(each))


def read(path: Path) -> VolumeSet:
    try:
        listing = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(listing, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(listing).__name__}")
    names = _label_names(listing.get("labels"))
    if "training" not in listing:  # nnU-Net names only the labels
        return replace(folders.read(path.parent), label_names=names)
    records = list(_records(path, listing, "training", ["image"]))
    pairs = {
        key: [
            (listed_path(path, pair["moving"]), listed_path(path, pair["fixed"]))
            for pair in _records(path, listing, key, ["moving", "fixed"])
        ]
        for key in ("training_paired_images", "registration_val")
    }
    # Learn2Reg's test labels are secret, so its validation pairs are what can be scored.
    tested = {image for pair in pairs["registration_val"] for image in pair}
    is_learn2reg = "registration_val" in listing or path.name.lower() != "dataset.json"
    files = [(listed_path(path, each["image"]), _labels_of(path, each)) for each in records]
    paired = [image for group in pairs.values() for pair in group for image in pair]
    listed = {image for image, _ in files}
    files += [(each, _twin_labels(each)) for each in dict.fromkeys(paired) if each not in listed]
    cases = []
    for (image, labels), name in zip(files, case_names([each for each, _ in files]), strict=True):
        numbered = re.fullmatch(r"(.+_\d{4})_\d{4}", name) if is_learn2reg else None
        cases.append(
            Case(name, numbered[1] if numbered else subject_in(name) or name, image, labels)
        )
    tested_subjects = {case.subject for case in cases if case.image in tested}
    cases = [
        replace(case, part="test") if case.subject in tested_subjects else case for case in cases
    ]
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
    return listed_path(path, str(record["label"])) if record.get("label") else None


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
