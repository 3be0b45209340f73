"""Temporary storage on disk, for arrays that would not all fit in memory."""

import os
import shutil
import tempfile
import weakref
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np

from hpkern._files import WriteError


class Scratch:
    """Numbered slots in a nameless file, which is freed however the process ends.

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
        start, data = slot * self._slot_bytes + offset, np.ascontiguousarray(values).data.cast("B")
        try:
            while data:  # a write that meets a full disk is cut short, and only the next one fails
                written = os.pwrite(self._descriptor, data, start)
                start, data = start + written, data[written:]
        except OSError as error:
            raise WriteError(
                f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a larger disk"
            ) from error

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
