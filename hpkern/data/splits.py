"""Seeded splits that keep each group whole and each class as evenly spread as the groups allow.

Every class occurs in every training part. So a class that has only one group pins that group, with
whatever else it holds, to training. For an image-level split, give each image a group of its own.
"""

import warnings
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from hpkern.data.subjects import PARTS

VALIDATION_SHARE = 0.2
_LARGEST_VALIDATION_SHARE = 0.4  # coarse groups can overshoot; past this, training needs them more
_GOOD_ENOUGH = 0.05  # mean error in the classes' shares; insisting on less makes all seeds alike
_MAX_TRIES = 64
_GROUPS_IN_ALL_TRIES = 2000  # with many groups, one assignment is as good as another


class Split(NamedTuple):
    """Sorted indices. `validation` is empty if it was not wanted or there are too few groups."""

    train: list[int]
    validation: list[int]
    test: list[int]


def folds(
    labels: Sequence[str],
    groups: Sequence[str],
    count: int,
    seed: int,
    validation: bool = True,
    best_deal: bool = False,
) -> list[Split]:
    """Cross-validation: each item is tested once, unless its group is pinned to training.

    The folds are scikit-learn's, unless those are unusable. `best_deal` takes the most even of many
    random deals, as run folders of format 1 did, which flatters a classifier slightly.
    """
    if count < 2:
        raise ValueError(f"expected 2 folds or more, got {count}")
    table = _GroupCounts(labels, groups)
    table.require(count, f"{count} folds")
    random = np.random.default_rng(seed)
    # Part 0 is for pinned groups alone.
    parts = None if best_deal else _stratified_folds(table, count, random)
    if parts is None:
        parts = _best_assignment(table.counts, table.pinned, [0, *[1 / count] * count], random)
    return [table.split(parts == fold + 1, validation, random) for fold in range(count)]


def hold_outs(
    labels: Sequence[str],
    groups: Sequence[str],
    test_share: float,
    repeats: int,
    seed: int,
    validation: bool = True,
) -> list[Split]:
    """Random splits that test about `test_share` of each class, and differ if the groups allow."""
    if not 0 < test_share < 1:
        raise ValueError(f"the test share must lie between 0 and 1, got {test_share}")
    table = _GroupCounts(labels, groups)
    table.require(1, "a test set")
    random = np.random.default_rng(seed)
    splits: list[Split] = []
    seen: set[bytes] = set()
    for _ in range(repeats):
        shares = [1 - test_share, test_share]
        parts = _best_assignment(table.counts, table.pinned, shares, random, seen)
        seen.add(parts.tobytes())
        splits.append(table.split(parts == 1, validation, random))
    return splits


def around_given_parts(
    parts: Sequence[str | None],
    labels: Sequence[str],
    groups: Sequence[str],
    test_share: float,
    repeats: int,
    seed: int,
    validation: bool = True,
) -> list[Split]:
    """As `hold_outs`, but keeping the validation or test items that `parts` names.

    Without `validation`, the items that are given for it are trained on.
    """
    placed = np.array(placed_parts(parts, groups))
    rest, validated, tested = (np.flatnonzero(placed == part) for part in PARTS)
    if not validation:
        rest, validated = np.union1d(rest, validated), validated[:0]
    rest_labels, rest_groups = ([each[i] for i in rest.tolist()] for each in (labels, groups))
    if lost := sorted({*labels} - {*rest_labels}):
        raise ValueError(f"the data's own split leaves none of {lost} for training; see --resplit")
    draws_validation = validation and not len(validated)
    if len(tested):
        table, random = _GroupCounts(rest_labels, rest_groups), np.random.default_rng(seed)
        none = np.zeros(len(table.groups), dtype=bool)
        drawn = [table.split(none, draws_validation, random) for _ in range(repeats)]
    else:
        drawn = hold_outs(rest_labels, rest_groups, test_share, repeats, seed, draws_validation)
    return [
        Split(
            rest[split.train].tolist(),
            rest[split.validation].tolist() or validated.tolist(),
            rest[split.test].tolist() or tested.tolist(),
        )
        for split in drawn
    ]


def placed_parts(parts: Sequence[str | None], groups: Sequence[str]) -> list[str | None]:
    """The part of each item's group: the last of `PARTS` that any of its items is given.

    An item that is given an earlier part is in none, since it would leak.
    """
    last: dict[str, str] = {}
    for part, group in zip(parts, groups, strict=True):
        last[group] = max(last.get(group, "train"), part or "train", key=PARTS.index)
    return [
        last[group] if part in (None, last[group]) else None
        for part, group in zip(parts, groups, strict=True)
    ]


def untested_classes(
    labels: Sequence[str], groups: Sequence[str], parts: Sequence[str | None] = ()
) -> list[str]:
    """The classes that lie wholly in groups pinned to training, or that a given test part lacks."""
    if "test" not in parts:
        return _GroupCounts(labels, groups).untested
    placed = zip(labels, placed_parts(parts, groups), strict=True)
    return sorted({*labels} - {label for label, part in placed if part == "test"})


