"""The scans that a user names to a command: files, folders, DICOM series and tables."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hpkern.data.folders import first_few
from hpkern.data.volumes.case import Case
from hpkern.data.volumes.formats import FORMATS, dicom, stem_of
from hpkern.data.volumes.layouts import folders, table


def find_scans(named: Sequence[Path], channel_names: Sequence[str], out: Path) -> list[Case]:
    """A case for each scan that is named or lies below a named folder, with these channels.

    In folders, label maps and the earlier results in `out` are passed over. Files that end in
    _0000, _0001 and so on are one scan's channels.
    """
    cases: list[Case] = []
    files: list[Path] = []
    for path in _with_whole_series(named):
        if not path.exists():
            raise FileNotFoundError(f"there is no file or folder {path}")
        if path.suffix.lower() in table.SUFFIXES:
            cases += _rows_of(path, channel_names)
        else:
            files += _scans_below(path, out) if path.is_dir() else [path]
    files = list({path.absolute(): path for path in files}.values())
    return cases + list(_with_channels(files, len(channel_names)))


def with_labels(cases: Sequence[Case], labels: Path) -> list[Case]:
    """Each case with its label map, from one file or by name from below a folder."""
    if not labels.exists():
        raise FileNotFoundError(f"there is no file or folder {labels}")
    if not labels.is_dir():
        if len(cases) > 1:
            raise ValueError(f"{len(cases)} scans need a folder of labels, got the file {labels}")
        return [replace(cases[0], labels=labels)]
    images = {file.resolve() for case in cases for file in case.image_files}
    by_name: dict[str, list[Path]] = defaultdict(list)
    for path in folders.volumes_below(labels):
        if path.resolve() not in images:
            # A map that is only called seg or the like bears the name of its folder.
            by_name[folders.case_part_of(stem_of(path)) or path.parent.name].append(path)
    cases = [replace(case, labels=_label_map(case, by_name)) for case in cases]
    uses = Counter(case.labels for case in cases)
    if unclear := [case.image for case in cases if not case.labels or uses[case.labels] > 1]:
        raise ValueError(
            f"{labels} does not hold one label map that is named after each of {first_few(unclear)}"
        )
    return cases


def _with_whole_series(named: Sequence[Path]) -> list[Path]:
    """A shell turns ct/*.dcm into all the slices, which are one scan."""
    slices = Counter(path.parent for path in named if dicom.is_dicom(path))
    whole = {folder for folder, n in slices.items() if n > 1 and n == len(dicom.files_in(folder))}
    paths = (
        path.parent if path.parent in whole and dicom.is_dicom(path) else path for path in named
    )
    return [path if path.name.strip(".") else path.resolve() for path in dict.fromkeys(paths)]


def _scans_below(folder: Path, out: Path) -> list[Path]:
    holds_results = folder.resolve() in out.resolve().parents
    found = [
        path
        for path in folders.volumes_below(folder)
        if not folders.is_label_map(path, folder)
        and not (holds_results and path.resolve().is_relative_to(out.resolve()))
    ]
    if not found:
        raise ValueError(
            f"the folder {folder} holds no scan: no DICOM, and no file but label maps that ends in "
            f"one of {', '.join(FORMATS)}"
        )
    return found


def _rows_of(path: Path, channel_names: Sequence[str]) -> Iterator[Case]:
    """Columns that have the names of the channels may stand in any order."""
    found = table.read(path)
    own, wanted = (
        [name.casefold() for name in each] for each in (found.channel_names, channel_names)
    )
    order = (
        [own.index(name) for name in wanted] if sorted(own) == sorted(wanted) else range(len(own))
    )
    if len(own) == len(wanted) and any(
        own[index] in wanted and own[index] != name
        for index, name in zip(order, wanted, strict=True)
    ):
        raise ValueError(
            f"{path} has the channels {list(found.channel_names)}, and the network takes "
            f"{list(channel_names)}; give the columns the network's names"
        )
    for case in [*found.cases, *filter(None, [found.atlas])]:
        image, *more = (case.image_files[index] for index in order)
        yield replace(case, image=image, more_channels=tuple(more))


def _with_channels(files: Sequence[Path], count: int) -> Iterator[Case]:
    """If channel 0000 is among the files, its other channels need not be."""
    numbered = {file: folders.later_channels(file) if count > 1 else () for file in files}
    more = {file: others for file, others in numbered.items() if len(others) == count - 1}
    later = {channel for channels in more.values() for channel in channels}
    # A name loses its _0000, unless that only numbers one scan of several.
    is_nnunet = all(stem_of(file).endswith("_0000") for file in files if file not in later)
    for file in files:
        if file not in later:
            name = stem_of(file).removesuffix("_0000") if is_nnunet else stem_of(file)
            yield Case(name, name, file, more_channels=more.get(file, ()))


def _label_map(case: Case, by_name: dict[str, list[Path]]) -> Path | None:
    stem, folder = stem_of(case.image), case.image.absolute().parent.name
    own = folders.case_part_of(stem)
    for name in (own, own.removesuffix("_0000"), f"{folder}_{own}", folder):
        maps = by_name.get(name, [])
        beside = [each for each in maps if each.parent.name == folder]
        if maps:
            return next((each[0] for each in (maps, beside) if len(each) == 1), None)
    return None
