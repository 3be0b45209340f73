"""Comparing a pair at one resolution."""

import numpy as np
import torch
from torch import Tensor

from hpkern.ops.spatial.functional import gaussian_smooth, local_ncc, mutual_information, warp
from hpkern.registration.images import Image
from hpkern.registration.intensities import Scan

_BINS = 32
_FLAT = 0.005  # a standard deviation, of intensities from 0 to 1


class Measure:
    """How alike other images are to one scan: by local correlation, or by mutual information.

    Attributes:
        weight: How much each voxel counts, (1, 1, D, H, W).
    """

    def __init__(self, scan: Scan, by_correlation: bool, radius: int) -> None:
        self.target, self.by_correlation = scan.image.batch, by_correlation
        self.window = _window_for(scan.image, radius)
        self.weight = torch.ones_like(self.target) if scan.mask is None else scan.mask.batch
        if by_correlation:
            self.weight = _useful_windows(self.target, self.window) * self.weight

    def loss(self, images: Tensor, weights: Tensor) -> Tensor:
        """For each of a batch: minus the mean squared correlation, or minus the information."""
        pair = images, self.target.expand_as(images)
        if self.by_correlation:
            return local_ncc(*pair, self.window, weight=weights, reduction="none")[:, 0]
        return mutual_information(
            *pair, _BINS, value_range=(0, 1), weight=weights, reduction="none"
        )[:, 0]


def _window_for(image: Image, radius: int) -> list[int]:
    """A window that is about a cube in millimetres, and leaves room to move in a thin image."""
    finest = image.spacing[np.greater(image.shape, 1)].min(initial=np.inf)
    radii = np.rint(radius * finest / image.spacing).clip(1, radius)
    radii = radii.clip(max=(np.array(image.shape) - 1) // 4)
    if not radii.any():
        radii[np.argmax(image.shape)] = 1
    return (2 * radii.astype(int) + 1).tolist()


def _useful_windows(image: Tensor, window: list[int]) -> Tensor:
    """False where a window is nearly flat, or would take the end of the image for an edge.

    A window that barely touches an object correlates by chance, and drags the other image into it.
    """
    is_useful = local_variance(image, [(side - 1) / 5 for side in window]) > _FLAT**2
    for axis, side in enumerate(window, 2):
        if image.shape[axis] >= side:
            is_useful.narrow(axis, 0, side // 2).zero_()
            is_useful.narrow(axis, image.shape[axis] - side // 2, side // 2).zero_()
    return is_useful


def local_variance(image: Tensor, sigma: float | list[float]) -> Tensor:
    return gaussian_smooth(image.square(), sigma).sub_(gaussian_smooth(image, sigma).square_())


def coverage(source: Scan, target: Image, mapping: Tensor, field: Tensor | None = None) -> Tensor:
    """How much the source's field of view and mask count at each target voxel: (K, 1, D, H, W)."""
    mask = torch.ones_like(source.image.batch) if source.mask is None else source.mask.batch
    shared = mask.expand(len(mapping), -1, -1, -1, -1)
    return warp(shared, field, "zeros", affine=mapping, size=target.shape)


class Comparison:
    """Small copies of two scans, which are compared under a stack of alignments at once.

    An alignment is a 4×4 matrix from the target's millimetres to the source's.
    """

    def __init__(
        self, source: Scan, target: Scan, size: float, by_correlation: bool = True
    ) -> None:
        self.source, self.target, self.size = source.shrunk(size), target.shrunk(size), size
        self.measure = Measure(self.target, by_correlation, radius=2)
        near_foreground = gaussian_smooth(self.target.foreground()[None, None], 1) > 0.05
        self.weight = self.measure.weight * near_foreground

    def mappings(self, alignments: np.ndarray) -> Tensor:
        """From the target's indices to the source's."""
        return self.source.image.indices_of(alignments @ self.target.image.affine)

    def weights(self, mappings: Tensor, field: Tensor | None = None) -> Tensor:
        return coverage(self.source, self.target.image, mappings, field).mul_(self.weight)

    def overlap(self, weights: Tensor) -> np.ndarray:
        """The share of the target's foreground that the source covers."""
        return (weights.sum((1, 2, 3, 4)) / self.weight.sum().clamp(min=1e-6)).numpy(force=True)

    def similarity(self, mappings: Tensor, weights: Tensor, field: Tensor | None = None) -> Tensor:
        """From 0 to 1, under each mapping."""
        source = self.source.image.batch.expand(len(mappings), -1, -1, -1, -1)
        seen = warp(source, field, "border", affine=mappings, size=self.target.image.shape)
        loss = self.measure.loss(seen, weights)
        # Two normal variables with this much information would have this squared correlation.
        return -loss if self.measure.by_correlation else 1 - (2 * loss).exp()
