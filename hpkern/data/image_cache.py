"""Resized images and masks, decoded once and kept on disk, so that memory does not grow."""

import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
import torch

from hpkern.data.image_records import Record, some_of
from hpkern.data.images import read_image, read_mask, resize_image

_QUEUED = 256  # images handed to the threads at a time, so that Ctrl-C need not wait for all


class ImageCache:
    """One slot an image, in a file without a name: it goes with the process, however that ends."""

    def __init__(self, records: Sequence[Record], size: int) -> None:
        self.size = size
        self._slot = size * size * (3 + any(record.mask for record in records))
        folder, needed = tempfile.gettempdir(), self._slot * len(records)
        if needed > (free := shutil.disk_usage(folder).free):
            raise OSError(
                f"{len(records)} images of {size}×{size} need {needed / 1e9:.1f} GB in {folder}, "
                f"which has {free / 1e9:.1f} GB free; set TMPDIR to a larger disk"
            )
        with tempfile.TemporaryFile() as file:
            self._own(os.dup(file.fileno()))
        self.digests = self._fill(records)
        """Of each image's pixels at full size; equal for duplicates, whatever their format."""

    def image(self, index: int) -> torch.Tensor:
        """uint8, (3, size, size)."""
        return self._read(index * self._slot, planes=3).permute(2, 0, 1)

    def mask(self, index: int) -> torch.Tensor:
        """bool, (size, size)."""
        return self._read(index * self._slot + 3 * self.size**2, planes=1)[..., 0] > 0

    def __getstate__(self) -> dict[str, Any]:
        """For loader workers that are spawned rather than forked."""
        return vars(self) | {"_descriptor": DupFd(self._descriptor)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._own(state["_descriptor"].detach())

    def _own(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def _read(self, offset: int, planes: int) -> torch.Tensor:
        pixels = np.empty((self.size, self.size, planes), dtype=np.uint8)
        os.preadv(self._descriptor, [pixels.data], offset)
        return torch.from_numpy(pixels)

    def _fill(self, records: Sequence[Record]) -> list[str]:
        digests, faults = [], []
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for start in range(0, len(records), _QUEUED):
                queued = enumerate(records[start : start + _QUEUED], start)
                for job in [pool.submit(self._store, *each) for each in queued]:
                    try:
                        digests.append(job.result())
                    except (OSError, ValueError) as error:
                        faults.append(error)
        if faults:
            raise ValueError(some_of(faults, "\n"))
        return digests

    def _store(self, index: int, record: Record) -> str:
        image = read_image(record.path)
        content = resize_image(image, self.size).tobytes()
        if record.mask:
            mask = read_mask(record.mask)
            if mask.shape != image.shape[:2]:
                raise ValueError(
                    f"the mask {record.mask} is {mask.shape[1]}×{mask.shape[0]}, "
                    f"but its image is {image.shape[1]}×{image.shape[0]}"
                )
            content += resize_image(mask, self.size).tobytes()
        if os.pwrite(self._descriptor, content, index * self._slot) < len(content):
            raise OSError(f"{tempfile.gettempdir()} is full; set TMPDIR to a larger disk")
        digest = hashlib.sha256(str(image.shape).encode())
        digest.update(image.data)
        return digest.hexdigest()
