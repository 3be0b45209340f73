"""Comparing a pair at one resolution."""

import numpy as np
import torch
from torch import Tensor

from hpkern.ops.spatial.functional import gaussian_smooth, local_ncc, warp
from hpkern.registration.images import Image
from hpkern.registration.intensities import Scan


def window_for(image: Image, radius: int) -> list[int]:
    """A window that is about a cube in millimetres, and leaves room to move in a thin image."""
    radii = np.rint(
        radius * image.spacing[np.greater(image.shape, 1)].min(initial=np.inf) / image.spacing
    )
    radii = radii.clip(1, radius).clip(max=(np.array(image.shape) - 1) // 4)
    if not radii.any():
        radii[np.argmax(image.shape)] = 1
    return (2 * radii.astype(int) + 1).tolist()


def whole_windows(scan: Scan, window: list[int]) -> Tensor:
    """The mask, less the windows that would take the end of the field of view for an edge."""
    image = scan.image
    inner = [
        slice(side // 2, size - side // 2) if size >= side else slice(size)
        for side, size in zip(window, image.shape, strict=True)
    ]
    weight = torch.zeros_like(image.batch)
    weight[..., *inner] = 1 if scan.mask is None else scan.mask.batch[..., *inner]
    return weight


def coverage(source: Scan, target: Image, mapping: Tensor, field: Tensor | None = None) -> Tensor:
    """How much the source's field of view and mask count at each target voxel: (K, 1, D, H, W)."""
    mask = torch.ones_like(source.image.batch) if source.mask is None else source.mask.batch
    shared = mask.expand(len(mapping), -1, -1, -1, -1)
    return warp(shared, field, "zeros", affine=mapping, size=target.shape)


class Comparison:
    """Small copies of two scans, which are compared under a stack of alignments at once.

    An alignment is a 4×4 matrix from the target's millimetres to the source's.
    """

    def __init__(self, source: Scan, target: Scan, size: float) -> None:
        self.source, self.target, self.size = source.shrunk(size), target.shrunk(size), size
        image = self.target.image
        self.window = window_for(image, 2)
        near_foreground = gaussian_smooth(self.target.foreground()[None, None], 1) > 0.05
        self.weight = whole_windows(self.target, self.window).mul_(near_foreground)

    def mappings(self, alignments: np.ndarray) -> Tensor:
        """From the target's indices to the source's."""
        return self.source.image.indices_of(alignments @ self.target.image.affine)

    def weights(self, mappings: Tensor, field: Tensor | None = None) -> Tensor:
        return coverage(self.source, self.target.image, mappings, field).mul_(self.weight)

    def overlap(self, weights: Tensor) -> np.ndarray:
        """The share of the target's foreground that the source covers."""
        return (weights.sum((1, 2, 3, 4)) / self.weight.sum().clamp(min=1e-6)).numpy(force=True)

    def similarity(self, mappings: Tensor, weights: Tensor, field: Tensor | None = None) -> Tensor:
        """The mean squared local correlation, from 0 to 1, under each mapping."""
        source, target = (
            each.image.batch.expand(len(mappings), -1, -1, -1, -1)
            for each in (self.source, self.target)
        )
        seen = warp(source, field, "border", affine=mappings, size=target.shape[2:])
        return -local_ncc(seen, target, self.window, weight=weights, reduction="none")[:, 0]
