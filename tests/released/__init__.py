"""What each release wrote to disk, with the results that it got from those files.

Every later version must open these files and get the same results. When you release, run
`python -m tests.released.store` and commit the new folder. Never change an older one.
"""

from pathlib import Path

ROOT = Path(__file__).parent
RELEASES = sorted(ROOT.glob("*.*.*/"))


def stored(pattern, release="*.*.*"):
    """The matching paths of the releases, as arguments for `pytest.mark.parametrize`."""
    paths = sorted(ROOT.glob(f"{release}/{pattern}"))
    assert paths, f"no release has {pattern}"
    return {"argvalues": paths, "ids": [path.relative_to(ROOT).as_posix() for path in paths]}
