"""What a dataset.json declares about its labels and channels."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpkern.data.subjects import plain_spelling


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
        word = plain_spelling(name)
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
        numbered = {_whole_number(key): name for key, name in entry.items()}
        entry = [numbered[key] for key in sorted(key for key in numbered if key is not None)]
    names = entry if isinstance(entry, list) else [entry]
    return tuple(unicodedata.normalize("NFKC", str(name)).strip() for name in names)


def _declared(path: Path, entry: object) -> Iterator[tuple[str, list[int]]]:
    """From {id: name}, nnU-Net's {name: id or ids}, or Learn2Reg's {modality: {id: name}}.

    In a list, the names stand in the order of their ids.
    """
    if isinstance(entry, list) and all(isinstance(name, str) for name in entry):
        entry = {str(label): name for label, name in enumerate(entry)}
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
