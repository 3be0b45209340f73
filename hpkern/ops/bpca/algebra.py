"""The small-matrix steps in PyTorch, for the reference and for windows too wide for the kernels.

Moments travel as rows of `moment_entries(K)` numbers: the count of blocks; an anchor block;
the sums of d = block - anchor; and the lower triangle of the sums of d dᵀ, row by row. The anchor
keeps a large mean from swamping the variance. Rows about the same anchor are merged by adding them,
so only one of them holds the anchor and the others hold zeros.
"""

import math

import torch
from torch import Tensor


def moment_entries(taps: int) -> int:
    return 1 + 2 * taps + taps * (taps + 1) // 2


def pack_moments(count: Tensor, mean: Tensor, covariance: Tensor) -> Tensor:
    row, column = torch.tril_indices(*covariance.shape, device=mean.device)
    return torch.cat([count[None], mean, torch.zeros_like(mean), count * covariance[row, column]])


def unpack_moments(moments: Tensor, taps: int) -> tuple[Tensor, Tensor]:
    """Return the mean (..., K) and covariance (..., K, K)."""
    count, anchor, sums, products = moments.split([1, taps, taps, taps * (taps + 1) // 2], -1)
    index = torch.arange(taps, device=moments.device)
    row, column = index.maximum(index[:, None]), index.minimum(index[:, None])
    count = count.clamp(min=1)
    shift = sums / count
    squares = (products / count)[..., row * (row + 1) // 2 + column]
    return anchor + shift, squares - shift[..., None] * shift[..., None, :]


def merge_moments(moments: Tensor, taps: int) -> Tensor:
    """Merge rows that each have their own anchor."""
    mean, covariance = unpack_moments(moments, taps)
    count = moments[:, 0].sum()
    share = moments[:, :1] / count.clamp(min=1)
    centre = mean[0] + (share * (mean - mean[0])).sum(0)
    spread = (mean - centre)[:, None] * (mean - centre)[..., None]
    return pack_moments(count, centre, (share[..., None] * (covariance + spread)).sum(0))


def spectrum_of(covariance: Tensor) -> Tensor:
    """Return (..., 1 + K, K): the falling eigenvalues, then each one's signed eigenvector."""
    taps = covariance.shape[-1]
    finite = covariance.isfinite().all((-2, -1), keepdim=True)
    values, vectors = torch.linalg.eigh(covariance.where(finite, 0))
    values, vectors = values.flip(-1)[..., None, :], vectors.flip(-1).mT

    weighted_sum = (vectors / torch.arange(1, taps + 1, device=vectors.device)).sum(
        -1, keepdim=True
    )
    first_large = vectors.gather(-1, (vectors.abs() > 1e-3).int().argmax(-1, keepdim=True))
    vectors = vectors * weighted_sum.where(weighted_sum.abs() > 1e-6, first_large).sign()

    varies = values[..., :1] > 0
    spectrum = torch.cat([values.where(varies, 0), vectors.where(varies, taps**-0.5)], -2)
    return spectrum.where(finite, math.nan)


def eigenvector_backward(
    spectrum: Tensor, component: int, grad: Tensor, dtype: torch.dtype
) -> Tensor:
    """From the gradient (G, K) of an eigenvector v to u, where u vᵀ is the covariance's gradient.

    Gaps below the noise of `dtype` are damped, so that ties have a finite gradient.
    """
    noise = 1e-6 if dtype == torch.float64 else 1e-4
    values, vectors = spectrum[:, 0], spectrum[:, 1:]
    top = values[:, :1].where(values[:, :1] != 0, 1)
    gap = (values[:, component, None] - values) / top
    weights = (vectors * grad[:, None]).sum(-1) * gap / (gap**2 + noise**2) / top
    return (weights[..., None] * vectors).sum(-2)


# The functions below stand in for the kernels of the same names (see primitives.py).


def solve(moments: Tensor, mean: Tensor, components: Tensor, spectrum: Tensor) -> None:
    centre, covariance = unpack_moments(moments.sum(1), mean.shape[-1])
    mean.copy_(centre)
    spectrum.copy_(spectrum_of(covariance))
    components.copy_(spectrum[:, 1 : 1 + components.shape[1]])


def update(
    moments: Tensor,
    mean: Tensor,
    components: Tensor,
    covariance: Tensor,
    steps: Tensor,
    momentum: float,
) -> None:
    usable = moments.isfinite().all() & (moments[0] > 0)
    for running, step in zip((mean, covariance), unpack_moments(moments, len(mean)), strict=True):
        running.copy_(step.where(steps == 0, running.lerp(step, momentum)).where(usable, running))
    components.copy_(spectrum_of(covariance)[1 : 1 + len(components)].where(usable, components))
    steps += usable


def solve_backward(
    sums: Tensor,
    spectrum: Tensor,
    component: int,
    count: int,
    grad_mean: Tensor | None,
    grad_vector: Tensor | None,
    eigvec_grad: Tensor,
    offset: Tensor,
) -> None:
    grad, _, grad_total = sums.sum(1).split(spectrum.shape[-1], -1)
    grad = grad if grad_vector is None else grad + grad_vector
    # This grows as 1 / x, so it can overflow where the input's gradient does not.
    factor = eigenvector_backward(spectrum, component, grad, eigvec_grad.dtype) / count
    largest = torch.finfo(eigvec_grad.dtype).max
    eigvec_grad.copy_(factor.clamp(-largest, largest))
    shift = -grad_total * spectrum[:, 1 + component]
    offset.copy_((shift if grad_mean is None else shift + grad_mean) / count)
