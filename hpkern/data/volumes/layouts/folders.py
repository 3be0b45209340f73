"""Data sets that are only folders: which file labels which image follows from their names."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hpkern.data.folders import files_below
from hpkern.data.volumes.case import Case, VolumeSet
from hpkern.data.volumes.files import errors_naming
from hpkern.data.volumes.formats import arrays, dicom, pickles, stem_of, suffix_of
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
    more_channels: dict[Path, tuple[Path, ...]] = {}
    for images, labels in _groups(root):
        # Numbered files are channels only if one label map bears their common name.
        labelled = {
            name for each in labels for name in (stem_of(each), case_part_of(stem_of(each)))
        }
        for image in images:
            if stem_of(image).endswith("_0000") and stem_of(image)[:-5] in labelled:
                more_channels[image] = later_channels(image)
        later = {file for image in images for file in more_channels.get(image, ())}
        labels_of |= match([each for each in images if each not in later], labels, problems)
    images = sorted(labels_of)
    below = [image.parent for image in images if stem_of(image).casefold() != "atlas"]
    top = (
        Path(os.path.commonpath(below)) if below else root
    )  # a folder above all cases is no subject
    cases, pairs, atlas = [], [], None
    for image, name in zip(images, case_names(images), strict=True):
        folders = image.relative_to(root).parts[:-1]
        part = next(filter(None, map(_part_of, folders)), None)
        if more := more_channels.get(image, ()):
            name = name.removesuffix("_0000")
        subject = _subject(image.parent.parts[len(top.parts) :], image) or name
        case = Case(name, subject, image, labels_of[image], part, more_channels=more)
        try:
            in_file = _cases_in(case)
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


def volumes_below(root: Path) -> Iterator[Path]:
    """The files of volumes at any depth. A folder stands for the DICOM files in it."""
    seen_folders: dict[Path, Path] = {}  # a folder that is linked twice is read once
    series: set[Path] = set()
    for path in files_below(root):
        suffix, folder = suffix_of(path), path.parent
        if seen_folders.setdefault(folder.resolve(), folder) != folder:
            continue
        if suffix in ("", *dicom.SUFFIXES):
            if folder not in series and dicom.is_dicom(path):
                series.add(folder)
                yield folder
        # An .img file is read through its .hdr, and labels.npz is VoxelMorph's list of ids.
        elif suffix != ".img" and path.name != "labels.npz":
            yield path


def is_label_map(path: Path, root: Path) -> bool:
    """By the nearest folder below `root` that is named for images or labels, or else by name."""
    twins = [twin for each in path.relative_to(root).parts[:-1] if (twin := _twin_folder(each))]
    return twins[-1].re is _LABEL_FOLDER if twins else bool(_LABEL_WORD.search(stem_of(path)))


def later_channels(first: Path) -> tuple[Path, ...]:
    """For nnU-Net's a_0000.nii, the files a_0001.nii, a_0002.nii and so on that exist."""
    stem, found = stem_of(first), list[Path]()
    while stem.endswith("_0000"):
        file = first.with_name(f"{stem[:-4]}{len(found) + 1:04}{first.name.removeprefix(stem)}")
        if not file.exists():
            break
        found.append(file)
    return tuple(found)


def case_part_of(stem: str) -> str:
    """A file's name without the words that say whether it is an image or a label map."""
    return _bare(_LABEL_WORD.sub("", stem))


def _twin_folder(name: str) -> re.Match[str] | None:
    return _IMAGE_FOLDER.fullmatch(name) or _LABEL_FOLDER.fullmatch(name)


def _groups(root: Path) -> Iterator[tuple[list[Path], list[Path]]]:
    """The images and label maps of each folder; images/ and labels/ count as one folder."""
    groups: dict[tuple[str, ...], tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    volumes = list(volumes_below(root))
    folders = {path.parent for path in volumes if not path.is_dir()}
    for path in volumes:
        home = path if path in folders or path == root else path.parent  # labels among DICOM slices
        place = tuple(
            f"/{twin[2] or ''}".casefold() if (twin := _twin_folder(folder)) else folder
            for folder in home.relative_to(root).parts
        )
        if "/ts" in place and not any(root.glob("labelsTs")):  # a challenge's secret test set
            continue
        images, labels = groups[place]
        (labels if is_label_map(path, root) else images).append(path)
    yield from groups.values()


def match(images: list[Path], labels: list[Path], problems: list[str]) -> dict[Path, Path | None]:
    """The label map of each image, by their names. What does not fit is added to `problems`."""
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
        is_alone = len(images) == 1 and path.parent in (images[0].parent, images[0])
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
        return [replace(case, labels=path if count == 2 else None)]
    numbered = re.fullmatch(r"p_(\d+)_(\d+)", stem_of(path))
    subjects = [f"p_{n}" for n in numbered.groups()] if numbered else [case.subject] * 2
    return [
        Case(f"{case.name}_{role}", subjects[item], path, path, case.part, (item, item + 2))
        for item, role in enumerate(("moving", "fixed"))
    ]
