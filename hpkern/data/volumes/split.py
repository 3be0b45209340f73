"""Splitting a data set of volumes by subject."""

import numpy as np

from hpkern.data.volumes.case import Case, VolumeSet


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
