"""From `--data` to checked and split cases, which are read as they are needed."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from hpkern._files import replace_file
from hpkern.data.contents import Content, Contents, content_of
from hpkern.data.grids import Grid
from hpkern.data.tensor_files import save_tensors
from hpkern.data.volume_cases import Case, VolumeSet
from hpkern.data.volume_files import SUFFIXES, check_not_blank, read_labels, read_volume
from hpkern.data.volume_folders import from_folder
from hpkern.data.volume_lists import from_json, from_table
from hpkern.data.volumes import label_ids_in

__all__ = [
    "Case",
    "Prepared",
    "Survey",
    "VolumeSet",
    "check_volumes",
    "find_volumes",
    "split_volumes",
]

MOST_LABELS = 255
CACHE_BYTES = 2**28
_MOST_PROBLEMS_SHOWN = 50
_MOST_READERS = 4  # each holds a whole case in memory
_TABLE_SUFFIXES = (".csv", ".tsv")

Item = TypeVar("Item")


def find_volumes(path: Path) -> VolumeSet:
    """The cases of a folder, a CSV file or a data set's JSON file."""
    if not path.exists():
        raise FileNotFoundError(f"the data {path} does not exist")
    source = _listing_in(path) if path.is_dir() else path
    if source.is_dir():
        found = from_folder(source)
    elif source.suffix.lower() == ".json":
        found = from_json(source)
    elif source.suffix.lower() in (*_TABLE_SUFFIXES, ".txt"):
        found = from_table(source)
    else:
        raise ValueError(f"expected a folder, a .csv file or a .json file as data, got {path}")
    if not found.cases and not found.problems:
        raise ValueError(f"{source} holds no cases; volumes end in one of {', '.join(SUFFIXES)}")
    return found


def _listing_in(folder: Path) -> Path:
    """The file that lists the folder's cases, or else the folder."""
    files = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
    listings = [each for each in files if each.name.lower().endswith("dataset.json")]
    listings = listings or [each for each in files if _lists_images(each)]
    unpacked = (each for each in folder.glob("*/*dataset.json") if not each.name.startswith("."))
    listings = listings or sorted(unpacked)  # an archive makes a folder of its own
    if len(listings) > 1:
        raise ValueError(
            f"{folder} has several lists of cases, {list(map(str, listings))}; "
            "pass the one you mean as the data"
        )
    return listings[0] if listings else folder


def _lists_images(path: Path) -> bool:
    """Whether this is a table that names volume files, rather than one of ages or scores."""
    if path.suffix.lower() not in _TABLE_SUFFIXES or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2**16).replace(b"\0", b"").lower()
    return any(suffix.encode() in start for suffix in SUFFIXES)


@dataclass(frozen=True)
class Survey:
    grids: Mapping[str, Grid]
    """Each case's own grid, by its name."""
    label_ids: tuple[int, ...]
    """Sorted, without the background's 0."""
    contents: Contents = field(default_factory=dict)

    @property
    def spacing(self) -> tuple[float, ...]:
        """The median along each canonical axis."""
        spacings = [grid.canonical().spacing for grid in self.grids.values()]
        return tuple(np.median(spacings, axis=0).tolist())

    def shapes(self, spacing: Sequence[float]) -> list[tuple[int, ...]]:
        """The shape of each case on canonical axes at this spacing."""
        return [grid.canonical().with_spacing(spacing).shape for grid in self.grids.values()]


def check_volumes(found: VolumeSet, need_labels: bool) -> Survey:
    """Read every file once, and raise one ValueError that names all the bad ones.

    If one case has labels, all must have them; only an atlas may go without.
    """
    cases = [*found.cases, *filter(None, [found.atlas])]
    with ThreadPoolExecutor(min(_MOST_READERS, torch.get_num_threads())) as readers:
        findings = list(readers.map(_inspect, cases))
    problems = [*found.problems, *_conflicts(cases)]
    problems += [problem for each in findings for problem in each.problems]
    problems += _copies(found.cases, findings)
    unlabelled = [case for case in found.cases if case.labels is None]
    label_ids = sorted(set().union(*(each.label_ids for each in findings)))
    if len(unlabelled) < len(found.cases):
        problems += [f"{case.image} has no labels" for case in unlabelled]
        if not label_ids and not problems:
            problems.append("every label map is empty")
    elif need_labels and unlabelled:
        problems.append(f"no image has labels, {unlabelled[0].image} for one")
    if len(label_ids) > MOST_LABELS and not problems:
        problems.append(f"a set may have {MOST_LABELS} labels at most, got {len(label_ids)}")
    if problems := list(dict.fromkeys(problems)):
        shown = problems[:_MOST_PROBLEMS_SHOWN]
        shown += [f"and {len(problems) - len(shown)} more"] * (len(problems) > len(shown))
        raise ValueError("\n  ".join([f"the data in {found.path} cannot be used:", *shown]))
    grids = {case.name: each.grid for case, each in zip(cases, findings, strict=True) if each.grid}
    contents = {name: content for each in findings for name, content in each.contents.items()}
    return Survey(grids, tuple(label_ids), contents)


class _Findings(NamedTuple):
    grid: Grid | None
    label_ids: list[int]
    problems: list[str]
    voxels: str | None
    """A digest that, unlike the image's content, leaves out the affine."""
    contents: dict[str, Content]


