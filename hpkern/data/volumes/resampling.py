"""Moving a volume's values to another grid."""

import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern.data.volumes.grid import MAX_VOXELS, Grid
from hpkern.data.volumes.volume import Volume

_SLAB_VOXELS = 2**17  # fastest of 2¹⁵ to 2¹⁹, for 160×192×224 on two Zen 5 cores


def resample(volume: Volume, grid: Grid, fill: float | None = 0) -> Volume:
    """The volume as seen on another grid, by the rules of `sample`.

    Flips, swaps of axes, crops and pads copy values exactly. To undo any chain of grids, resample
    the result to the first one.
    """
    if math.prod(grid.shape) > MAX_VOXELS:
        raise ValueError(
            f"resampling {volume.grid} would give {grid}, past the limit of {MAX_VOXELS:,} voxels"
        )
    mapping = np.linalg.solve(volume.affine, grid.affine)[:3]
    crossed = np.abs(mapping[:, :3]) * grid.shape > 1e-4
    if (crossed.sum(0) == 1).all() and (crossed.sum(1) == 1).all():
        values = _resample_by_axis(volume.values, mapping, crossed.argmax(0), grid.shape, fill)
    else:
        values = volume.values.new_empty(*volume.values.shape[:-3], *grid.shape)
        for rows, positions in slabs(grid.shape, mapping, values.device):
            values[..., rows, :, :] = sample(volume.values, positions, fill)
    return Volume(values, grid.affine, grid.header)


def sample(values: Tensor, positions: Tensor, fill: float | None = 0) -> Tensor:
    """Read (..., D, H, W) values at (3, d, h, w) voxel positions, as ITK does.

    Floats are blended linearly. Integers take the nearest voxel, with halves rounded up. The
    outermost voxels reach half a voxel outwards, and beyond them lies `fill`. With None they
    reach without end.
    """
    sizes = positions.new_tensor(values.shape[-3:]).view(3, 1)
    from_edge = positions.flatten(1) + 0.5
    if values.is_floating_point():
        found = _blend(values, (from_edge * (2 / sizes)).sub_(1), math.prod(positions.shape[1:-1]))
    else:
        _, height, width = values.shape[-3:]
        nearest = from_edge.floor().clamp_(min=0).minimum(sizes - 1).nan_to_num_()
        index = positions.new_tensor([height * width, width, 1]) @ nearest
        found = values.flatten(-3).index_select(-1, index.long())
    if fill is not None:
        inside = (from_edge.amin(0) >= 0) & ((from_edge - sizes).amax(0) < 0)
        found = found.where(inside, fill)
    return found.reshape(*values.shape[:-3], *positions.shape[1:])


def _blend(values: Tensor, unit: Tensor, lines: int) -> Tensor:
    """(C, n) values at (3, n) places, where -1 and 1 are the volume's faces."""
    # On a CPU, grid_sample shares only a batch between its threads, so each line is an item.
    grid = unit.to(values.dtype).flip(0).T.view(lines, 1, 1, -1, 3)
    channels = values.reshape(-1, *values.shape[-3:]).expand(lines, -1, -1, -1, -1)
    found = F.grid_sample(channels, grid, padding_mode="border", align_corners=False)
    return found.transpose(0, 1).flatten(1)


def slabs(
    shape: tuple[int, ...], mapping: np.ndarray, device: torch.device | None = None
) -> Iterator[tuple[slice, Tensor]]:
    """Runs of a grid's first axis, each with its indices under an affine map: (3, d, H, W) float64.

    Whole, these positions would take six times the memory of the image.
    """
    columns = torch.tensor(mapping[:3].T, dtype=torch.float64, device=device)
    i, j, k, offset = columns.reshape(4, 3, 1, 1, 1)
    first, second, third = (torch.arange(size, device=device) for size in shape)
    plane = second[:, None] * j + third * k + offset
    step = max(1, _SLAB_VOXELS // (shape[1] * shape[2]))
    for start in range(0, shape[0], step):
        rows = slice(start, start + step)
        yield rows, first[rows, None, None] * i + plane


def _resample_by_axis(
    values: Tensor,
    mapping: np.ndarray,
    sources: np.ndarray,
    shape: tuple[int, ...],
    fill: float | None,
) -> Tensor:
    """For grids with parallel axes: new axis `a` runs along old axis `sources[a]`."""
    leading = values.ndim - 3
    permuted = values.permute(*range(leading), *(leading + sources).tolist())
    values = permuted.clone(memory_format=torch.contiguous_format)
    growth = np.divide(shape, values.shape[-3:])
    for axis in np.argsort(growth).tolist():  # shrinking first keeps the steps small
        step, start = mapping[sources[axis], [axis, 3]]
        values = _resample_axis(values, axis - 3, start + step * np.arange(shape[axis]), fill)
    return values


def _resample_axis(values: Tensor, axis: int, positions: np.ndarray, fill: float | None) -> Tensor:
    size = values.shape[axis]
    halves = np.round(2 * positions) / 2
    positions = np.where(np.abs(positions - halves) < 1e-4, halves, positions)
    if np.array_equal(positions, np.arange(size)):
        return values
    outside = np.flatnonzero((positions < -0.5) | (positions >= size - 0.5))
    positions = positions.clip(0, size - 1)

    def take(indices: np.ndarray) -> Tensor:
        index = torch.tensor(indices, dtype=torch.long, device=values.device)
        return values[(..., index) + (slice(None),) * (-1 - axis)]

    if values.is_floating_point() and (positions % 1).any():
        weights = values.new_tensor(positions % 1).view(-1, *[1] * (-1 - axis))
        result = take(np.floor(positions)).lerp_(take(np.ceil(positions)), weights)
    else:
        result = take(np.floor(positions + 0.5))
    if fill is None:
        return result
    return result.index_fill_(axis, torch.tensor(outside, device=values.device), fill)
