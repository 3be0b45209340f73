"""What a data file held when it was read, so that a change can be noticed."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Content(NamedTuple):
    file: Path
    digest: str


Contents = Mapping[str, Content]
"""Its keys are names that stay the same when the data set is moved."""


def content_of(file: Path, *arrays: np.ndarray) -> Content:
    """The digest is of the decoded arrays, so saving the file in another format keeps it."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(str(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return Content(file, digest.hexdigest())


def changes(before: Mapping[str, str], now: Contents) -> list[str]:
    """A phrase for each difference from the digests `before`."""
    found = [
        f"{file} {'differs' if name in before else 'is new'}"
        for name, (file, digest) in now.items()
        if before.get(name) != digest
    ]
    return list(dict.fromkeys(found)) + [
        f"the {name} is gone" for name in before if name not in now
    ]
