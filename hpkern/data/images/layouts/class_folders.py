"""Data sets with a folder for each class, which may stand in images/, beside masks/."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from hpkern.data.folders import files_below, first_few, visible_entries
from hpkern.data.images.files import SUFFIXES, is_image
from hpkern.data.images.record import Found, Record, relative_name
from hpkern.data.subjects import part_named

_MASK_ENDING = re.compile(r"[-_](anno|mask|seg|segmentation)$", re.IGNORECASE)


def matches(data: Path, files: Sequence[Path]) -> bool:
    return data.is_dir() and any(map(is_image, files))


def read(folder: Path, files: Sequence[Path]) -> Found:
    """Images that lie in no class folder get no label."""
    root = _unwrapped(folder)
    partitions = [each for each in subfolders_of(root) if part_named(each.name)]
    others = [each for each in subfolders_of(root) if each not in partitions]
    if len(partitions) > 1 and others:
        raise ValueError(
            f"{first_few(others)} must not lie beside the folders of the split, "
            f"{first_few([each.name for each in partitions])}; move it into one, or away"
        )
    if partitions and not others:
        _refuse_loose_images(root)
    else:
        partitions = [root]
    records: list[Record] = []
    for partition in partitions:
        named = {each.name.casefold(): each for each in subfolders_of(partition)}
        paired = "images" in named and named.keys() <= {"images", "masks"}
        classes = named["images"] if paired else partition
        images = [file for file in files if is_image(file) and file.is_relative_to(classes)]
        found = _labelled_by_folder(images, classes, folder)
        if "masks" in named and not paired:
            raise ValueError(f"{named['masks']} is no class; put the classes in {partition}/images")
        records += _with_masks(found, classes, named["masks"]) if "masks" in named else found
    return Found(records, [])


def _labelled_by_folder(images: Sequence[Path], classes: Path, folder: Path) -> list[Record]:
    if subfolders := subfolders_of(classes):
        _refuse_loose_images(classes)
        require_images(subfolders)
    _refuse_masks(images, classes)
    places = [image.relative_to(classes).parts[:-1] for image in images]
    if all(any(map(part_named, parts)) for parts in places):  # as in benign/train/ or images/test/
        places = [tuple(each for each in parts if not part_named(each)) for parts in places]
    records = []
    for image, parts in zip(images, places, strict=True):
        label, subtype = (parts[0], "/".join(parts[:2])) if parts else (None, None)
        records.append(Record(image, relative_name(image, folder), label, subtype))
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


def _unwrapped(folder: Path) -> Path:
    """Archives often unpack into a folder that holds just one folder of folders."""
    inner = subfolders_of(folder)
    wraps = len(inner) == 1 and subfolders_of(inner[0]) and not _loose_images(folder)
    return _unwrapped(inner[0]) if wraps else folder


def subfolders_of(folder: Path) -> list[Path]:
    return [entry for entry in visible_entries(folder) if entry.is_dir()]


def _loose_images(folder: Path) -> list[Path]:
    return [entry for entry in visible_entries(folder) if is_image(entry) and not entry.is_dir()]


def _refuse_loose_images(folder: Path) -> None:
    if loose := _loose_images(folder):
        raise ValueError(f"these images lie beside the class folders, in none: {first_few(loose)}")


def _refuse_masks(images: Sequence[Path], classes: Path) -> None:
    """Some public sets keep masks in the class folders, where they would pass for images."""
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


def require_images(classes: Iterable[Path]) -> None:
    for each in classes:
        if not any(map(is_image, files_below(each))):
            raise ValueError(
                f"the class {each.name!r} is empty: no file in {each} ends in one of {SUFFIXES}"
            )
