"""A checked set of 2D images: its classes, the groups that a split must keep whole, its pixels."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from hpkern.data import splits, subjects
from hpkern.data.contents import Contents
from hpkern.data.folders import first_few
from hpkern.data.images.cache import ImageCache
from hpkern.data.images.layouts import find_records
from hpkern.data.images.layouts.public_sets import BREAKHIS_SUBTYPES
from hpkern.data.images.record import Record
from hpkern.data.splits import Split

MAX_IMAGES = 1_000_000
MAX_CLASSES = 1000
_BREAKHIS_CASE_IN_TWO_SUBTYPES = "14-13412"


def load_images(
    data: Path,
    size: int,
    classes: int | None = None,
    image_level: bool = False,
    resplit: bool = False,
) -> "ImageSet":
    """Find, check and resize every image of `data`; see `find_records` for the layouts.

    `classes` chooses between the labels and the subtypes by their number. `image_level` ignores
    groups, which are otherwise required. `resplit` ignores the data set's own split.
    """
    records, notes, skipped = find_records(data)
    if len(records) > MAX_IMAGES:
        raise ValueError(f"a set holds {MAX_IMAGES:,} images at most; {data} has {len(records):,}")
    if _wants_subtypes(records, classes, data):
        before, records = records, _labelled_by_subtype(records, notes)
        skipped = sorted({*skipped, *(r.path for r in before)} - {r.path for r in records})
    check_labels(records, data)
    if not image_level and (ungrouped := [each.name for each in records if not each.group]):
        which = "the images" if len(ungrouped) == len(records) else first_few(ungrouped)
        raise ValueError(
            f"{data} does not say which patient or slide {which} come from, so one patient could "
            "be in both training and test. Give a CSV file with the columns path, label and group, "
            "or pass --image-level to accept an image-level split"
        )
    if resplit:
        records = [replace(record, part=None) for record in records]
    elif not image_level:
        _check_groups_whole(records, data)
    return ImageSet(records, size, image_level, notes, skipped)


class ImageSet:
    """Images by index.

    Attributes:
        bits: what `read_image` needs to read an image as the set did.
        classes: the labels' names, sorted.
        labels: each image's index into `classes`.
        groups: each image's unit in a split: its group, or itself if `image_level`. Units that
            share a duplicated image are merged, under the first one's name.
        holds_out: whether the data set has a validation or a test part of its own.
        untested: the classes that have too few groups to leave training.
        notes: what a user should know about how the data were read.
        skipped: the files in the data's folder that are not part of the set.
    """

    def __init__(
        self,
        records: Sequence[Record],
        size: int,
        image_level: bool,
        notes: Sequence[str] = (),
        skipped: Sequence[Path] = (),
    ) -> None:
        self.records, self.image_level, self.notes = list(records), image_level, list(notes)
        self.skipped = skipped
        self._cache = ImageCache(records, size)
        self.bits = self._cache.bits
        if self.bits:
            self.notes.append(
                f"16-bit images that state no depth are scaled from {self.bits} bits."
            )
        self._class_names = [record.label or "" for record in records]
        self.classes = sorted(set(self._class_names))
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.labels = [numbers[name] for name in self._class_names]
        self._digests = [each.image.digest for each in self._cache.originals]
        duplicates = subjects.repeats(self._digests)
        units = [record.name if image_level else str(record.group) for record in records]
        self.groups = subjects.merged(
            units if image_level else subjects.spelt_alike(units), duplicates
        )
        self._parts = [record.part for record in records]
        self.holds_out = bool({"validation", "test"} & {*self._parts})
        self.untested = splits.untested_classes(self._class_names, self.groups, self._parts)
        self._note_duplicates(duplicates)
        if self.holds_out:
            self._note_own_split()
        else:
            self._note_untested()

    def __len__(self) -> int:
        return len(self.records)

    def image(self, index: int) -> torch.Tensor:
        """uint8, (3, size, size)."""
        return self._cache.image(range(len(self))[index])

    def mask(self, index: int) -> torch.Tensor | None:
        """bool, (size, size)."""
        return self._cache.mask(range(len(self))[index]) if self.records[index].mask else None

    def dataset(self, indices: Sequence[int]) -> "LabelledImages":
        return LabelledImages(self, indices)

    def folds(
        self, count: int, seed: int, validation: bool = True, best_deal: bool = False
    ) -> list[Split]:
        """A set that holds out a part itself gives just that one split."""
        if self.holds_out:
            return self.hold_outs(1 / count, 1, seed, validation)
        return splits.folds(self._class_names, self.groups, count, seed, validation, best_deal)

    def hold_outs(
        self, test_share: float, repeats: int, seed: int, validation: bool = True
    ) -> list[Split]:
        """Only the parts that the set does not hold out itself are drawn."""
        arguments = self._class_names, self.groups, test_share, repeats, seed, validation
        if self.holds_out:
            return splits.around_given_parts(self._parts, *arguments)
        return splits.hold_outs(*arguments)

    def describe(self, parts: Sequence[Split]) -> dict[str, Any]:
        """The splits by name, as JSON data that changes whenever an image or a label does."""
        content = ascii(list(zip(self._digests, self._class_names, strict=True)))
        return {
            "fingerprint": hashlib.sha256(content.encode()).hexdigest(),
            "splits": [
                {
                    part: [self.records[index].name for index in indices]
                    for part, indices in split._asdict().items()
                }
                for split in parts
            ],
        }

    def contents(self) -> Contents:
        return {
            f"{kind} {record.name}": content
            for record, original in zip(self.records, self._cache.originals, strict=True)
            for kind, content in (("image", original.image), ("mask of", original.mask))
            if content
        }

    def decoded_bytes(self) -> int:
        """The size of all images together, decoded at full size."""
        return sum(each.nbytes for each in self._cache.originals)

    def summary(self) -> dict[str, Any]:
        """JSON data for results and reports."""
        images = Counter(self._class_names)
        groups = Counter(name for name, _ in set(zip(self._class_names, self.groups, strict=True)))
        return {
            "images": len(self),
            "groups": len(set(self.groups)),
            "image_level": self.image_level,
            "bits": self.bits,
            "classes": [
                {"name": name, "images": images[name], "groups": groups[name]}
                for name in self.classes
            ],
            "untested": self.untested,
            "notes": self.notes,
        }

    def _note_duplicates(self, duplicates: Sequence[Sequence[int]]) -> None:
        for differ, text in (
            (False, "Identical images, kept on one side of every split"),
            (True, "Identical images with different labels, kept on one side of every split"),
        ):
            names = [
                " = ".join(self.records[index].name for index in same[:3])
                for same in duplicates
                if (len({self.labels[index] for index in same}) > 1) == differ
            ]
            if names:
                self.notes.append(f"{text}: {first_few(names, '; ')}.")

    def _note_own_split(self) -> None:
        self.notes.append("The data's own split is kept; --resplit would pool its parts.")
        placed = splits.placed_parts(self._parts, self.groups)
        if copies := [r.name for r, part in zip(self.records, placed, strict=True) if not part]:
            self.notes.append(
                f"Left out, as they would leak a held-out image: {first_few(copies)}."
            )
        if self.untested:
            self.notes.append(f"Not among the test images: {first_few(self.untested)}.")

    def _note_untested(self) -> None:
        held = Counter(self.groups)
        for name in self.untested:
            pairs = zip(self._class_names, self.groups, strict=True)
            groups = sorted({group for label, group in pairs if label == name})
            self.notes.append(
                f"The class {name!r} occurs only in group {first_few(groups)}, which stays in "
                f"training whole ({sum(held[group] for group in groups)} of {len(self)} images). "
                "The class is left out of the test metrics."
            )


class LabelledImages(Dataset[tuple[torch.Tensor, int]]):
    """Some images of a set, as (uint8 image, class index)."""

    def __init__(self, images: ImageSet, indices: Sequence[int]) -> None:
        self.images, self.indices = images, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> tuple[torch.Tensor, int]:
        index = self.indices[position]
        return self.images.image(index), self.images.labels[index]


def _wants_subtypes(records: Sequence[Record], classes: int | None, data: Path) -> bool:
    labels = len({record.label for record in records})
    subtypes = len({record.subtype for record in records} - {None})
    if classes is None:
        return labels == 1 and subtypes > 1
    if classes not in (labels, subtypes):
        choices = " or ".join(map(str, sorted({labels, subtypes} - {0})))
        raise ValueError(f"--classes must be {choices} for {data}, got {classes}")
    return classes != labels


def _labelled_by_subtype(records: Sequence[Record], notes: list[str]) -> list[Record]:
    kept = [
        replace(record, label=record.subtype)
        for record in records
        if record.group != _BREAKHIS_CASE_IN_TWO_SUBTYPES
        or record.subtype not in BREAKHIS_SUBTYPES.values()
    ]
    if len(kept) < len(records):
        notes.append(
            f"Left out: case {_BREAKHIS_CASE_IN_TWO_SUBTYPES} ({len(records) - len(kept)} of "
            f"{len(records)} images), which BreakHis files under both ductal and lobular carcinoma."
        )
    return kept


def check_labels(records: Sequence[Record], data: Path) -> None:
    if unlabelled := [record.name for record in records if record.label is None]:
        raise ValueError(
            f"{data} gives no class for {first_few(unlabelled)}. Put the images in one folder for "
            "each class, or give a CSV file with the columns path and label"
        )
    names = sorted({str(record.label) for record in records})
    if not 2 <= len(names) <= MAX_CLASSES:
        raise ValueError(
            f"expected 2 to {MAX_CLASSES} classes; {data} has {len(names)}: {first_few(names)}"
        )
    check_spelling(names, "class", data)


def check_spelling(names: Sequence[str], kind: str, data: Path) -> None:
    spellings: dict[str, str] = {}
    for name in names:
        if (other := spellings.setdefault(subjects.plain_spelling(name), name)) != name:
            raise ValueError(f"{data} spells one {kind} as both {other!r} and {name!r}; choose one")


def _check_groups_whole(records: Sequence[Record], data: Path) -> None:
    parts = defaultdict(set)
    for record, group in zip(
        records, subjects.spelt_alike(str(r.group) for r in records), strict=True
    ):
        parts[group].add(record.part)
    if divided := [group for group, among in parts.items() if len(among - {None}) > 1]:
        raise ValueError(
            f"the split of {data} has these patients or slides in more than one part: "
            f"{first_few(divided)}. Pass --resplit to split anew, or --image-level to accept it"
        )
