from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import StratifiedGroupKFold

from hpkern.data.splits import folds, hold_outs, untested_classes

SEEDS = st.integers(0, 2**32)


@st.composite
def cohorts(draw):
    """Any mixture, plus three plain patients of each of two classes, so that a split exists."""
    items = [(label, f"{label}{number}") for label in "ab" for number in range(3)]
    anywhere = st.tuples(st.sampled_from("abcd"), st.sampled_from("pqrstuvw"))
    items = draw(st.permutations(items + draw(st.lists(anywhere, max_size=40))))
    return tuple(zip(*items, strict=True))


def singly(sizes):
    labels = [label for label, size in sizes.items() for _ in range(size)]
    return labels, [str(index) for index in range(len(labels))]


def check(split, labels, groups):
    assert sorted(index for part in split for index in part) == list(range(len(labels)))
    assert sum(len({groups[index] for index in part}) for part in split) == len(set(groups))
    assert {labels[index] for index in split.train} == set(labels)
    assert split.test
    assert not {labels[index] for index in split.test} & set(untested_classes(labels, groups))


@given(cohorts(), st.floats(0.05, 0.6), SEEDS)
def test_hold_outs_keep_groups_whole_and_every_class_in_training(cohort, share, seed):
    for split in hold_outs(*cohort, share, 2, seed):
        check(split, *cohort)


@given(cohorts(), st.integers(3, 6), SEEDS)
def test_folds_test_all_that_can_be_tested_once(cohort, count, seed):
    labels, groups = cohort
    splits = folds(labels, groups, count, seed)
    assert len(splits) == count
    for split in splits:
        check(split, labels, groups)
    spread = Counter(label for label, _ in set(zip(labels, groups, strict=True)))
    pinned = {group for label, group in zip(labels, groups, strict=True) if spread[label] == 1}
    tested = sorted(index for split in splits for index in split.test)
    assert tested == [index for index, group in enumerate(groups) if group not in pinned]


@settings(max_examples=5)
@given(cohorts(), SEEDS)
def test_a_split_depends_on_the_seed_and_not_on_the_order(cohort, seed):
    labels, groups = cohort
    forward, backward = folds(labels, groups, 3, seed), folds(labels[::-1], groups[::-1], 3, seed)
    for one, other in zip(forward, backward, strict=True):
        assert {groups[i] for i in one.test} == {groups[-1 - i] for i in other.test}


@given(st.integers(5, 60), st.integers(5, 60), SEEDS)
def test_image_level_folds_are_stratified_to_one_image(first, second, seed):
    labels, groups = singly({"a": first, "b": second})
    splits = folds(labels, groups, 5, seed, validation=False)
    assert not any(split.validation for split in splits)
    for counted in ("a", "b", "ab"):
        counts = [sum(labels[index] in counted for index in split.test) for split in splits]
        assert max(counts) - min(counts) <= 1


@pytest.mark.parametrize("seed", range(3))
def test_folds_are_scikit_learns(seed):
    # Every patient has another number of images, so no tie is left to the seed.
    items = [("ab"[size % 2], f"patient{size}") for size in range(1, 13) for _ in range(size)]
    labels, groups = zip(*items, strict=True)
    expected = [test.tolist() for _, test in StratifiedGroupKFold(4).split(labels, labels, groups)]
    assert [split.test for split in folds(labels, groups, 4, seed)] == expected


def test_an_image_level_hold_out_has_the_shares_asked_for():
    labels, groups = singly({"a": 100, "b": 250})
    (split,) = hold_outs(labels, groups, 0.3, 1, seed=0)
    assert Counter(labels[index] for index in split.test) == {"a": 30, "b": 75}
    assert Counter(labels[index] for index in split.validation) == {"a": 14, "b": 35}


def test_repeats_and_seeds_give_other_test_sets():
    labels, groups = singly({"a": 3, "b": 3})
    assert len({tuple(split.test) for split in hold_outs(labels, groups, 0.3, 6, 0)}) == 6
    labels, groups = singly({"a": 20, "b": 20})
    assert folds(labels, groups, 2, seed=0) != folds(labels, groups, 2, seed=1)


def test_a_class_in_one_group_pins_that_group():
    labels, groups = list("ababab" + "ac"), list("ppqqrr" + "ss")
    assert untested_classes(labels, groups) == ["c"]
    assert all({6, 7} <= set(split.train) for split in folds(labels, groups, 3, 0))


def test_too_few_groups_give_no_validation_part():
    (split,) = hold_outs(*singly({"a": 2, "b": 2}), 0.5, 1, 0)
    assert [len(part) for part in split] == [2, 0, 2]


@pytest.mark.parametrize(
    ("labels", "groups", "count", "message"),
    [
        ("aabb", "pqrs", 5, r"too few groups for 5 folds: only 4 can be tested, \['p', 'q'"),
        ("aabb", "pqrr", 2, r"class 'b' has only \['r'\]"),
        ("aabbcc", "pqqrrp", 2, "leave none of .* for training"),
        ("aabb", "pqrs", 1, "2 folds or more, got 1"),
    ],
)
def test_impossible_folds_name_the_cause(labels, groups, count, message):
    with pytest.raises(ValueError, match=message):
        folds(list(labels), list(groups), count, seed=0)
