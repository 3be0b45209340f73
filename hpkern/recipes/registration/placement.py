"""How volumes become the network's inputs, in training and afterwards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F

from hpkern.data.volumes import Grid, Volume, normalize, resample
from hpkern.models.warping import Padding

MOST_VOXELS = 512**3


@dataclass(frozen=True)
class Placement:
    """Canonical axes at one spacing, with the centres of the fields of view on one another.

    It is saved with the results.
    """

    spacing: tuple[float, ...]
    shape: tuple[int, ...]
    """Of the training pairs."""
    padding: Padding
    rescale: str

    def shape_for(self, *grids: Grid) -> tuple[int, ...]:
        """The smallest box that holds these grids whole, and the training box."""
        shapes = [self.shape, *(self._spaced(grid).shape for grid in grids)]
        shape = tuple(map(max, zip(*shapes, strict=True)))
        if math.prod(shape) > MOST_VOXELS:
            raise ValueError(
                f"at a spacing of {self.spacing} mm the network would need {shape} voxels, past "
                f"the limit of {MOST_VOXELS:,}; check the voxel size, or use a larger --spacing"
            )
        return shape

    def scale(self, image: Volume) -> Volume:
        """Intensities in [0, 1]."""
        low, high = image.values.aminmax()
        return image if self.rescale == "if-needed" and low >= 0 and high <= 1 else normalize(image)

    def place(self, volume: Volume, shape: Sequence[int]) -> Volume:
        """An image, scaled, or a label map in a centred box. Its affine says where that lies."""
        is_image = volume.values.is_floating_point()
        spaced = resample(self.scale(volume) if is_image else volume, self._spaced(volume.grid))
        margins = [new - old for new, old in zip(shape, spaced.grid.shape, strict=True)]
        sides = [side for total in reversed(margins) for side in (total // 2, total - total // 2)]
        mode = "replicate" if is_image and self.padding == "border" else "constant"
        values = F.pad(spaced.values[None], sides, mode)[0].contiguous()
        return Volume(values, spaced.grid.with_shape(shape).affine)

    def _spaced(self, grid: Grid) -> Grid:
        return grid.canonical().with_spacing(self.spacing)
