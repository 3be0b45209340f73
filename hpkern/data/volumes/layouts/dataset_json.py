"""Data sets with a dataset.json: those of the Decathlon, MONAI, Learn2Reg and nnU-Net."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hpkern.data import subjects, tables
from hpkern.data.folders import is_hidden, listed_path, visible_entries
from hpkern.data.volumes.case import Case, VolumeSet
from hpkern.data.volumes.formats import stem_of
from hpkern.data.volumes.layouts import declarations, folders
from hpkern.data.volumes.layouts.names import case_names, subject_in

_HELD_OUT_LISTS = {"validation": "validation", "test": "test", "testing": "test"}
_PAIR_LISTS = ("training_paired_images", "registration_val")


class _Entry(NamedTuple):
    images: tuple[Path, ...]
    labels: Path | None
    subject: str | None = None
    part: str | None = None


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
    listing = {key.strip().lower(): value for key, value in listing.items()}
    if isinstance(by_name := listing.get("dataset"), dict):  # nnU-Net's optional list of files
        listing.setdefault("training", list(by_name.values()))
    label_names, ignore_label = declarations.labels(path, listing)
    channel_names = declarations.channels(listing)
    found = _listed_cases(path, listing) if "training" in listing else folders.read(path.parent)
    # Learn2Reg's modalities are not channels: each scan is a case of its own.
    if len(channel_names) > 1 and _is_learn2reg(listing):
        channel_names = ()
    return replace(
        found, label_names=label_names, ignore_label=ignore_label, channel_names=channel_names
    )


def _listed_cases(path: Path, listing: dict) -> VolumeSet:
    pairs = {
        key: [
            (listed_path(path, pair["moving"]), listed_path(path, pair["fixed"]))
            for pair in _records(path, listing, key, ["moving", "fixed"])
        ]
        for key in _PAIR_LISTS
    }
    entries = _entries(path, listing)
    listed = {entry.images[0] for entry in entries}
    paired = dict.fromkeys(image for group in pairs.values() for pair in group for image in pair)
    entries += [_Entry((each,), _twin_labels(each)) for each in paired if each not in listed]
    numbers_scans = _is_learn2reg(listing) or path.name.lower() != "dataset.json"
    cases = []
    for entry, name in zip(entries, case_names([each.images[0] for each in entries]), strict=True):
        numbered = re.fullmatch(r"(.+_\d{4})_\d{4}", name) if numbers_scans else None
        subject = entry.subject or (numbered[1] if numbered else subject_in(name) or name)
        image, more = entry.images[0], entry.images[1:]
        cases.append(Case(name, subject, image, entry.labels, entry.part, more_channels=more))
    # Learn2Reg's test labels are secret, so its validation pairs are what can be scored.
    tested = {image for pair in pairs["registration_val"] for image in pair}
    tested_subjects = {case.subject for case in cases if case.image in tested}
    cases = [
        replace(case, part="test") if case.subject in tested_subjects else case for case in cases
    ]
    by_image = {case.image: case for case in cases}
    official = tuple((by_image[a], by_image[b]) for group in pairs.values() for a, b in group)
    return VolumeSet(path, tuple(map(_with_numbered_channels, cases)), pairs=official)


def _entries(path: Path, listing: dict) -> list[_Entry]:
    """A case that is listed both for training and in a held-out list is held out."""
    training = [_entry(path, each) for each in _records(path, listing, "training", ["image"])]
    held_out = []
    for key, part in _HELD_OUT_LISTS.items():
        for record in _items(listing, key):
            # A challenge lists its test images without labels, often as bare names.
            if isinstance(record, dict) and record.get("label"):
                held_out.append(_entry(path, _checked(path, key, record, ["image"]), part))
            elif part == "validation":
                named = record.get("image") if isinstance(record, dict) else record
                first = _entry(path, _checked(path, key, {"image": named}, ["image"])).images
                held_out += [each._replace(part=part) for each in training if each.images == first]
    taken = {entry.images for entry in held_out}
    return [entry for entry in training if entry.images not in taken] + held_out


def _entry(path: Path, record: dict[str, Any], part: str | None = None) -> _Entry:
    images = tuple(listed_path(path, each) for each in _as_list(record["image"]))
    labels = listed_path(path, str(record["label"])) if record.get("label") else None
    column = tables.positions_in(list(record), {"subject": subjects.PERSON_HEADINGS}).get("subject")
    subject = None if column is None else list(record.values())[column]
    return _Entry(images, labels, None if subject is None else str(subject), part)


def _with_numbered_channels(case: Case) -> Case:
    """nnU-Net 1 lists a.nii.gz, and means a_0000.nii.gz, a_0001.nii.gz and so on."""
    stem = stem_of(case.image)
    first = case.image.with_name(f"{stem}_0000{case.image.name.removeprefix(stem)}")
    if case.image.exists() or not first.exists():
        return case
    return replace(case, image=first, more_channels=folders.later_channels(first))


def _records(path: Path, listing: dict, key: str, needed: list[str]) -> Iterator[dict[str, Any]]:
    return (_checked(path, key, record, needed) for record in _items(listing, key))


def _items(listing: dict, key: str) -> Iterator[object]:
    """Learn2Reg's tasks with several modalities keep one list for each."""
    entry = listing.get(key) or []
    for records in entry.values() if isinstance(entry, dict) else [entry]:
        yield from _as_list(records)


def _checked(path: Path, key: str, record: object, needed: list[str]) -> dict[str, Any]:
    fields = dict(record) if isinstance(record, dict) else {}
    fields.setdefault("image", fields.get("images"))
    for name in needed:
        files = _as_list(fields.get(name)) if name == "image" else [fields.get(name)]
        if not files or not all(each and isinstance(each, str) for each in files):
            raise ValueError(
                f"{path}: each record of {key!r} needs a path for "
                f"{' and '.join(map(repr, needed))}, got {record!r:.200}"
            )
    return fields


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_learn2reg(listing: dict) -> bool:
    by_modality = isinstance(listing.get("training"), dict)
    return by_modality or any(key in listing for key in _PAIR_LISTS)


def _twin_labels(image: Path) -> Path | None:
    labels = image.parent.parent / image.parent.name.replace("images", "labels") / image.name
    return labels if labels != image and labels.exists() else None
