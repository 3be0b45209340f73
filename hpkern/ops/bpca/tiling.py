"""Between any windows of (N, C, D, H, W) and blocks that tile a volume, in plain PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern.ops.bpca.window import Axis, Window


def is_channels_last(x: Tensor) -> bool:
    """Whether channels vary fastest in memory; also true of slices of such a tensor."""
    strides = x.stride()
    return bool(strides[1] == 1 and strides[4] > 1 and x.shape[1] > 1)


def with_layout(x: Tensor, channels_last: bool) -> Tensor:
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    return x.contiguous(memory_format=layout)


def tile(x: Tensor, window: Window, counts: Sequence[int]) -> Tensor:
    """Lay the windows of (N, C, D, H, W) side by side. No copy is made if they already are."""
    x = pad_to_windows(x, window, counts)
    if window.tiles:
        return x
    channels_last = is_channels_last(x)
    for dim, axis in enumerate(window, 2):
        x = x.unfold(dim, axis.span, axis.stride)[..., :: axis.dilation]
    sizes = [count * axis.kernel for count, axis in zip(counts, window, strict=True)]
    batch, channels = x.shape[:2]
    if channels_last:
        return x.permute(0, 2, 5, 3, 6, 4, 7, 1).reshape(batch, *sizes, channels).movedim(4, 1)
    return x.permute(0, 1, 2, 5, 3, 6, 4, 7).reshape(batch, channels, *sizes)


def pad_to_windows(x: Tensor, window: Window, counts: Sequence[int]) -> Tensor:
    """Repeat the edges of (N, C, D, H, W) as far as the windows reach."""
    margins: list[int] = []
    for axis, count, size in zip(window, counts, x.shape[2:], strict=True):
        margins = [axis.padding, max(0, axis.reach(count) - axis.padding - size), *margins]
    return _repeat_edges(x, margins)


def add_windows(x: Tensor, window: Window) -> Tensor:
    """Put side-by-side windows back where they lie in the padded volume, adding their overlaps."""
    for dim, axis in enumerate(window, 2):
        if not axis.tiles:
            x = _fold(x.movedim(dim, 0), axis).movedim(0, dim)
    return x


def _fold(tiled: Tensor, axis: Axis) -> Tensor:
    windows = tiled.shape[0] // axis.kernel
    total = tiled.new_zeros(axis.reach(windows), *tiled.shape[1:])
    for tap in range(axis.kernel):
        total[tap * axis.dilation :: axis.stride][:windows].add_(tiled[tap :: axis.kernel])
    return total


def average_windows(
    x: Tensor, window: Window, counts: Sequence[int], sizes: Sequence[int]
) -> Tensor:
    """From `add_windows` to `sizes`: overlaps are averaged, gaps copy the nearest covered voxel."""
    crops: list[int] = []
    for axis, reach, size in zip(window, x.shape[2:], sizes, strict=True):
        crops = [-axis.padding, min(axis.padding + size - reach, 0), *crops]
    x = F.pad(x, crops) if any(crops) else x

    covers = {
        dim: _fold(x.new_ones(count * axis.kernel), axis).narrow(0, axis.padding, x.shape[dim])
        for dim, (axis, count) in enumerate(zip(window, counts, strict=True), 2)
        if not axis.tiles
    }
    if covers:
        overlaps = x.new_ones(())
        for dim, cover in covers.items():
            overlaps = overlaps * cover.clamp(min=1).view(-1, *[1] * (4 - dim))
        x = x.div_(overlaps)
    for dim, cover in covers.items():
        if window[dim - 2].has_gaps:
            x = _fill_gaps(x.movedim(dim, 0), cover > 0).movedim(0, dim)
    depth, height, width = (size - kept for size, kept in zip(sizes, x.shape[2:], strict=True))
    return _repeat_edges(x, [0, width, 0, height, 0, depth])


def _fill_gaps(x: Tensor, covered: Tensor) -> Tensor:
    size = x.shape[0]
    index = torch.arange(size, device=x.device)
    before = index.where(covered, -size).cummax(0).values
    after = index.where(covered, 2 * size).flip(0).cummin(0).values.flip(0)
    nearest = before.where(index - before <= after - index, after).clamp(0, size - 1)
    # An index_select whose backward pass needs no atomics.
    return F.embedding(nearest, x.flatten(1)).view(x.shape)


def add_margins(grad: Tensor, margins: Sequence[int]) -> Tensor:
    """The gradient of repeating edges. Margins are in F.pad's order."""
    if not any(margins):
        return grad
    grad = grad.clone()
    for dim, before, after in zip((4, 3, 2), margins[::2], margins[1::2], strict=True):
        size = grad.shape[dim] - before - after
        inside = grad.narrow(dim, before, size)
        for edge, start, count in ((0, 0, before), (-1, before + size, after)):
            if count:
                margin = grad.narrow(dim, start, count)
                inside.select(dim, edge).add_(
                    margin.squeeze(dim) if count == 1 else margin.sum(dim)
                )
        grad = inside
    return grad


def _repeat_edges(x: Tensor, margins: list[int]) -> Tensor:
    if not any(margins):
        return x
    if x.requires_grad and not torch.jit.is_tracing():
        return _RepeatEdges.apply(x, margins)
    return _RepeatEdges.forward(x, margins)


class _RepeatEdges(torch.autograd.Function):
    """F.pad(mode="replicate"), whose own backward pass adds with atomics on a GPU."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, margins: list[int]) -> Tensor:
        return F.pad(x, margins, mode="replicate")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, list[int]], output: Tensor) -> None:
        ctx.margins = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return add_margins(grad, ctx.margins), None
