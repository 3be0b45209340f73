from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpkern.data.volumes import split_volumes
from hpkern.data.volumes.case import Case, VolumeSet


@given(
    st.lists(st.integers(1, 3), min_size=3, max_size=40), st.integers(0, 99), st.floats(0.01, 0.8)
)
def test_splits_keep_subjects_whole(sizes, seed, test):
    cases = [Case(f"{s}.{i}", str(s), Path()) for s, size in enumerate(sizes) for i in range(size)]
    split = split_volumes(VolumeSet(Path(), tuple(cases)), seed, test=test)
    subjects = [{case.subject for case in part} for part in split.values()]
    assert all(subjects) and sum(map(len, subjects)) == len(sizes)
    assert sum(map(len, split.values())) == len(cases)
    assert abs(len(subjects[2]) - test * len(sizes)) <= 2
    reordered = split_volumes(VolumeSet(Path(), tuple(cases[::-1])), seed, test=test)
    assert reordered["test"] == split["test"][::-1]


def test_splits_follow_the_seed_and_need_enough_subjects():
    cases = tuple(Case(str(n), str(n), Path()) for n in range(20))
    found = VolumeSet(Path(), cases)
    assert split_volumes(found, 0) != split_volumes(found, 1)
    assert not split_volumes(found, 0, validation=0)["validation"]
    with pytest.raises(ValueError, match=r"too few subjects.*got 2"):
        split_volumes(VolumeSet(Path(), cases[:2]), 0)
    with pytest.raises(ValueError, match=r"got 0\.5 and 0\.5"):
        split_volumes(found, 0, 0.5, 0.5)
