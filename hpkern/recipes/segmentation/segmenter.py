"""How a volume becomes the network's input, and its output a label map in the volume's grid."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from hpkern.data.volumes import Grid, Volume, normalize, resample
from hpkern.data.volumes.grid import MAX_VOXELS
from hpkern.recipes.segmentation.network import class_scores

MAX_SCORES = 2**32  # classes × voxels, which sliding windows hold at once in float32


@dataclass(frozen=True)
class Segmenter:
    """What training fixed about the data. It is saved with the results."""

    spacing: tuple[float, ...]
    patch: tuple[int, ...]
    label_ids: tuple[int, ...]
    """The label id of each class, starting with the background's 0."""

    def working_grid(self, grid: Grid) -> Grid:
        """Canonical axes at the training spacing, padded to hold a patch."""
        spaced = grid.canonical().with_spacing(self.spacing)
        padded = spaced.with_shape(tuple(map(max, spaced.shape, self.patch)))
        classes = len(self.label_ids)
        if math.prod(padded.shape) > (most := min(MAX_VOXELS, MAX_SCORES // classes)):
            raise ValueError(
                f"{padded} is past the limit of {most:,} voxels for {classes} classes; "
                "check the voxel size in the header, or train with a larger --spacing"
            )
        return padded

    def prepare(self, image: Volume) -> Volume:
        grid = self.working_grid(image.grid)
        return resample(normalize(image), grid)

    @torch.no_grad()
    def segment(self, network: nn.Module, image: Volume) -> Volume:
        """Scores rather than labels are resampled, which keeps boundaries smooth."""
        prepared = self.prepare(image)
        best = torch.full(image.grid.shape, -math.inf)
        labels = torch.zeros(image.grid.shape, dtype=torch.int32)
        all_scores = class_scores(network, prepared.values, self.patch)
        for label, scores in zip(self.label_ids, all_scores, strict=True):
            scores = resample(prepared.with_values(scores), image.grid).values
            labels.masked_fill_(scores > best, label)
            torch.maximum(best, scores, out=best)
        return image.with_values(labels)
