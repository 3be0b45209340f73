"""The frozen trunk's features of each image, computed once."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from hpkern.data.images.image_set import ImageSet
from hpkern.data.scratch import Scratch
from hpkern.recipes.cam_audit.settings import Settings
from hpkern.recipes.runner import Run, seeded
from hpkern.stain.groups import augmentation

# On two cores, ResNet-50 was as fast in batches of 4 as of 16. The GPU's figure is not measured.
_BATCH_PIXELS = {"cpu": 8 * 224**2, "cuda": 64 * 224**2}
_SHARE_OF_FREE_DISK = 0.5


class Features:
    """Feature maps by key: `copy × images + index`, where copy 0 is not augmented.

    They are many times the size of pooled features, so they are kept on disk. Those that do not fit
    there are computed again when asked for, as are all on a GPU, which should outrun a disk.
    """

    def __init__(self, run: Run, settings: Settings, images: ImageSet, network: nn.Module) -> None:
        """`network` takes uint8 images."""
        self.run, self.images, self.network = run, images, network.to(run.device).eval()
        self.augment = augmentation(settings.augment) if settings.augmented_copies else None
        # A linear head needs no more of an augmented copy than its pooled features.
        kept_copies = 1 + settings.augmented_copies if settings.last_convolution else 1
        self.batch_size = math.ceil(_BATCH_PIXELS[run.device.type] / max(settings.size, 224) ** 2)
        channels, *positions = self._compute([0]).shape[1:]
        self._shape = (*positions, channels)
        slot_bytes = 4 * math.prod(self._shape)
        room = int(_SHARE_OF_FREE_DISK * Scratch.free_bytes() / run.machine.processes) // slot_bytes
        self._slots = min(room, kept_copies * len(images)) if run.device.type == "cpu" else 0
        self._scratch = Scratch(self._slots, slot_bytes)
        self._kept: set[int] = set()

    def __call__(self, keys: Tensor) -> Tensor:
        """(N, C, h, w), float32 and channels-last."""
        wanted = keys.tolist()
        if not self._slots:
            return self._compute(wanted)
        values = np.empty((len(wanted), *self._shape), dtype=np.float32)
        missing = []
        for row, key in enumerate(wanted):
            if key in self._kept:
                self._scratch.read_into(key, values[row])
            else:
                missing.append(row)
        if missing:
            values[missing] = self._compute([wanted[row] for row in missing]).permute(0, 2, 3, 1)
        for row in missing:
            if wanted[row] < self._slots:
                self._scratch.write(wanted[row], values[row])
                self._kept.add(wanted[row])
        return torch.from_numpy(values).permute(0, 3, 1, 2)

    def pooled(self, copy: int) -> Tensor:
        """Every image's mean over positions, (N, C, 1, 1)."""
        keys = range(copy * len(self.images), (copy + 1) * len(self.images))

        def pool(batch: Tensor) -> Tensor:
            return self(batch).mean((2, 3), keepdim=True)

        return torch.stack(self.run.evaluate(self.network, keys, pool, self.batch_size))

    @torch.no_grad()
    def _compute(self, keys: list[int]) -> Tensor:
        pixels = torch.stack([self._image(key) for key in keys]).to(self.run.device)
        with self.run.machine.autocast():
            return self.network(pixels).float()

    def _image(self, key: int) -> Tensor:
        copy, index = divmod(key, len(self.images))
        image = self.images.image(index)
        if not copy or self.augment is None:
            return image
        with seeded(self.run.settings.seed, copy, index), torch.autocast("cpu", enabled=False):
            return self.augment(image)
