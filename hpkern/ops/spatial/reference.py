"""The operators in plain PyTorch, with their arguments. Float32 is enough for all of them."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern.ops.spatial import checks


def warp(
    volume: Tensor,
    field: Tensor | None,
    affine: Tensor | None,
    size: Sequence[int],
    padding: str,
    fill: float,
) -> Tensor:
    places = positions(field, affine, size)
    corners, fractions = cell_corners(volume, places, padding)
    values = list(corners)
    for fraction in reversed(fractions):
        pairs = zip(values[::2], values[1::2], strict=True)
        values = [low + fraction * (high - low) for low, high in pairs]
    return values[0].where(_within_faces(volume, places), fill) if padding == "fill" else values[0]


def warp_nearest(
    volume: Tensor,
    field: Tensor | None,
    affine: Tensor | None,
    size: Sequence[int],
    padding: str,
    fill: Tensor,
) -> Tensor:
    places = positions(field, affine, size)
    inside, indices = _within_faces(volume, places), []
    for place, side in zip(places, volume.shape[2:], strict=True):
        clamped = place.nan_to_num(0).clamp(0, side - 1)
        indices.append((clamped + 0.5).long())
        if padding == "zeros":
            inside = inside & (clamped == place)
    values = _gather(volume, indices)
    return values if padding == "border" else values.where(inside, fill)


def compose(first: Tensor, second: Tensor | None) -> Tensor:
    second = first if second is None else second
    return second + warp(first, second, None, second.shape[2:], "border", 0)


def positions(field: Tensor | None, affine: Tensor | None, size: Sequence[int]) -> list[Tensor]:
    """affine · (x + field) on each axis. They broadcast to (N, 1, *size)."""
    like = affine if field is None else field
    assert like is not None
    places = [
        torch.arange(side, dtype=like.dtype, device=like.device).view(-1, *[1] * (2 - axis))
        for axis, side in enumerate(size)
    ]
    if field is not None:
        places = [x + offset for x, offset in zip(places, field.split(1, 1), strict=True)]
    if affine is None:
        return places
    d, h, w = places
    rows = (row.unbind(1) for row in affine[..., None, None, None, None].unbind(1))
    return [shift + a * d + b * h + c * w for a, b, c, shift in rows]


def cell_corners(
    volume: Tensor, places: Sequence[Tensor], padding: str
) -> tuple[Iterator[Tensor], list[Tensor]]:
    """The eight voxels around each place, last axis fastest, and how far along each axis it is.

    Where a place is NaN, so are the fractions.
    """
    padded = F.pad(volume, [1] * 6, "constant" if padding == "zeros" else "replicate")
    sides, fractions = [], []
    for place, side in zip(places, volume.shape[2:], strict=True):
        place = place.clamp(-2, side)
        low = place.detach().floor().nan_to_num(-2)
        fractions.append(place - low)
        sides.append([(low.long() + step).clamp(0, side + 1) for step in (1, 2)])
    return (_gather(padded, corner) for corner in itertools.product(*sides)), fractions


def _gather(volume: Tensor, indices: Sequence[Tensor]) -> Tensor:
    (d, h, w), (height, width) = indices, volume.shape[3:]
    index = (d * height + h) * width + w
    values = volume.flatten(2).gather(2, index.flatten(2).expand(-1, volume.shape[1], -1))
    return values.unflatten(2, index.shape[2:])


def _within_faces(volume: Tensor, places: Sequence[Tensor]) -> Tensor:
    sides = zip(places, volume.shape[2:], strict=True)
    inside = ((place >= -0.5) & (place < side - 0.5) for place, side in sides)
    return functools.reduce(torch.logical_and, inside)


def gaussian_smooth(volume: Tensor, sigma: Sequence[float]) -> Tensor:
    for axis, deviation, radius in zip(
        (2, 3, 4), sigma, checks.gaussian_radius(sigma), strict=True
    ):
        side = volume.shape[axis]
        index = torch.arange(-radius, side + radius, device=volume.device) % (2 * side)
        reflected = volume.index_select(axis, index.minimum(2 * side - 1 - index))
        steps = torch.arange(-radius, radius + 1, dtype=volume.dtype, device=volume.device)
        weights = (-0.5 * (steps / (deviation if radius else 1)).square()).softmax(0)
        volume = (reflected.unfold(axis, 2 * radius + 1, 1) * weights).sum(-1)
    return volume


def ncc_sums(
    first: Tensor, second: Tensor, weight: Tensor | None, window: Sequence[int], eps: float
) -> Tensor:
    """The weighted sum of the windows' squared correlations, as (N, C).

    Moments are pooled one axis at a time: the covariance of a group is the mean of its parts'
    covariances, plus the covariance of their means. Only differences from the middle part are
    multiplied, so a flat window has a variance of exactly 0 however bright it is.
    """
    means, moments = [first, second], [torch.zeros_like(first)] * 3
    for axis, radius in zip((2, 3, 4), checks.window_radius(window), strict=True):
        a, b = (_windows(mean, axis, radius) - mean[..., None] for mean in means)
        moments = [
            _windows(moment, axis, radius).mean(-1) + (x * y).mean(-1) - x.mean(-1) * y.mean(-1)
            for moment, (x, y) in zip(moments, [(a, a), (b, b), (a, b)], strict=True)
        ]
        means = [means[0] + a.mean(-1), means[1] + b.mean(-1)]
    variance1, variance2, covariance = moments[0].clamp(min=0), moments[1].clamp(min=0), moments[2]
    shrink = 1 / (1 + variance1.detach())  # or the product of the variances could overflow
    floor = checks.eps_of_variances(eps, window) * shrink
    squared = covariance * (covariance * shrink / (variance1 * shrink * variance2 + floor))
    squared = squared - (squared.detach() - 1).relu()  # only rounding can take it past 1
    return (squared if weight is None else squared * weight).sum((2, 3, 4))


def _windows(volume: Tensor, axis: int, radius: int) -> Tensor:
    """Each voxel's neighbours along an axis, in a new last dimension. Outside lie zeros."""
    return F.pad(volume, [0, 0] * (4 - axis) + [radius] * 2).unfold(axis, 2 * radius + 1, 1)


def joint_histogram(first: Tensor, second: Tensor, weight: Tensor | None, bins: int) -> Tensor:
    """(N, C, bins, bins). Each value in [0, 1] is spread over four bins by a cubic B-spline."""

    def spread(volume: Tensor) -> Tensor:
        place = volume.flatten(2).clamp(0, 1) * (bins - 3) + 1
        distance = (place[..., None] - torch.arange(bins, device=volume.device)).abs()
        return ((2 - distance).relu() ** 3 - 4 * (1 - distance).relu() ** 3) / 6

    down = spread(first) if weight is None else spread(first) * weight.flatten(2)[..., None]
    with torch.autocast(first.device.type, enabled=False):
        return down.mT @ spread(second)
