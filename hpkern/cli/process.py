"""The entry point, which sets up a process that does nothing but run one command."""

import atexit
import ctypes
import gc
import os
import sys

from hpkern.cli import app
from hpkern.cli.batch import finish_together

_SHORT_COMMANDS = ("apply", "explain", "nnunet", "register", "segment", "stain")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of <malloc.h>


def main() -> None:
    if len(sys.argv) > 1 and sys.argv[1] in _SHORT_COMMANDS:
        # Importing PyTorch makes many objects that never become garbage. Collecting less often,
        # and not at exit, saves up to a second of searching through them.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch's switch for huge pages
    if sys.argv[1:3] == ["nnunet", "predict"]:
        _reuse_freed_memory()
    try:
        app(prog_name="hpkern")
    except SystemExit as ending:
        finish_together(has_failed=ending.code == 1)
        raise


def _reuse_freed_memory() -> None:
    """Have glibc keep a network's freed tensors for the next window.

    Otherwise the system clears fresh pages for each one, which takes a sixth of the time. Whole
    volumes are larger than the first limit, and still go back at once.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and mallopt(_M_MMAP_THRESHOLD, 256 << 20):
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
