"""Layouts of (N, C, ...) tensors, for kernels that see them as (N, C, voxels)."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hpkern._runtime.caching import cached
from hpkern._runtime.memory import with_huge_pages


class Layout(NamedTuple):
    """Contiguous or channels-last, for one shape.

    Attributes:
        strides: Those of a new tensor.
        original_strides: Those of the tensor that it was found for, if kernels can take them.
    """

    shape: Sequence[int]
    channels_last: bool
    strides: tuple[int, ...]
    original_strides: Sequence[int] | None

    def empty(self, like: Tensor) -> Tensor:
        return Tensor.new_empty_strided(like, self.shape, self.strides)

    def holds(self, tensor: Tensor) -> bool:
        """Whether kernels can take the tensor as it is, as they can any slice of the channels."""
        strides = tensor.stride()
        return strides == self.original_strides or _fits(self.shape, strides, self.channels_last)

    def arrange(self, tensor: Tensor) -> Tensor:
        """The tensor itself, or if need be a copy of it in this layout."""
        return tensor if self.holds(tensor) else with_huge_pages(self.empty(tensor)).copy_(tensor)


def layout_of(x: Tensor) -> Layout:
    """The layout that a tensor has, or is nearest to."""
    return _layout(x.shape, x.stride())


@cached
def _layout(shape: Sequence[int], strides: Sequence[int]) -> Layout:
    if 0 in shape:
        raise ValueError(f"the kernels take no empty tensors, got {tuple(shape)}")
    steps = [stride for size, stride in zip(shape[2:], strides[2:], strict=True) if size > 1]
    channels_last = bool(shape[1] > 1 and steps and all(0 < strides[1] < step for step in steps))
    spatial = range(len(shape) - 1, 1, -1)
    dense, step = [0] * len(shape), 1
    for axis in (1, *spatial, 0) if channels_last else (*spatial, 1, 0):
        dense[axis] = step
        step *= shape[axis]
    original = strides if _fits(shape, strides, channels_last) else None
    return Layout(shape, channels_last, tuple(dense), original)


@cached
def _fits(shape: Sequence[int], strides: Sequence[int], channels_last: bool) -> bool:
    """Whether the spatial axes flatten into one, and the fastest axis has a stride of 1."""
    if channels_last and strides[1] != 1:
        return False
    expected = None if channels_last else 1
    for size, stride in zip(shape[:1:-1], strides[:1:-1], strict=True):
        if size > 1:
            if expected is not None and stride != expected:
                return False
            expected = stride * size
    return True


def flat_strides(tensor: Tensor) -> tuple[int, int, int]:
    """The strides of a tensor that a `Layout` holds, as (N, C, voxels)."""
    strides, shape = tensor.stride(), tensor.shape
    steps = (strides[axis] for axis in range(len(shape) - 1, 1, -1) if shape[axis] > 1)
    return strides[0], strides[1], next(steps, 1)
