"""Moving a volume's values to another grid."""

import math

import numpy as np
import torch

from hpkern.data.volumes.grid import MAX_VOXELS, Grid
from hpkern.data.volumes.volume import Volume
from hpkern.ops.spatial.functional import warp

_ROUNDING = 1e-4  # voxels; headers hold float32, so grids that are meant to coincide differ by this


def resample(volume: Volume, grid: Grid, fill: float | None = 0) -> Volume:
    """The volume as seen on another grid, as ITK resamples it.

    Floats are blended linearly. Integers take the nearest voxel, with halves rounded up. The
    outermost voxels reach half a voxel outwards, and beyond them lies `fill`. With None they reach
    without end.

    Flips, swaps of axes, crops and pads copy values exactly. To undo any chain of grids, resample
    the result to the first one.
    """
    if math.prod(grid.shape) > MAX_VOXELS:
        raise ValueError(
            f"resampling {volume.grid} would give {grid}, past the limit of {MAX_VOXELS:,} voxels"
        )
    values, mapping = volume.values, np.linalg.solve(volume.affine, grid.affine)[:3]
    halves = np.round(2 * mapping) / 2
    mapping = np.where(np.abs(mapping - halves) * [*grid.shape, 1] < _ROUNDING, halves, mapping)
    is_nearest = not values.is_floating_point() or not (mapping % 1).any()
    if is_nearest and np.count_nonzero(mapping[:, :3]) == 3:
        mapping[:, 3] += _ROUNDING  # parallel grids meet at many halves, which must all round up
    real = torch.float32 if values.is_mps else torch.float64
    resampled = warp(
        volume.channels[None],
        padding="border" if fill is None else fill,
        affine=torch.tensor(mapping, dtype=real, device=values.device),
        size=grid.shape,
        mode="nearest" if is_nearest else "linear",
    )
    values = resampled.view(*values.shape[:-3], *grid.shape).to(values.dtype)
    return Volume(values, grid.affine, grid.header)
