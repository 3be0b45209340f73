"""MaxPool's window arguments."""

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpkern._runtime.library import remembered

Size = int | Sequence[int]

MAX_BLOCK_VALUES = 1024  # the covariance grows with the square of this, its solve with the cube
MAX_SPAN = 4096  # and stride; padding and unpooling take memory in proportion to them


class Axis(NamedTuple):
    """A window along one axis."""

    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def tiles(self) -> bool:
        """Whether windows follow one another with no gap or overlap."""
        return self.stride == self.kernel == self.span

    @property
    def has_gaps(self) -> bool:
        return self.stride > self.kernel or self.span > self.kernel

    def windows(self, size: int, ceil_mode: bool) -> int:
        """MaxPool's output size."""
        slack = self.stride - 1 if ceil_mode else 0
        count = (size + 2 * self.padding - self.span + slack) // self.stride + 1
        starts_outside = ceil_mode and (count - 1) * self.stride >= size + self.padding
        return count - 1 if starts_outside else count

    def reach(self, windows: int) -> int:
        """From the start of the first window to the end of the last."""
        return (windows - 1) * self.stride + self.span


# Depth, height and width. A 2D window is one voxel deep.
Window = tuple[Axis, ...]


@remembered
def parse_window(
    dims: int, kernel_size: Size, stride: Size | None, padding: Size, dilation: Size
) -> Window:
    kernel = _per_axis("kernel_size", kernel_size, dims, 1)
    steps = kernel if stride is None else _per_axis("stride", stride, dims, 1)
    pads = _per_axis("padding", padding, dims, 0)
    gaps = _per_axis("dilation", dilation, dims, 1)
    depth, height, width = window = (Axis(1, 1, 0, 1),) * (3 - dims) + tuple(
        [Axis(kernel[i], steps[i], pads[i], gaps[i]) for i in range(dims)]
    )
    if padding != 0 and any(axis.padding > axis.span // 2 for axis in window):
        raise ValueError(
            f"padding must be at most half of the window, got padding={padding} with "
            f"kernel_size={kernel_size} and dilation={dilation}"
        )
    if depth.kernel * height.kernel * width.kernel > MAX_BLOCK_VALUES:
        raise ValueError(
            f"a window may hold at most {MAX_BLOCK_VALUES} values, got kernel_size={kernel_size}"
        )
    if any(axis.span > MAX_SPAN or axis.stride > MAX_SPAN for axis in window):
        raise ValueError(
            f"a window's span and stride may be at most {MAX_SPAN}, got kernel_size={kernel_size}, "
            f"stride={stride} and dilation={dilation}"
        )
    return window


def _per_axis(name: str, value: Size, dims: int, least: int) -> tuple[int, ...]:
    if type(value) is int and value >= least:
        return (value,) * dims
    given: Any = value if isinstance(value, Sequence) else (value,)
    if len(given) in (1, dims) and all(is_integer(v) and v >= least for v in given):
        return tuple([operator.index(each) for each in given]) * (dims // len(given))
    raise ValueError(f"{name} must be one or {dims} integers of at least {least}, got {value!r}")


def is_integer(value: Any) -> bool:
    """Also true of NumPy's integers, and of the sizes that the compiler and jit.trace give."""
    return isinstance(value, Integral | torch.SymInt) or (
        isinstance(value, Tensor) and not value.ndim
    )


def kernel_of(window: Window) -> tuple[int, int, int]:
    return window[0].kernel, window[1].kernel, window[2].kernel


def pack(window: Window, ceil_mode: bool, averaged: bool = False) -> tuple[int, ...]:
    """For the operators, which also take a kernel alone, for blocks that tile the volume.

    The three axes are followed by flags: 1 for `ceil_mode`, and 2 for `averaged`, with which
    windows without gaps are averaged where they overlap, and dropped outside the volume.
    """
    depth, height, width = window
    return (*depth, *height, *width, (1 if ceil_mode else 0) + (2 if averaged else 0))


def is_averaged(packed: Sequence[int]) -> bool:
    return len(packed) > 3 and packed[12] > 1


def unpack(packed: Sequence[int]) -> tuple[Window, bool]:
    if len(packed) == 3:
        return tuple([Axis(size, size, 0, 1) for size in packed]), False
    return (Axis(*packed[:4]), Axis(*packed[4:8]), Axis(*packed[8:12])), packed[12] % 2 == 1


def count_windows(sizes: Sequence[int], window: Window, ceil_mode: bool) -> tuple[int, ...]:
    return tuple([window[i].windows(sizes[i], ceil_mode) for i in range(3)])