def _inspect(case: Case) -> _Findings:
    grid, voxels, problems, contents = None, None, [], {}
    ids: list[int] = []
    try:
        image = read_volume(case.image, case.items[0])
        grid = image.grid
        check_not_blank(case.image, image)
        voxels = content_of(case.image, image.values.numpy()).digest
        placed = np.frombuffer(voxels.encode(), np.uint8), grid.affine
        contents[f"image of {case.name}"] = content_of(case.image, *placed)
    except ValueError as error:
        problems.append(str(error))
    try:
        if case.labels:
            owner = (case.image, grid) if grid else None
            labels = read_labels(case.labels, case.items[1], owner)
            ids = label_ids_in(labels)
            contents[f"label map of {case.name}"] = content_of(case.labels, labels.values.numpy())
    except ValueError as error:
        problems.append(str(error))
    if len(ids) > MOST_LABELS:
        problems.append(
            f"{case.labels} holds {len(ids)} different values, but a set may have "
            f"{MOST_LABELS} labels at most; is it an image?"
        )
    return _Findings(grid, ids[: MOST_LABELS + 1], problems, voxels, contents)


def _copies(cases: Sequence[Case], findings: Sequence[_Findings]) -> list[str]:
    """One scan under two subjects could be both trained and tested on."""
    first: dict[str, Case] = {}
    return [
        f"{original.image} and {case.image} hold the same voxels, but are different subjects; "
        "remove one, or give both one subject in a CSV file"
        for case, found in zip(cases, findings, strict=False)
        if found.voxels
        and (original := first.setdefault(found.voxels, case)).subject != case.subject
    ]


def _conflicts(cases: Sequence[Case]) -> list[str]:
    images = Counter((os.path.normpath(case.image), case.items) for case in cases)
    problems = [f"{image} is listed {n} times" for (image, _), n in images.items() if n > 1]
    named: dict[str, set[str]] = defaultdict(set)
    parts: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        named[case.name].add(str(case.image))
        if case.part and case.part != "atlas":
            parts[case.subject].add(case.part)
    problems += [f"{sorted(files)} share one name" for files in named.values() if len(files) > 1]
    problems += [
        f"the subject {subject} is in more than one part of the split: {sorted(among)}"
        for subject, among in parts.items()
        if len(among) > 1
    ]
    return problems


def split_volumes(
    found: VolumeSet, seed: int, validation: float = 0.1, test: float = 0.2
) -> dict[str, list[Case]]:
    """The "train", "validation" and "test" cases, with each subject wholly in one of them.

    A part that the data set holds out itself is kept. The others are drawn as these shares of the
    subjects, and get at least one unless their share is 0.
    """
    if not (validation >= 0 and test >= 0 and validation + test < 1):
        raise ValueError(
            f"the validation and test shares must not be negative and must sum to less than 1, "
            f"got {validation} and {test}"
        )
    subjects = sorted({case.subject for case in found.cases})
    part_of = {
        case.subject: case.part for case in found.cases if case.part in ("validation", "test")
    }
    free = (
        np.random.default_rng(seed).permutation([s for s in subjects if s not in part_of]).tolist()
    )
    shares = {"test": test, "validation": validation}
    wanted = [part for part, share in shares.items() if share and part not in part_of.values()]
    if len(free) <= len(wanted):
        raise ValueError(
            f"too few subjects in {found.path}: {', '.join([*wanted, 'train'])} need one each, "
            f"got {len(free)}: {sorted(free)}"
        )
    for done, part in enumerate(wanted):
        spare = len(free) - (len(wanted) - done)
        count = min(max(1, round(shares[part] * len(subjects))), spare)
        part_of |= dict.fromkeys(free[:count], part)
        free = free[count:]
    return {
        part: [case for case in found.cases if part_of.get(case.subject, "train") == part]
        for part in ("train", "validation", "test")
    }


class Prepared(Sequence[Item]):
    """`prepare(case)` for each case, on demand. Results are kept until they fill `cache_bytes`.

    Items are shared, so do not change them in place. Nothing is evicted: training visits each case
    once an epoch, so recent ones are no likelier to be needed than others. With a `spill` folder,
    the rest, which must then be plain tuples, lists or dicts of tensors, are kept there and mapped
    into memory, so that a patch of a large volume costs no more than reading that patch.
    """

    def __init__(
        self,
        cases: Sequence[Any],
        prepare: Callable[[Any], Item],
        cache_bytes: int = CACHE_BYTES,
        spill: Path | None = None,
    ) -> None:
        self.cases, self._prepare = cases, prepare
        self._cache: dict[int, Item] = {}
        self._room, self._spill = cache_bytes, spill

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: Any) -> Any:
        if index in self._cache:
            return self._cache[index]
        case = self.cases[index]
        spilled = self._spill / f"{index}.pt" if self._spill else None
        if spilled and spilled.exists():
            return torch.load(spilled, weights_only=True, mmap=True)
        item = self._prepare(case)
        if (size := _bytes_in(item)) <= self._room:
            self._cache[index] = item
            self._room -= size
        elif spilled:
            replace_file(spilled, lambda draft: save_tensors(item, draft))
        return item


def _bytes_in(item: object) -> int:
    if isinstance(item, torch.Tensor):
        return item.untyped_storage().nbytes()
    if isinstance(item, np.ndarray):
        return item.nbytes
    if isinstance(item, tuple | list):
        return sum(map(_bytes_in, item))
    if isinstance(item, dict):
        return sum(map(_bytes_in, item.values()))
    return _bytes_in(vars(item)) if is_dataclass(item) else 0
