"""Moving volumes along displacement fields, in plain PyTorch.

A field u is (N, 3, D, H, W). Channel c is the offset along axis c, in voxels, and the field pulls:
the warped volume at x is the volume at x + u(x). The volume may have another size than the field.

Voxels are gathered by integer index rather than with `grid_sample`, whose normalised coordinates
round: here a whole-voxel shift is exact, and an axis may have length 1.
"""

import itertools
from collections.abc import Iterator
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Padding = Literal["zeros", "border"]


def warp(volume: Tensor, field: Tensor, padding: Padding = "zeros") -> Tensor:
    """Sample (N, C, D, H, W) trilinearly, in float32 or wider. Both arguments get gradients.

    With "zeros" values fade over one voxel beyond the outermost centres; "border" repeats them.
    """
    corners, fractions = cell_corners(volume.to(_real(volume, field)), field, padding)
    values = list(corners)
    for fraction in reversed(fractions):
        pairs = zip(values[::2], values[1::2], strict=True)
        values = [torch.lerp(low, high, fraction.to(low.dtype)) for low, high in pairs]
    return values[0]


def warp_roughly(volume: Tensor, field: Tensor) -> Tensor:
    """`warp` with "border" by `grid_sample`: quicker at a brain's size, and off by 1e-5 voxels."""
    sizes = zip(_positions(field), volume.shape[2:], strict=True)
    unit = torch.cat([(2 * position + 1) / size - 1 for position, size in sizes][::-1], 1)
    return F.grid_sample(volume.to(unit.dtype), unit.movedim(1, -1), "bilinear", "border", False)


def warp_labels(labels: Tensor, field: Tensor) -> Tensor:
    """Take the nearest voxel of (N, C, D, H, W) by Learn2Reg's rule.

    Halves round up, and a point beyond the outermost centres is background.
    """
    _check(labels, field)
    index, inside = torch.zeros_like(field[:, :1], dtype=torch.int64), []
    for position, size in zip(_positions(field), labels.shape[2:], strict=True):
        inside.append((position >= 0) & (position <= size - 1))
        index = index * size + (position + 0.5).where(inside[-1], 0).long()
    return _gather(labels.flatten(2), index) * (inside[0] & inside[1] & inside[2])


def integrate(velocity: Tensor, steps: int) -> Tensor:
    """The displacement of a stationary velocity, by scaling and squaring `steps` times.

    Integrating the negated velocity gives an approximate inverse. The border is repeated, which
    keeps a translation exact.
    """
    if steps < 0:
        raise ValueError(f"the number of squarings cannot be negative, got {steps}")
    field = velocity.to(_real(velocity)) / 2**steps
    for _ in range(steps):
        field = field + warp(field, field, "border")
    return field


def cell_corners(
    volume: Tensor, field: Tensor, padding: Padding
) -> tuple[Iterator[Tensor], list[Tensor]]:
    """The eight voxels around each x + u(x), last axis fastest, and how far along each axis it is.

    Where the field is NaN, so are the fractions.
    """
    _check(volume, field)
    if padding not in ("zeros", "border"):
        raise ValueError(f"padding must be 'zeros' or 'border', got {padding!r}")
    padded = F.pad(volume, [1] * 6, "constant" if padding == "zeros" else "replicate")
    index, fractions = torch.zeros_like(field[:, :1], dtype=torch.int64), []
    for position, size in zip(_positions(field), volume.shape[2:], strict=True):
        position = position.clamp(-1, size)
        low = position.detach().floor().nan_to_num_(0).clamp_(max=size - 1)
        fractions.append(position - low)
        index = index * (size + 2) + (low.long() + 1)
    flat, (height, width) = padded.flatten(2), padded.shape[3:]
    offsets = ((d * height + h) * width + w for d, h, w in itertools.product((0, 1), repeat=3))
    return (_gather(flat[..., offset:], index) for offset in offsets), fractions


def _positions(field: Tensor) -> Iterator[Tensor]:
    """x + u(x) on each axis, as (N, 1, D, H, W)."""
    for axis, offsets in enumerate(field.to(_real(field)).contiguous().split(1, dim=1)):
        voxels = torch.arange(field.shape[2 + axis], device=field.device, dtype=offsets.dtype)
        yield offsets + voxels.view(-1, *[1] * (2 - axis))


def _gather(flat: Tensor, index: Tensor) -> Tensor:
    values = flat.gather(2, index.flatten(2).expand(-1, flat.shape[1], -1))
    return values.unflatten(2, index.shape[2:])


def _real(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(each.dtype == torch.float64 for each in tensors) else torch.float32


def _check(volume: Tensor, field: Tensor) -> None:
    if volume.dim() != 5 or field.dim() != 5 or field.shape[:2] != (len(volume), 3):
        raise ValueError(
            "expected a volume (N, C, D, H, W) and a field (N, 3, D, H, W), "
            f"got {tuple(volume.shape)} and {tuple(field.shape)}"
        )