class _GroupCounts:
    """How many items of each class each group holds."""

    def __init__(self, labels: Sequence[str], groups: Sequence[str]) -> None:
        if len(labels) != len(groups):
            raise ValueError(
                f"expected a group for each of {len(labels)} labels, got {len(groups)}"
            )
        self.classes, self.class_of = np.unique(labels, return_inverse=True)
        self.groups, self.group_of = np.unique(groups, return_inverse=True)
        self.counts = np.zeros((len(self.groups), len(self.classes)), dtype=np.int64)
        np.add.at(self.counts, (self.group_of, self.class_of), 1)
        self.pinned = _holding_rare_classes(self.counts, fewer_groups_than=2)
        self.untested: list[str] = self.classes[~self.counts[~self.pinned].any(0)].tolist()

    def require(self, testable_groups: int, purpose: str) -> None:
        if len(self.classes) - len(self.untested) < min(2, len(self.classes)):
            held = "; ".join(
                f"{name!r} has only {self.groups[column > 0].tolist()}"
                for name, column in zip(self.classes.tolist(), self.counts.T, strict=True)
                if name in self.untested
            )
            raise ValueError(f"too few groups to both train and test: class {held}")
        if len(free := self.groups[~self.pinned].tolist()) < testable_groups:
            raise ValueError(
                f"too few groups for {purpose}: only {len(free)} can be tested, {free}"
            )

    def split(self, tested: np.ndarray, validation: bool, random: np.random.Generator) -> Split:
        if lost := self.classes[~self.counts[~tested].any(0)].tolist():
            raise ValueError(f"too few groups: these folds leave none of {lost} for training")
        validated = np.zeros_like(tested)
        if validation:
            validated[~tested] = _validation_groups(self.counts[~tested], random)
        parts = (~tested & ~validated, validated, tested)
        return Split(*(np.flatnonzero(part[self.group_of]).tolist() for part in parts))


def _stratified_folds(
    table: _GroupCounts, count: int, random: np.random.Generator
) -> np.ndarray | None:
    """Each group's fold, from 1. None if a fold would be empty, or hold all of a class."""
    from sklearn.model_selection import StratifiedGroupKFold  # too slow to import for `explain`

    if table.counts[~table.pinned].sum(0).max() < count:  # scikit-learn refuses so few items
        return None
    free = ~table.pinned[table.group_of]
    labels, groups = table.class_of[free], table.group_of[free]
    # Renaming the groups shuffles them alike in every version of scikit-learn.
    shuffled = random.permutation(len(table.groups))[groups]
    parts = np.zeros(len(table.groups), dtype=np.int64)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        tests = [test for _, test in StratifiedGroupKFold(count).split(labels, labels, shuffled)]
    for fold, test in enumerate(tests, start=1):
        parts[groups[test]] = fold
        if not len(test) or not table.counts[parts != fold].any(0).all():
            return None
    return parts


def _holding_rare_classes(counts: np.ndarray, fewer_groups_than: int) -> np.ndarray:
    rare = np.count_nonzero(counts, axis=0) < fewer_groups_than
    return np.asarray(counts[:, rare].any(1))


def _validation_groups(counts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Which groups to validate on: none if they would be too many, or all of one class."""
    pinned = _holding_rare_classes(counts, fewer_groups_than=3)
    chosen = _best_assignment(counts, pinned, [1 - VALIDATION_SHARE, VALIDATION_SHARE], random) == 1
    held = counts[chosen].sum(0)
    varied = np.count_nonzero(held) >= min(2, len(held))
    is_usable = varied and held.sum() <= _LARGEST_VALIDATION_SHARE * counts.sum()
    return chosen if is_usable else np.zeros_like(chosen)


def _best_assignment(
    counts: np.ndarray,
    pinned: np.ndarray,
    shares: Sequence[float],
    random: np.random.Generator,
    seen: Collection[bytes] = (),
) -> np.ndarray:
    """Each group's part, from the first of several tries that is good enough, or the best."""
    totals, wanted = counts.sum(0), np.array(shares)
    assignable = counts[~pinned].any(0)

    def cost(parts: np.ndarray) -> tuple[int, int, bool, int, float]:
        """The ways in which an assignment falls short, the gravest first."""
        held = np.stack([counts[parts == part].sum(0) for part in range(1, len(shares))])
        return (
            int((held == totals).sum()),  # classes that training would lack
            int((~held.any(1)).sum()),  # empty parts
            parts.tobytes() in seen,
            int((held[:, assignable] == 0).sum()),  # classes that a held-out part lacks
            max(_GOOD_ENOUGH, np.abs(held / totals - wanted[1:, None]).mean()),
        )

    tries = []
    for _ in range(min(_MAX_TRIES, 1 + _GROUPS_IN_ALL_TRIES // len(counts))):
        parts = _assign(counts, pinned, wanted, random)
        if (found := cost(parts)) == (0, 0, False, 0, _GOOD_ENOUGH):
            return parts
        tries.append((found, parts))
    return min(tries, key=lambda each: each[0])[1]


def _assign(
    counts: np.ndarray, pinned: np.ndarray, shares: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Give the groups, in random order, each to the part that most lacks its classes.

    Part 0 takes the pinned groups and is never held out, so it alone may have all of a class.
    """
    totals = counts.sum(0)
    parts = np.zeros(len(counts), dtype=np.int64)
    held = np.zeros((len(shares), len(totals)), dtype=np.int64)
    held[0] = counts[pinned].sum(0)
    candidates = np.flatnonzero(shares)
    for group in random.permutation(np.flatnonzero(~pinned)):
        count, so_far = counts[group], held[candidates]
        sizes = so_far.sum(1)
        takes_a_whole_class = (so_far + count == totals).any(1) & (candidates > 0)
        classes_gained = (so_far == 0) @ np.sign(count)
        # Sainte-Laguë's rule, which rounds each class's share to the nearest item.
        fullness = ((so_far + count / 2) / totals) @ (count / totals) / shares[candidates]
        last_key_first = (sizes, fullness, -classes_gained, sizes > 0, takes_a_whole_class)
        parts[group] = candidates[np.lexsort(last_key_first)[0]]
        held[parts[group]] += count
    return parts
