"""MaxPool's window arguments, and their encoding for the operators."""

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

Size = int | Sequence[int]

MAX_BLOCK_VALUES = 1024  # The covariance grows with the square of this, its solve with the cube.
MAX_SPAN = 4096  # Also the largest stride. Padding and unpooling take memory in proportion.

_CEIL_MODE, _AVERAGED = 1, 2  # the bits of an encoded window's last integer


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


class Window(NamedTuple):
    """A window along three axes. A 2D window is one voxel deep."""

    depth: Axis
    height: Axis
    width: Axis

    @property
    def kernel(self) -> tuple[int, int, int]:
        return self.depth.kernel, self.height.kernel, self.width.kernel

    @property
    def taps(self) -> int:
        """The number of values in a window."""
        return self.depth.kernel * self.height.kernel * self.width.kernel

    @property
    def tiles(self) -> bool:
        return self.depth.tiles and self.height.tiles and self.width.tiles

    def unpadded(self) -> "Window":
        return Window(*[Axis(axis.kernel, axis.stride, 0, axis.dilation) for axis in self])

    def counts(self, sizes: Sequence[int], ceil_mode: bool) -> tuple[int, ...]:
        """MaxPool's output size."""
        return tuple([self[i].windows(sizes[i], ceil_mode) for i in range(3)])


def parse_window(
    dims: int, kernel_size: Size, stride: Size | None, padding: Size, dilation: Size
) -> Window:
    kernel = _per_axis("kernel_size", kernel_size, dims, 1)
    steps = kernel if stride is None else _per_axis("stride", stride, dims, 1)
    pads = _per_axis("padding", padding, dims, 0)
    gaps = _per_axis("dilation", dilation, dims, 1)
    axes = [Axis(kernel[i], steps[i], pads[i], gaps[i]) for i in range(dims)]
    window = Window(*axes) if dims == 3 else Window(Axis(1, 1, 0, 1), *axes)
    if any(axis.padding > axis.span // 2 for axis in window):
        raise ValueError(
            f"padding must be at most half of the window, got padding={padding} with "
            f"kernel_size={kernel_size} and dilation={dilation}"
        )
    if window.taps > MAX_BLOCK_VALUES:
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
    given: Any = value if isinstance(value, Sequence) else (value,)
    if len(given) in (1, dims) and all(is_integer(v) and v >= least for v in given):
        return tuple([operator.index(each) for each in given]) * (dims // len(given))
    raise ValueError(f"{name} must be one or {dims} integers of at least {least}, got {value!r}")


def is_integer(value: object) -> bool:
    """Also true of NumPy's integers, and of the sizes that the compiler and jit.trace give."""
    return isinstance(value, (Integral, torch.SymInt)) or (
        isinstance(value, Tensor) and not value.ndim
    )


class Sampling(NamedTuple):
    """How an operator takes its blocks from a volume.

    An operator's schema has no named types, so this travels as its `kernel` argument, a list of
    integers. Only `encode` and `decode` know that list's format, which saved programs contain.

    Attributes:
        general: If False, the blocks tile the volume from its corner, and any remainder is left
            out. Every back end takes those; only the CPU's kernels take general windows.
        averaged: Windows are averaged where they overlap, and dropped outside the volume.
    """

    window: Window
    general: bool = False
    ceil_mode: bool = False
    averaged: bool = False

    def encode(self) -> tuple[int, ...]:
        if not self.general:
            return self.window.kernel
        flags = (_CEIL_MODE if self.ceil_mode else 0) | (_AVERAGED if self.averaged else 0)
        return (*self.window.depth, *self.window.height, *self.window.width, flags)

    @staticmethod
    def decode(integers: Sequence[int]) -> "Sampling":
        if len(integers) == 3:
            return Sampling(parse_window(3, integers, None, 0, 1))
        if len(integers) != 13:
            raise ValueError(f"window must be 3 integers, or on the CPU 13, got {integers}")
        kernel, stride, padding, dilation = (integers[start:12:4] for start in range(4))
        window, flags = parse_window(3, kernel, stride, padding, dilation), integers[12]
        if flags & _AVERAGED and any(axis.has_gaps for axis in window):
            raise ValueError(f"windows that are averaged must have no gaps, got {integers}")
        return Sampling(window, True, bool(flags & _CEIL_MODE), bool(flags & _AVERAGED))
