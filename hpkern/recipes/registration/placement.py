"""How volumes become the network's inputs, in training and afterwards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

from hpkern.data.volumes import Grid, Volume, normalize, resample
from hpkern.data.volumes.intensities import smooth_for

MAX_VOXELS = 512**3


@dataclass(frozen=True)
class Placement:
    """Canonical axes at one spacing, in a box around the centre of the fixed image.

    It is saved with the results.
    """

    spacing: tuple[float, ...]
    shape: tuple[int, ...]
    """The box of the training pairs."""
    padding: Literal["border", "zeros"]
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

    def centring(self, moving: Grid, fixed: Grid, shape: Sequence[int]) -> np.ndarray:
        """The alignment that puts the fixed image's box of this shape on the moving image's."""
        return self.grid_for(moving, shape).affine @ np.linalg.inv(
            self.grid_for(fixed, shape).affine
        )

    def prepare(self, volume: Volume) -> Volume:
        """A label map as it is, and an image scaled and smoothed for the network's voxels."""
        if not volume.values.is_floating_point():
            return volume
        scaled = self.scale(volume)
        return scaled if self.format == 1 else smooth_for(scaled, self._spaced(volume.grid))

    def place(self, prepared: Volume, box: Grid, alignment: np.ndarray | None = None) -> Tensor:
        """As (1, D, H, W) in the fixed image's box. A moving volume needs its alignment."""
        grid = box if alignment is None else Grid(box.shape, alignment @ box.affine)
        has_border = prepared.values.is_floating_point() and self.padding == "border"
        return resample(prepared, grid, None if has_border else 0).values[None]

    def _spaced(self, grid: Grid) -> Grid:
        return grid.canonical().with_spacing(self.spacing)
