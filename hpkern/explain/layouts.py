"""Working out, from a layer's responses to noise, how its output lies over the input."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from hpkern.explain.probing import BANDS, Response, Responses, possible_channel_axes

Shape = tuple[int, ...]

_MAX_EXTRA_TOKENS = 8  # class, distillation and register tokens

# A contrast rises by 2 along an axis at most. In the last layer of pretrained ResNets and ViTs at
# their usual size it rises by more than 1.
_MIN_RISE = 0.3
_CLEAR_RISE = 0.8
_CERTAIN_RISE = 1.6
_MIN_EXPLAINED_VARIANCE = 0.6


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to view a layer's output as (N, C, *positions), with the input's axes and directions.

    Attributes:
        input_shape: The shape of the batch that the layout was measured on.
        input_channel_axis: Where the input has its channels; its other axes are the positions.
        channel_axis: Where the output has them, 1 or -1.
        size: The lengths of the output's other axes, apart from the batch.
        grid: The positions' lengths. They differ from `size` for a sequence of tokens.
        first_token: How many tokens come before the grid's.
        order: For each position axis of the input, the axis of the grid that follows it.
        flipped: The position axes that the grid follows backwards.
    """

    input_shape: Shape
    input_channel_axis: int
    channel_axis: int
    size: Shape
    grid: Shape
    first_token: int = 0
    order: Shape = ()
    flipped: Shape = ()

    @property
    def has_extra_tokens(self) -> bool:
        return math.prod(self.size) > math.prod(self.grid)

    @property
    def is_sequence(self) -> bool:
        """Whether the output is (N, tokens, C), as in a transformer or a recurrent network."""
        return len(self.size) == 1 and self.channel_axis == -1

    @property
    def is_resizable(self) -> bool:
        """Whether it can hold for inputs of other sizes. A tiny grid says too little about them."""
        return self.size == self.grid and max(self.grid) > 2

    def fits(self, output: Tensor, inputs: Tensor) -> bool:
        """Whether the output has the size that was measured, or has grown with the input."""
        if output.dim() != 2 + len(self.size) or len(output) != len(inputs):
            return False
        size = output.movedim(self.channel_axis, 1).shape[2:]
        if inputs.shape[1:] == self.input_shape[1:]:
            return size == self.size
        if inputs.shape[self.input_channel_axis] != self.input_shape[self.input_channel_axis]:
            return False
        axes = _position_axes(inputs.dim(), self.input_channel_axis)
        scales = (inputs.shape[axis] / self.input_shape[axis] for axis in axes)
        # Both lengths were rounded to whole positions.
        return all(
            abs(size[grid_axis] - scale * self.size[grid_axis]) < 1 + scale
            for grid_axis, scale in zip(self.order, scales, strict=True)
        )

    def view(self, output: Tensor) -> Tensor:
        features = output.movedim(self.channel_axis, 1)
        if self.size != self.grid:
            features = features.narrow(2, self.first_token, math.prod(self.grid))
            features = features.unflatten(2, self.grid)
        if self.order:
            features = features.permute(0, 1, *(2 + axis for axis in self.order))
        return features.flip([2 + axis for axis in self.flipped]) if self.flipped else features


def infer_layout(responses: Responses, input_shape: Shape) -> Layout | None:
    """The layout that the responses support best, or None if they support none."""
    for extra_tokens in range(_MAX_EXTRA_TOKENS + 1):
        scored = [
            found
            for channel_axis, response in responses.items()
            for layout in _possible_layouts(response, channel_axis, input_shape, extra_tokens)
            if (found := _orient(layout, response))
        ]
        if scored:
            return max(scored, key=lambda found: found[0])[1]
    return None


def _position_axes(dims: int, channel_axis: int) -> list[int]:
    return [axis for axis in range(1, dims) if axis != channel_axis]


def _possible_layouts(
    response: Response, channel_axis: int, input_shape: Shape, extra_tokens: int
) -> Iterator[Layout]:
    """Those that the output's shape allows. Their axes are not matched to the input's yet."""
    size, axes = response.shape[2:], len(input_shape) - 2
    if extra_tokens and (len(size), channel_axis) != (1, -1):
        return
    if len(size) == axes and not extra_tokens:
        grids = [size]
    elif response.has_all_positions:
        grids = list(_factorizations(size[0] - extra_tokens, axes))
    else:
        return
    # A few channels may be in order by chance, and so pass for the positions of a short axis.
    if channel_axis == -1 and axes == 1:
        grids = [grid for grid in grids if grid[0] >= BANDS and response.shape[1] > 1]
    elif channel_axis == -1 and len(size) > 1:
        grids = [grid for grid in grids if 1 not in grid]
    for grid, input_channel_axis in itertools.product(grids, possible_channel_axes(input_shape)):
        for first_token in sorted({extra_tokens, 0}, reverse=True):
            yield Layout(input_shape, input_channel_axis, channel_axis, size, grid, first_token)


