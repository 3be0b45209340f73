"""Resized images and masks, decoded once and kept on disk, so that memory does not grow."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from hpkern._files import WriteError
from hpkern.data.contents import Content, content_of
from hpkern.data.folders import first_few
from hpkern.data.images.files import read_image_and_bits, read_mask, resize_image
from hpkern.data.images.record import Record
from hpkern.data.scratch import Scratch

_QUEUED = 256  # images handed to the threads at a time, so that Ctrl-C need not wait for all


class Original(NamedTuple):
    """An image and its mask at full size. Duplicates have equal digests, whatever their format."""

    image: Content
    mask: Content | None
    nbytes: int
    bits_needed: int | None


class ImageCache:
    """
    Attributes:
        bits: The one depth of all 16-bit images that state none, if there are any. Judged alone, a
            dim image would be brightened up to the level of a bright one.
    """

    def __init__(self, records: Sequence[Record], size: int) -> None:
        self.size, self._mask_offset = size, 3 * size * size
        planes = 4 if any(record.mask for record in records) else 3
        self._scratch = Scratch(len(records), planes * size * size)
        self.bits: int | None = None
        self.originals = self._fill(list(enumerate(records)))
        needs = [each.bits_needed or 0 for each in self.originals]
        self.bits = max(needs, default=0) or None
        dim = [(at, records[at]) for at, bits in enumerate(needs) if 0 < bits < (self.bits or 0)]
        for (index, _), original in zip(dim, self._fill(dim), strict=True):
            self.originals[index] = original

    def image(self, index: int) -> torch.Tensor:
        """uint8, (3, size, size)."""
        pixels = np.empty((self.size, self.size, 3), dtype=np.uint8)
        self._scratch.read_into(index, pixels)
        return torch.from_numpy(pixels).permute(2, 0, 1)

    def mask(self, index: int) -> torch.Tensor:
        """bool, (size, size)."""
        pixels = np.empty((self.size, self.size), dtype=np.uint8)
        self._scratch.read_into(index, pixels, self._mask_offset)
        return torch.from_numpy(pixels > 0)

    def _fill(self, records: Sequence[tuple[int, Record]]) -> list[Original]:
        originals, faults = [], []
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for start in range(0, len(records), _QUEUED):
                queued = records[start : start + _QUEUED]
                for job in [pool.submit(self._store, *each) for each in queued]:
                    try:
                        originals.append(job.result())
                    except WriteError:
                        raise
                    except (OSError, ValueError) as error:
                        faults.append(error)
        if faults:
            raise ValueError(first_few(faults, "\n"))
        return originals

    def _store(self, index: int, record: Record) -> Original:
        (image, bits_needed), in_mask = read_image_and_bits(record.path, self.bits), None
        self._scratch.write(index, resize_image(image, self.size))
        if record.mask:
            mask = read_mask(record.mask)
            if mask.shape != image.shape[:2]:
                raise ValueError(
                    f"the mask {record.mask} is {mask.shape[1]}×{mask.shape[0]}, "
                    f"but its image is {image.shape[1]}×{image.shape[0]}"
                )
            self._scratch.write(index, resize_image(mask, self.size), self._mask_offset)
            in_mask = content_of(record.mask, mask)
        return Original(content_of(record.path, image), in_mask, image.nbytes, bits_needed)
