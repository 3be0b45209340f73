"""A coarse grid of an image's pixels, on which the extent of an artefact is quick to measure."""

import numpy as np
import torch
from torch import Tensor

SIDE = 64

_PLACES = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)

# Areas of SIDE points each, as indices into a flattened grid. A square has every second point.
EDGES = np.array([np.rot90(_PLACES, turns)[0] for turns in range(4)])
SQUARES = np.lib.stride_tricks.sliding_window_view(_PLACES, (15, 15))[::7, ::7, ::2, ::2]
SQUARES = SQUARES.reshape(-1, SIDE)

# Squares of half that side, all around the edge.
_BLOCKS = _PLACES.reshape(8, 8, 8, 8).swapaxes(1, 2).reshape(8, 8, SIDE)
SMALL_SQUARES = np.concatenate([np.rot90(_BLOCKS, turns)[0, 1:] for turns in range(4)])


def grid_of(image: Tensor) -> np.ndarray:
    """(3, SIDE, SIDE) uint8 levels of a (3, H, W) image that is not empty."""
    rows, columns = ((2 * np.arange(SIDE) + 1) * side // (2 * SIDE) for side in image.shape[1:])
    if image.is_cpu and image.dtype == torch.uint8:
        return np.ascontiguousarray(image.numpy()[:, rows].take(columns, 2))
    grid = image[:, rows][:, :, columns]
    if grid.is_floating_point():
        grid = grid.float().clamp_(0, 1).mul_(255).round_()
    return grid.to("cpu", torch.uint8).contiguous().numpy()


def enlarged(mask: np.ndarray, image: Tensor) -> Tensor:
    """A mask of the grid as an (H, W) mask of its image."""
    rows, columns = (np.arange(side) * SIDE // side for side in image.shape[1:])
    return torch.from_numpy(mask.take(columns, 1).take(rows, 0)).to(image.device)


def dilated(grid: np.ndarray, radius: int) -> np.ndarray:
    """The greatest value in a square around each point, as far as the grid goes."""
    for _ in range(radius):
        across = grid.copy()
        np.maximum(across[..., 1:], grid[..., :-1], out=across[..., 1:])
        np.maximum(across[..., :-1], grid[..., 1:], out=across[..., :-1])
        grid = across.copy()
        np.maximum(grid[..., 1:, :], across[..., :-1, :], out=grid[..., 1:, :])
        np.maximum(grid[..., :-1, :], across[..., 1:, :], out=grid[..., :-1, :])
    return grid


def eroded(mask: np.ndarray, radius: int) -> np.ndarray:
    return ~dilated(~mask, radius)


def regions(mask: np.ndarray) -> np.ndarray:
    """A number for each connected region of the mask, and 0 outside it."""
    numbers = (_PLACES + 1).astype(np.int16) * mask
    while not np.array_equal(spread := dilated(numbers, 1) * mask, numbers):
        # A number is a place, whose own number may already be greater. That saves most rounds.
        numbers = np.append(0, spread).astype(np.int16).take(spread)
    return numbers
