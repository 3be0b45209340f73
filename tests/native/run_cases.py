"""`hpkern check` on a test-only build of an extension, in a process that may crash.

python -m tests.native.run_cases FOLDER EXTENSION [name-filter]

The filter "fuzz=N" runs N calls of fuzz.py instead.
"""

import sys
from pathlib import Path

from tests import native_build
from tests.commands import python


def in_subprocess(folder, extension, only="", **environment):
    """Return the exit status and the output."""
    done = python("-m", __name__, folder, extension, only, **environment)
    return done.returncode, done.stdout + done.stderr


def main(folder, extension, only=""):
    from hpkern._runtime import backends, native
    from hpkern.check import report
    from tests.native import fuzz

    module = native_build.load(Path(folder), extension)
    native.extension = lambda _: module
    backends.device_type = lambda _: "cpu"
    backend = "cuda" if "cuda" in extension else "cpu"
    if only.startswith("fuzz="):
        calls = int(only.removeprefix("fuzz="))
        assert fuzz.run(backend, range(calls)) > calls // 2
    else:
        report.run([backend], only)


if __name__ == "__main__":
    main(*sys.argv[1:])
