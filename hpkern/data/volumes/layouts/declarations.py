"""What a dataset.json declares about its labels and channels."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def labels(path: Path, listing: dict[str, Any]) -> tuple[dict[int, str], int | None]:
    """The names of the labels by id, and the ignore label if there is one."""
    declared = list(_declared(path, listing.get("labels") or {}))
    if regions := [name for name, ids in declared if len(ids) != 1]:
        raise ValueError(
            f"{path} declares the nnU-Net regions {regions}, which are not supported. Declare "
            "each id of the label maps as a label of its own, and remove regions_class_order"
        )
    names, ignore_label = {}, None
    for name, (label,) in declared:
        word = name.strip().casefold()
        if label != 0 and word == "background":
            raise ValueError(f"{path} must give the background the id 0, got {label}")
        if label != 0 and word == "ignore":
            ignore_label = label
        else:
            names[label] = name
    return names, ignore_label


def channels(listing: dict[str, Any]) -> tuple[str, ...]:
    """The names of the channels in order, from nnU-Net's channel_names or the older modality."""
    entry = listing.get("channel_names") or listing.get("modality") or []
    if isinstance(entry, dict):
        entry = [entry[key] for key in sorted(entry, key=lambda key: _whole_number(key) or 0)]
    return tuple(map(str, entry if isinstance(entry, list) else [entry]))


def _declared(path: Path, entry: object) -> Iterator[tuple[str, list[int]]]:
    """From {id: name}, nnU-Net's {name: id or ids}, or Learn2Reg's {modality: {id: name}}."""
    if not isinstance(entry, dict):
        raise ValueError(f"{path}: 'labels' must pair names with ids, got {entry!r:.200}")
    for key, value in entry.items():
        if isinstance(value, dict):
            yield from _declared(path, value)
        elif isinstance(value, str) and (label := _whole_number(key)) is not None:
            yield value, [label]
        else:
            items = value if isinstance(value, list) else [value]
            ids = [label for label in map(_whole_number, items) if label is not None]
            if len(ids) < len(items):
                raise ValueError(f"{path}: the label {key!r} needs a whole number, got {value!r}")
            yield key, ids


def _whole_number(value: object) -> int | None:
    match = re.fullmatch(r"(\d+)(\.0*)?", str(value).strip())
    return int(match[1]) if match else None
