"""The entry point, which sets up a process that does nothing but run one command."""

import atexit
import gc
import os
import sys

from hpkern.cli import app

_SHORT_COMMANDS = ("explain", "register", "segment", "stain")


def main() -> None:
    if len(sys.argv) > 1 and sys.argv[1] in _SHORT_COMMANDS:
        # Importing PyTorch makes many objects that never become garbage. Collecting less often,
        # and not at exit, saves up to a second of searching through them.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch's switch for huge pages
    app(prog_name="hpkern")