def _factorizations(product: int, factors: int) -> Iterator[Shape]:
    if factors == 1 and product > 0:
        yield (product,)
    elif factors > 1:
        for first in (each for each in range(1, product + 1) if product % each == 0):
            yield from ((first, *rest) for rest in _factorizations(product // first, factors - 1))


def _orient(layout: Layout, response: Response) -> tuple[float, Layout] | None:
    """Match each axis of the grid to one of the input. Also return how strong the evidence is."""
    input_axes = _position_axes(len(layout.input_shape), layout.input_channel_axis)
    contrasts = dict(enumerate(response.contrasts.get(axis) for axis in input_axes))
    order, flipped, rises, evidence = {}, [], [], 0.0
    for grid_axis in (axis for axis, length in enumerate(layout.grid) if length > 1):
        trends = {
            axis: _trend(layout, grid_axis, contrast, response.sampled_channels)
            for axis, contrast in contrasts.items()
            if axis not in order and contrast is not None
        }
        if not any(trends.values()):
            return None
        best = max(trends, key=lambda axis: abs(trends[axis]))
        order[best] = grid_axis
        rises.append(abs(trends[best]))
        evidence += abs(trends[best]) * math.log(layout.grid[grid_axis])
        if trends[best] < 0:
            flipped.append(best)
    if not order:
        return None

    # An axis with a single position covers the whole of whichever input axis is left.
    single = (axis for axis, length in enumerate(layout.grid) if length == 1)
    for axis in sorted(contrasts.keys() - order.keys()):
        order[axis] = next(single)
        # In raster order a contrast's deviation is about 0.3 of its rise.
        contrast = contrasts[axis]
        if (
            layout.size != layout.grid
            and contrast is not None
            and contrast.std() > 0.15 * min(rises)
        ):
            return None  # the tokens do differ along this axis
    in_order = tuple(order[axis] for axis in contrasts)
    return evidence, dataclasses.replace(layout, order=in_order, flipped=tuple(flipped))


def _trend(layout: Layout, grid_axis: int, contrast: np.ndarray, channels: int) -> float:
    """Positive if the contrast rises along this axis of the grid, negative if it falls, else 0."""
    if layout.size != layout.grid:
        contrast = contrast[layout.first_token :][: math.prod(layout.grid)].reshape(layout.grid)
    rows = contrast.swapaxes(0, grid_axis).reshape(contrast.shape[grid_axis], -1)
    if contrast.ndim > 1 and abs(rows[-1].mean() - rows[0].mean()) < _MIN_RISE / 2:
        return 0  # a shortcut: most of the grids that tokens could form end here
    bands = np.array_split(rows, min(BANDS, len(rows)))
    profile = np.array([band.mean() for band in bands])
    rise = profile[-1] - profile[0]

    # The fewer values were compared, the larger the rise that chance alone could give.
    by_chance = 8 / math.sqrt(channels * bands[-1].size)
    if abs(rise) < np.clip(by_chance, _MIN_RISE, _CERTAIN_RISE):
        return 0
    # Padding or a shift moves the extremes away from the ends, so the profile turns back.
    progress = (profile - profile[0]) / rise
    if (np.maximum.accumulate(progress) - progress).max() > 0.25:
        return 0
    # In the wrong grid, the contrast also varies along the other axes.
    if rows.mean(1).var() < _MIN_EXPLAINED_VARIANCE * rows.var():
        return 0
    # A class token responds to both ends alike, so it stands out at an end of a clear rise. In a
    # signal nothing else gives it away, since any number of tokens makes a grid.
    if abs(rise) < _CLEAR_RISE:
        return 0 if layout.has_extra_tokens and len(layout.grid) == 1 else float(rise)
    first, last = (rows[[0, -1]].mean(1) - profile[0]) / rise
    return 0 if layout.is_sequence and (first > 0.25 or last < 0.75) else float(rise)
