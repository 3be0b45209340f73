"""How volumes become the network's inputs, in training and afterwards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hpkern.data.volumes import Grid, Volume, normalize, resample
from hpkern.data.volumes.intensities import smooth_for
from hpkern.models.warping import Padding

MAX_VOXELS = 512**3


@dataclass(frozen=True)
class Placement:
    """Canonical axes at one spacing, with the centres of the fields of view on one another.

    It is saved with the results.
    """

    spacing: tuple[float, ...]
    shape: tuple[int, ...]
    """The box of the training pairs."""
    padding: Padding
    rescale: str
    format: int = 1
    """That of the run. Format 1 takes a CT's padding for tissue, and does not smooth."""

    def shape_for(self, *grids: Grid) -> tuple[int, ...]:
        """The smallest box that holds these grids whole, and the training box."""
        shapes = [self.shape, *(self._spaced(grid).shape for grid in grids)]
        shape = tuple(map(max, zip(*shapes, strict=True)))
        if math.prod(shape) > MAX_VOXELS:
            raise ValueError(
                f"at a spacing of {self.spacing} mm the network would need {shape} voxels, past "
                f"the limit of {MAX_VOXELS:,}; check the voxel size, or use a larger --spacing"
            )
        return shape

    def scale(self, image: Volume) -> Volume:
        """Intensities in [0, 1]."""
        low, high = image.values.aminmax()
        if self.rescale == "if-needed" and low >= 0 and high <= 1:
            return image
        return normalize(image, keep_padding=self.format == 1)

    def grid_for(self, grid: Grid, shape: Sequence[int]) -> Grid:
        """The box of this shape around the centre of a grid."""
        return self._spaced(grid).with_shape(shape)

    def place(self, volume: Volume, shape: Sequence[int]) -> Volume:
        """An image, scaled, or a label map in a centred box. Its affine says where that lies."""
        return self.place_on(volume, self.grid_for(volume.grid, shape))

    def place_on(self, volume: Volume, grid: Grid) -> Volume:
        if not volume.values.is_floating_point():
            return resample(volume, grid)
        scaled = self.scale(volume) if self.format == 1 else smooth_for(self.scale(volume), grid)
        return resample(scaled, grid, None if self.padding == "border" else 0)

    def _spaced(self, grid: Grid) -> Grid:
        return grid.canonical().with_spacing(self.spacing)
