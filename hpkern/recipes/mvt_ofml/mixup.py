"""Mixup (Zhang et al. 2018) as a data set four times as long."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

_COPIES = 4


class Mixup(Dataset[tuple[Tensor, Tensor]]):
    """Each image once as it is, and three times blended with another that it outweighs.

    Items are a uint8 image and its (classes,) probabilities.

    Args:
        images: Two or more items of a uint8 image and its class index.
        alpha: An image's share is max(λ, 1 − λ), with λ from Beta(alpha, alpha).
        seed: Fixes the mixtures. Without it each read draws anew, from torch's generator.
    """

    def __init__(
        self, images: Any, classes: int, alpha: float = 0.2, seed: int | None = None
    ) -> None:
        if len(images) < 2:
            raise ValueError(f"Mixup needs two images or more, got {len(images)}")
        if not alpha > 0:
            raise ValueError(f"alpha must be positive, got {alpha}")
        self.images, self.classes, self.alpha, self.seed = images, classes, alpha, seed

    def __len__(self) -> int:
        return _COPIES * len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        index, count = range(len(self))[index], len(self.images)
        image, label = self.images[index % count]
        target = torch.zeros(self.classes)
        target[label] = 1
        if index < count:
            return image, target

        seed = int(torch.randint(2**62, ())) if self.seed is None else self.seed
        random = np.random.default_rng([seed, index])
        other, other_label = self.images[(index + int(random.integers(1, count))) % count]
        share = random.beta(self.alpha, self.alpha)
        other_share = min(share, 1 - share)
        target[label] -= other_share
        target[other_label] += other_share
        return image.float().lerp_(other.float(), other_share).round_().byte(), target
