"""Room on disk for what would otherwise pile up in memory."""

import os
import shutil
import tempfile
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np


class Scratch:
    """Numbered slots in a file without a name: it goes with the process, however that ends.

    Threads and loader workers may share it.
    """

    def __init__(self, slots: int, slot_bytes: int) -> None:
        self.require(slots * slot_bytes)
        self._slot_bytes = slot_bytes
        with tempfile.TemporaryFile() as file:
            self._own(os.dup(file.fileno()))

    @staticmethod
    def free_bytes() -> int:
        return shutil.disk_usage(tempfile.gettempdir()).free

    @classmethod
    def require(cls, needed: int) -> None:
        if needed > (free := cls.free_bytes()):
            raise OSError(
                f"{needed / 1e9:.3g} GB are needed in {tempfile.gettempdir()}, "
                f"which has {free / 1e9:.3g} GB free; set TMPDIR to a larger disk"
            )

    def write(self, slot: int, values: np.ndarray, offset: int = 0) -> None:
        start = slot * self._slot_bytes + offset
        if os.pwrite(self._descriptor, np.ascontiguousarray(values).data, start) < values.nbytes:
            raise OSError(f"{tempfile.gettempdir()} is full; set TMPDIR to a larger disk")

    def read_into(self, slot: int, values: np.ndarray, offset: int = 0) -> None:
        os.preadv(self._descriptor, [values.data], slot * self._slot_bytes + offset)

    def __getstate__(self) -> tuple[int, Any]:
        """For loader workers that are spawned rather than forked."""
        return self._slot_bytes, DupFd(self._descriptor)

    def __setstate__(self, state: tuple[int, Any]) -> None:
        self._slot_bytes, duplicate = state
        self._own(duplicate.detach())

    def _own(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
