"""Data sets that are only folders: which file labels which image follows from their names."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from hpkern.data.folders import files_below
from hpkern.data.volumes.case import Case, VolumeSet
from hpkern.data.volumes.files import errors_naming
from hpkern.data.volumes.formats import arrays, pickles, stem_of, suffix_of
from hpkern.data.volumes.layouts.names import case_names, part_named, subject_in

_LABEL_WORD = re.compile(
    r"(^|[ _.+-])([ad]?seg(mentation)?s?|labels?|labelmap|masks?|gt)\d*(?=$|[ _.+-])", re.IGNORECASE
)
_KIND_WORD = re.compile(r"(?<![a-z])(image|img|volume|label|segmentation)(?![a-z])", re.IGNORECASE)
_IMAGE_FOLDER = re.compile(r"(images?|imgs?|volumes?|scans?)(tr|ts|val?)?", re.IGNORECASE)
_LABEL_FOLDER = re.compile(r"(labels?|masks?|segs?|segmentations?)(tr|ts|val?)?", re.IGNORECASE)
# These folders hold many volumes of one subject: neurite's OASIS, then FreeSurfer's output.
_KNOWN_NAMES = (("aligned_norm", "aligned_seg35"), ("norm", "aseg"))
_SELF_CONTAINED = (".npz", ".pkl")


def find(data: Path) -> list[Path]:
    return [data] if data.is_dir() else []


def read(root: Path) -> VolumeSet:
    problems: list[str] = []
    labels_of: dict[Path, Path | None] = {}
    for images, labels in _groups(root):
        labels_of |= _match(images, labels, problems)
    images = sorted(labels_of)
    below = [image.parent for image in images if stem_of(image).casefold() != "atlas"]
    top = (
        Path(os.path.commonpath(below)) if below else root
    )  # a folder above all cases is no subject
    cases, pairs, atlas = [], [], None
    for image, name in zip(images, case_names(images), strict=True):
        folders = image.relative_to(root).parts[:-1]
        part = next(filter(None, map(_part_of, folders)), None)
        subject = _subject(image.parent.parts[len(top.parts) :], image) or name
        try:
            in_file = _cases_in(Case(name, subject, image, labels_of[image], part))
        except ValueError as error:
            problems.append(str(error))
            continue
        if stem_of(image).casefold() == "atlas" and not folders:
            atlas = in_file[0]
            continue
        cases += in_file
        if len(in_file) == 2:
            pairs.append((in_file[0], in_file[1]))
    return VolumeSet(root, tuple(cases), {}, tuple(pairs), atlas, tuple(problems))


def _part_of(folder: str) -> str | None:
    """The part of the split that a folder such as test/ or imagesTs/ stands for.

    imagesTr/ stands for none: it is all that a challenge publishes, so it is split further.
    """
    twin = _IMAGE_FOLDER.fullmatch(folder)
    if twin and twin[2] and twin[2].casefold() != "tr":
        return part_named(twin[2])
    return part_named(folder)


def _volume_files(root: Path) -> Iterator[Path]:
    seen_folders: dict[Path, Path] = {}  # a folder that is linked twice is read once
    for path in files_below(root):
        suffix = suffix_of(path)
        # An .img file is read through its .hdr, and labels.npz is VoxelMorph's list of ids.
        if suffix == ".img" or path.name == "labels.npz":
            continue
        is_volume = bool(suffix)
        if is_volume and seen_folders.setdefault(path.parent.resolve(), path.parent) == path.parent:
            yield path


def _groups(root: Path) -> Iterator[tuple[list[Path], list[Path]]]:
    """The images and label maps of each folder; images/ and labels/ count as one folder."""
    groups: dict[tuple[str, ...], tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for path in _volume_files(root):
        place, is_labels = [], bool(_LABEL_WORD.search(stem_of(path)))
        for folder in path.relative_to(root).parts[:-1]:
            twin = _IMAGE_FOLDER.fullmatch(folder) or _LABEL_FOLDER.fullmatch(folder)
            place.append(f"/{twin[2] or ''}".casefold() if twin else folder)
            is_labels = twin.re is _LABEL_FOLDER if twin else is_labels
        if "/ts" in place and not any(root.glob("labelsTs")):  # a challenge's secret test set
            continue
        images, labels = groups[tuple(place)]
        (labels if is_labels else images).append(path)
    yield from groups.values()


def _match(images: list[Path], labels: list[Path], problems: list[str]) -> dict[Path, Path | None]:
    by_stem = {stem_of(path): path for path in images + labels}
    for image_name, labels_name in _KNOWN_NAMES:
        if image_name in by_stem and (labels_name in by_stem or len(images) > 1):
            return {by_stem[image_name]: by_stem.get(labels_name)}
    images_by_name: list[dict[str, list[Path]]] = [defaultdict(list) for _ in range(3)]
    for image in images:
        for index, name in zip(images_by_name, _names_of(stem_of(image)), strict=True):
            index[name].append(image)
    matched: dict[Path, Path | None] = dict.fromkeys(images)
    for path in labels:
        names = (
            stem_of(path),
            _LABEL_WORD.sub("", stem_of(path)).strip(" _.-"),
            _bare(stem_of(path)),
        )
        candidates = (index[name] for index in images_by_name for name in names if name in index)
        is_alone = len(images) == 1 and images[0].parent == path.parent
        owners = next(candidates, images if is_alone or not names[1] else [])
        if not owners:
            problems.append(f"the labels {path} have no image")
        elif len(owners) > 1:
            problems.append(
                f"the labels {path} could belong to any of {[each.name for each in owners[:6]]}; "
                "list the cases in a CSV file"
            )
        elif other := matched[owners[0]]:
            problems.append(
                f"{owners[0]} has two label maps, {other.name} and {path.name}; "
                "list the cases in a CSV file"
            )
        else:
            matched[owners[0]] = path
    return matched


def _names_of(stem: str) -> tuple[str, str, str]:
    """What a label map may call this image, the surest first."""
    return stem, _bare(stem), re.sub(r"[ _.-][^ _.-]*$", "", stem)


def _bare(stem: str) -> str:
    """Without the words for image and label, as in volume-7 and segmentation-7."""
    return _KIND_WORD.sub("", stem).strip(" _.-")


def _subject(folders: tuple[str, ...], image: Path) -> str | None:
    """A conventional name, or else the first folder that is not one of the layout's own."""
    own = [each for each in folders if not (part_named(each) or _IMAGE_FOLDER.fullmatch(each))]
    named = filter(None, map(subject_in, [stem_of(image), *own]))
    return next(named, own[0] if own else None)


def _cases_in(case: Case) -> list[Case]:
    """The one case of most files, or the moving and the fixed case of a pickled pair."""
    path, suffix = case.image, suffix_of(case.image)
    if suffix not in _SELF_CONTAINED or case.labels:
        return [case]
    with errors_naming(path):
        if suffix == ".npz":
            has_labels = any(key in arrays.KEYS["labels"] for key in arrays.archive_keys(path))
            count = 2 if has_labels else 1
        elif (count := len(pickles.read_pickle(path))) not in (1, 2, 4):
            raise ValueError(
                "expected (image, labels) or (moving, fixed, moving labels, fixed labels), "
                f"got {count} arrays"
            )
    if count < 4:
        return [Case(case.name, case.subject, path, path if count == 2 else None, case.part)]
    numbered = re.fullmatch(r"p_(\d+)_(\d+)", stem_of(path))
    subjects = [f"p_{n}" for n in numbered.groups()] if numbered else [case.subject] * 2
    return [
        Case(f"{case.name}_{role}", subjects[item], path, path, case.part, (item, item + 2))
        for item, role in enumerate(("moving", "fixed"))
    ]
