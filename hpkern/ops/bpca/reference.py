"""Block PCA in plain PyTorch. The functions mirror the operators of operators.py.

`x` is (N, C, D, H, W), cut into blocks of K = prod(kernel) values. There are G groups: one if the
basis is `shared`, else N. `mean` is (G, K) and `components` (G, r, K).
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern._runtime.dtypes import real_dtype, widest_dtype
from hpkern.ops.bpca import algebra
from hpkern.ops.bpca.rescaling import towards_one
from hpkern.ops.bpca.window import Window


def pool(
    x: Tensor, kernel: Sequence[int], shared: bool, n_components: int, basis_grad: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, mean and components."""
    mean, centred = _centre(_rows(x, kernel, shared))
    covariance = _covariance(_near_one(centred))
    components = _LeadingEigenvectors.apply(covariance, n_components, mean.dtype)[0]
    components = (components if basis_grad else components.detach()).to(mean.dtype)
    return _volume(_matmul(centred, components.mT), x, kernel), mean, components


def project(x: Tensor, mean: Tensor, components: Tensor, kernel: Sequence[int]) -> Tensor:
    """Pool with one given basis."""
    return _volume(_matmul(_rows(x, kernel, shared=True) - mean, components.mT), x, kernel)


def project_by_convolution(x: Tensor, mean: Tensor, components: Tensor, window: Window) -> Tensor:
    """`project` of a padded volume as a strided depthwise convolution, which ONNX has."""
    channels = int(x.shape[1])
    weight = components.view(-1, 1, *window.kernel).repeat(channels, 1, 1, 1, 1)
    bias = -(components[0] * mean[0]).sum(1).repeat(channels)
    stride, dilation = [axis.stride for axis in window], [axis.dilation for axis in window]
    return F.conv3d(x.to(weight.dtype), weight, bias, stride, 0, dilation, channels)


def moments(x: Tensor, kernel: Sequence[int]) -> Tensor:
    """The moments of all blocks, as algebra.py packs them."""
    mean, centred = _centre(_rows(x.detach(), kernel, shared=True))
    covariance = _covariance(centred)[0]
    count = covariance.new_full((), centred.shape[1])
    return algebra.pack_moments(count, mean[0].to(covariance.dtype), covariance)


def unpool(y: Tensor, mean: Tensor, components: Tensor, kernel: Sequence[int]) -> Tensor:
    batch, _, *counts = y.shape
    rank = components.shape[1]
    channels = y.shape[1] // rank
    scores = y.to(mean.dtype).reshape(batch, channels, rank, math.prod(counts))
    scores = scores.transpose(2, 3).flatten(1, 2)
    blocks = (_matmul(scores, components) + mean[:, None]).view(batch, channels, *counts, *kernel)
    sizes = [count * size for count, size in zip(counts, kernel, strict=True)]
    return blocks.permute(0, 1, 2, 5, 3, 6, 4, 7).reshape(batch, channels, *sizes).to(y.dtype)


def _rows(x: Tensor, kernel: Sequence[int], shared: bool) -> Tensor:
    """Return (G, M, K)."""
    (batch, channels, depth, height, width), (kd, kh, kw) = x.shape, kernel
    d, h, w = depth // kd, height // kh, width // kw
    blocks = x[:, :, : d * kd, : h * kh, : w * kw].reshape(batch, channels, d, kd, h, kh, w, kw)
    rows = blocks.permute(0, 1, 2, 4, 6, 3, 5, 7).reshape(batch, channels * d * h * w, kd * kh * kw)
    return (rows.flatten(0, 1)[None] if shared else rows).to(real_dtype(x.dtype))


def _volume(scores: Tensor, x: Tensor, kernel: Sequence[int]) -> Tensor:
    """Lay (G, M, r) out as (N, C·r, ...)."""
    batch, channels, *sizes = x.shape
    counts = [size // step for size, step in zip(sizes, kernel, strict=True)]
    y = scores.view(batch, channels, *counts, scores.shape[-1]).movedim(-1, 2)
    return y.flatten(1, 2).to(x.dtype)


def _centre(rows: Tensor) -> tuple[Tensor, Tensor]:
    # Measuring from the first block makes the mean of a constant exact.
    anchor = rows[:, :1].detach().sum(1, keepdim=True)
    mean = anchor + (rows - anchor).sum(1, keepdim=True) / max(rows.shape[1], 1)
    return mean[:, 0], rows - mean


def _near_one(centred: Tensor) -> Tensor:
    """Scale, which changes no eigenvector, what `_covariance` could not square."""
    if centred.dtype != widest_dtype(centred.device) or not centred.numel():
        return centred
    return centred * towards_one(centred.detach().abs().amax((1, 2), keepdim=True))


def _covariance(centred: Tensor) -> Tensor:
    centred = centred.to(widest_dtype(centred.device))
    return centred.mT @ centred / max(centred.shape[1], 1)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    device = a.device.type
    with contextlib.nullcontext() if device == "meta" else torch.autocast(device, enabled=False):
        return a @ b


class _LeadingEigenvectors(torch.autograd.Function):
    """torch.linalg.eigh with a fixed sign, and a gradient that stays finite at ties."""

    @staticmethod
    def forward(covariance: Tensor, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        spectrum = algebra.spectrum_of(covariance)
        return spectrum[:, 1 : 1 + count].clone(), spectrum

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.dtype = inputs[2]
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        return _CovarianceGradient.apply(grad, *ctx.saved_tensors, ctx.dtype), None, None


class _CovarianceGradient(torch.autograd.Function):
    """Refuses a second derivative, which `once_differentiable` lets autograd.grad get wrong."""

    @staticmethod
    def forward(grad: Tensor, vectors: Tensor, spectrum: Tensor, dtype: torch.dtype) -> Tensor:
        rank = grad.shape[1]
        factors = [
            algebra.eigenvector_backward(spectrum, j, grad[:, j], dtype) for j in range(rank)
        ]
        return torch.stack(factors, -1) @ vectors

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise RuntimeError("block PCA has no second derivative; double backward is not supported")
