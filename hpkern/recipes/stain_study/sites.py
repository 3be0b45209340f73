"""The study's data: each image's site, which sites train, and where the patches lie."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpkern.data.folders import first_few
from hpkern.data.images import read_image, read_mask
from hpkern.data.images.image_set import ImageSet, check_labels, check_spelling
from hpkern.data.images.layouts import find_records
from hpkern.data.images.layouts.public_sets import KATHER_NAME
from hpkern.data.images.record import Found, Record
from hpkern.data.scratch import Scratch
from hpkern.recipes.stain_study import patches
from hpkern.recipes.stain_study.settings import Settings

MASK_CLASSES = ["outside the mask", "inside the mask"]
_TRAINING_PATCHES = 4096  # at most, from one image with a mask
_ALL_TRAINING_PATCHES = 1 << 20
_MAX_COPIES = 2  # one normaliser's images are still held while the next one's are made
_HOW_TO_GIVE_SITES = (
    "The study trains on some sites and tests on the others. Give a CSV file with the columns "
    "path, site and either label or mask; or folders SITE/CLASS/ with --sites outer-folder, or "
    "CLASS/SITE/ with --sites inner-folder; or make each patient or slide a site with --sites group"
)


class Sites:
    """Checked images, sorted by site and slide, and split by site.

    Attributes:
        from_masks: Whether a patch's class is the mask's value at its centre.
        slides: The indices of the images that share a site and a group.
        train, test: The patches' places, as `Patches` takes them.
        normalized_bytes: The temporary space that each process needs beside `images`.
        test_sites: The other sites, where they have the two classes that an AUC needs.
    """

    def __init__(self, settings: Settings) -> None:
        if settings.data is None:
            raise ValueError(f"--data is required. {_HOW_TO_GIVE_SITES}")
        self.records, self.notes, self.skipped = _find(settings.data, settings.sites)
        self.from_masks = _has_only_masks(self.records, settings.data)
        self.site_of = [str(record.site) for record in self.records]
        self.train_sites = _training_sites(self.records, settings.train_sites)
        self.trains = np.isin(self.site_of, self.train_sites)
        labels = {str(self.records[index].label) for index in np.flatnonzero(self.trains)}
        self.classes = MASK_CLASSES if self.from_masks else sorted(labels)
        self._checked = ImageSet(self.records, size=1, image_level=False)
        self._refuse_leaks()
        self.contents, size = self._checked.contents(), self._checked.decoded_bytes()
        normalizers = {pair.normalizer for pair in settings.chosen_pairs} - {"identity"}
        self.normalized_bytes = size * min(len(normalizers), _MAX_COPIES)
        Scratch.require(size + self.normalized_bytes)
        slides = defaultdict(list)
        for index, record in enumerate(self.records):
            slides[record.site, record.group].append(index)
        self.slides = list(slides.values())
        self.images = patches.ImageStore(
            read_image(record.path, self._checked.bits) for record in self.records
        )
        self._refuse_small_images(settings.patch_size)
        share = _ALL_TRAINING_PATCHES // int(self.trains.sum())
        self._training_patches = min(_TRAINING_PATCHES, max(2, share))
        places = np.concatenate([self._places(i, settings) for i in range(len(self.records))])
        self._split(places)

    def describe(self) -> dict[str, Any]:
        """For splits.json: it changes whenever an image, a label, a patch or a slide does."""
        digest = hashlib.sha256(self._checked.describe([])["fingerprint"].encode())
        digest.update(self.train.tobytes() + self.test.tobytes() + str(self.slides).encode())
        names = defaultdict(list)
        for record in self.records:
            names[record.site].append(record.name)
        return {
            "fingerprint": digest.hexdigest(),
            "train": {site: names[site] for site in self.train_sites},
            "test": {site: names[site] for site in self.test_sites},
        }

    def summary(self) -> dict[str, Any]:
        return {
            "from_masks": self.from_masks,
            "classes": self.classes,
            "train_sites": self.train_sites,
            "test_sites": self.test_sites,
            "images": Counter(self.site_of),
            "notes": self.notes,
        }

    def _refuse_leaks(self) -> None:
        sides: dict[str, dict[bool, Record]] = defaultdict(dict)
        for record, unit, trains in zip(
            self.records, self._checked.groups, self.trains, strict=True
        ):
            sides[unit][bool(trains)] = record
        if leaks := [
            " and ".join(f"{each.name} (site {each.site})" for each in both.values())
            for both in sides.values()
            if len(both) == 2
        ]:
            raise ValueError(
                "a patient, a slide or an image is in both a training and a test site: "
                f"{first_few(leaks, '; ')}. Remove one side, or rename groups that are not the same"
            )

    def _refuse_small_images(self, size: int) -> None:
        shapes = zip(self.records, self.images.shapes, strict=True)
        if small := [f"{each.name} is {w}×{h}" for each, (h, w) in shapes if min(h, w) < size]:
            raise ValueError(
                f"--patch-size is {size}, but {first_few(small)}; choose a smaller one"
            )

    def _places(self, index: int, settings: Settings) -> np.ndarray:
        record, size = self.records[index], settings.patch_size
        if self.from_masks:
            assert record.mask is not None
            most = self._training_patches if self.trains[index] else settings.test_patches
            random = np.random.default_rng([settings.seed, index])
            found = patches.mask_corners(read_mask(record.mask), size, most, random)
        elif record.label not in self.classes:
            found = np.empty((0, 3), np.int64)
        elif self.trains[index]:
            found = np.array([[*[patches.ANYWHERE] * 2, self.classes.index(record.label)]])
        else:
            corners = patches.grid_corners(self.images.shapes[index], size, settings.test_patches)
            found = np.insert(corners, 2, self.classes.index(record.label), axis=1)
        return np.insert(found, 0, index, axis=1)

    def _split(self, places: np.ndarray) -> None:
        self.train = places[self.trains[places[:, 0]]]
        if len(seen := np.unique(self.train[:, 3])) < 2:
            raise ValueError(
                f"training needs two classes, but {first_few(self.train_sites)} has only "
                f"{self.classes[seen[0]]!r}; choose more --train-sites"
            )
        found = {(self.site_of[image], label) for image, label in np.unique(places[:, ::3], axis=0)}
        classes_at = Counter(site for site, _ in found)
        others = sorted(set(self.site_of) - set(self.train_sites))
        self.test_sites = [site for site in others if classes_at[site] > 1]
        if not self.test_sites:
            raise ValueError(
                f"an AUC needs two of the training classes, which none of {first_few(others)} has"
            )
        self.test = places[np.isin(self.site_of, self.test_sites)[places[:, 0]]]
        if untested := [site for site in others if classes_at[site] < 2]:
            self.notes.append(f"Not tested, as an AUC needs two classes: {first_few(untested)}.")
        if unseen := sorted({each.label for each in self.records if each.label} - {*self.classes}):
            self.notes.append(
                f"Classes left out, as no training site has them: {first_few(unseen)}."
            )


def _find(data: Path, source: str) -> Found:
    found, notes, skipped = find_records(data)
    records = [_with_site(record, source) for record in found]
    if missing := [record.name for record in records if not record.site]:
        which = "its images" if len(missing) == len(records) else first_few(missing)
        raise ValueError(f"{data} gives no site for {which}. {_HOW_TO_GIVE_SITES}")
    check_spelling(sorted({str(record.site) for record in records}), "site", data)
    records = [replace(record, group=record.group or record.name) for record in records]
    return Found(sorted(records, key=lambda record: (record.site, record.group)), notes, skipped)


def _with_site(record: Record, source: str) -> Record:
    if source.endswith("folder"):
        outer, _, inner = (record.subtype or "").partition("/")
        site, label = (outer, inner) if source == "outer-folder" else (inner, outer)
        return replace(record, site=site if label or record.mask else None, label=label or None)
    by_slide = source == "group" or (not record.site and KATHER_NAME.search(record.path.name))
    return replace(record, site=record.group) if by_slide else record


def _has_only_masks(records: Sequence[Record], data: Path) -> bool:
    if any(record.label for record in records) or not any(record.mask for record in records):
        check_labels(records, data)
        return False
    if missing := [record.name for record in records if not record.mask]:
        raise ValueError(f"{data} has neither a label nor a mask for {first_few(missing)}")
    return True


def _training_sites(records: Sequence[Record], wanted: Sequence[str] | None) -> list[str]:
    labels: dict[str, list[str | None]] = defaultdict(list)
    for record in records:
        labels[str(record.site)].append(record.label)
    chosen = wanted or [max(labels, key=lambda site: (len({*labels[site]}), len(labels[site])))]
    if unknown := [repr(site) for site in chosen if site not in labels]:
        raise ValueError(
            f"--train-sites got {first_few(unknown)}; the sites are {first_few([*labels])}"
        )
    if len(chosen) == len(labels):
        raise ValueError(f"no site is left to test on: the data have only {first_few([*labels])}")
    return sorted(chosen)
