"""Arithmetic on levels: float32 colours of 0-255, in the shape (N, 3, pixels).

An image's results do not depend on the size of its batch, not even in their rounding.
"""

import numpy as np
import torch
from torch import Tensor


def to_levels(images: Tensor) -> Tensor:
    levels = images.to(torch.float32, memory_format=torch.contiguous_format, copy=True).flatten(2)
    return levels if images.dtype == torch.uint8 else levels.clamp_(0, 1).mul_(255)


def store_levels(target: Tensor, levels: Tensor) -> None:
    """Write levels, which are overwritten, into images. One channel fills all three."""
    levels = levels.unflatten(2, target.shape[2:])
    if target.dtype == torch.uint8:  # The conversions to and from int32 are vectorised.
        copy_colours(target, levels.round_().int().byte())
    else:
        copy_colours(target, levels.div_(255))


def copy_colours(target: Tensor, colours: Tensor) -> None:
    """`copy_`, whose own loop would move only three values at a time into interleaved pixels."""
    if target.stride(-3) == 1 and target.is_cpu and not colours.requires_grad:
        for plane, values in zip(
            target.unbind(-3), colours.expand_as(target).unbind(-3), strict=True
        ):
            plane.copy_(values)
    else:
        target.copy_(colours)


def affine(values: Tensor, matrix: np.ndarray, bias: np.ndarray | None = None) -> Tensor:
    """Each pixel as a row, times a ([N,] 3, K) matrix, plus a ([N,] K) bias.

    A matmul's rounding would depend on the size of the batch, on autocast and on TF32.
    """
    first, second, third = values.split(1, 1)
    rows = for_each_pixel(matrix, values).unbind(-3)
    result = (first * rows[0]).addcmul_(second, rows[1]).addcmul_(third, rows[2])
    return result if bias is None else result.add_(for_each_pixel(bias, values))


def for_each_pixel(numbers: np.ndarray, like: Tensor) -> Tensor:
    """As a tensor with a last axis that broadcasts over pixels."""
    return torch.from_numpy(numbers[..., None].astype(np.float32)).to(like.device)


def exp_(values: Tensor) -> Tensor:
    """On Zen 5, NumPy's exp takes a quarter of the CPU time of torch's, which is MKL's."""
    if not values.is_cpu:
        return values.exp_()
    np.exp(values.numpy(), out=values.numpy())
    return values


def sums(values: Tensor) -> np.ndarray:
    return values.sum(2).cpu().numpy().astype(np.float64)


def moments(values: Tensor, weights: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The (N,) total weights, (N, 3) means and (N, 3, 3) covariances; zeros without weight."""
    # All ten terms are summed in one call. Threads would split a lone sum, and change its rounding.
    terms = values.new_empty((len(values), 10, values.shape[2]))
    terms[:, :1] = weights
    weighted = torch.mul(values, weights, out=terms[:, 1:4])
    torch.mul(weighted, values, out=terms[:, 4:7])
    torch.mul(weighted[:, :1], values[:, 1:], out=terms[:, 7:9])
    torch.mul(weighted[:, 1:2], values[:, 2:], out=terms[:, 9:])
    totals = sums(terms)
    averages = totals / np.maximum(totals[:, :1], 1e-6)
    mean, products = averages[:, 1:4], averages[:, [[4, 7, 8], [7, 5, 9], [8, 9, 6]]]
    return totals[:, 0], mean, products - mean[:, :, None] * mean[:, None]


def order_statistics(values: Tensor, ranks: np.ndarray) -> np.ndarray:
    """The values that have the (N, C, K) ranks among (N, C, pixels), which are reordered."""
    if not values.is_cpu:
        places = torch.from_numpy(ranks).to(values.device)
        return values.sort(2).values.gather(2, places).cpu().numpy().astype(np.float64)
    rows, found = values.numpy(), np.empty(ranks.shape)
    for index, rank in np.ndenumerate(ranks):
        row = rows[index[:2]]
        row.partition(rank)  # Unlike torch, NumPy selects with SIMD, but only a single rank.
        found[index] = row[rank]
    return found
