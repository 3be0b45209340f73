"""The public colour functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpkern.ops.color import arguments, cpu_only, operators, reference
from hpkern.ops.color.arguments import Density, Numbers
from hpkern.ops.color.cpu_only import has_cpu_kernel
from hpkern.ops.color.primitives import KERNELS


def hed_jitter(
    images: Tensor,
    alpha: Numbers,
    beta: Numbers,
    density: Density = "tellez",
    *,
    stains: Numbers | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Scale and shift the amount of each stain (Tellez et al. 2019), in one pass over the pixels.

    With x an RGB row in [0, 1] and M the matrix of stains:

        s = −ln((x + o) / w) · M⁻¹        y = clip(w · exp(−(α ⊙ s + β) · M) − o, 0, 1)

    α = 1, β = 0 returns the input exactly. Float images are differentiable (once) in `images`,
    `alpha` and `beta`; the gradient is zero where a value is clipped.

    Args:
        images: (N, 3, H, W) or (3, H, W), with any strides: uint8, or floats in [0, 1], which are
            clamped. On the CPU, floats outside [−0.5, 1.5] raise. float64 runs the reference.
        alpha, beta: (N, 3), or (3,) for all images alike. They may stay on the CPU when the images
            are on a GPU; only there are they checked for being finite.
        density: "tellez" (o = 2, w = 1) has the paper's strength, and tints glass.
            "beer-lambert" (o = 1/255, w = 256/255) is true optical density.
        stains: A 3×3 constant whose rows replace haematoxylin, eosin and DAB.
        mean, std: Return (y − mean) / std. One number or three, for colours in [0, 1].
        dtype: A float type for the result of uint8 images; float32 if `mean` or `std` is given.

    Returns:
        A new tensor with the images' shape, dtype and order of axes in memory.
    """
    arguments.check_images(images)
    scaling, stored = arguments.output_format(images.dtype, mean, std, dtype)
    backend = _backend(images, stored)
    if backend == "reference":
        return reference.hed_jitter(
            images, alpha, beta, density, stains=stains, mean=mean, std=std, dtype=dtype
        )
    arguments.offset_and_white(density)
    return on_batch(
        operators.hed_jitter,
        images,
        arguments.per_image(alpha, "alpha", images, (3,)),
        arguments.per_image(beta, "beta", images, (3,)),
        *(arguments.stain_matrix(stains), density, scaling, stored, backend),
    )


def hsv_jitter(
    images: Tensor,
    hue: Numbers,
    saturation: Numbers,
    *,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Turn the hue and change the saturation, keeping the value, in one pass over the pixels.

    H ← (H + hue) mod 1. With b = `saturation`, S ← S(1 + b) if b < 0, else S(1 + (1 − S)b),
    clipped to [0, 1]. `hue` and `saturation` are (N,), or numbers for all images alike. The other
    arguments and the result are those of `hed_jitter`. Gradients come from plain PyTorch.
    """
    arguments.check_images(images)
    scaling, stored = arguments.output_format(images.dtype, mean, std, dtype)
    backend = _backend(images, stored)
    if backend == "reference":
        return reference.hsv_jitter(images, hue, saturation, mean=mean, std=std, dtype=dtype)
    return on_batch(
        operators.hsv_jitter,
        images,
        arguments.per_image(hue, "hue", images, ()),
        arguments.per_image(saturation, "saturation", images, ()),
        *(scaling, stored, backend),
    )


def log_affine(
    images: Tensor, matrix: Tensor, offset: float, white: float, bound: Numbers | None = None
) -> Tensor:
    """Mix the optical densities d = −ln((x + offset) / white) of each image anew: d ← d · matrix.

    `matrix` is (N, 3, 3), or (3, 3) for all images alike. A `bound`, likewise (N, 3) or (3,), holds
    (level, slope, most): no value then changes by more than clip(slope · (level − green), 0, most).
    The images and the result are those of `hed_jitter`. Only the reference has gradients.
    """
    arguments.check_images(images)
    backend = _backend(images, images.dtype)
    if backend == "reference":
        return reference.log_affine(images, matrix, offset, white, bound)
    matrix = arguments.per_image(matrix, "matrix", images, (3, 3))
    bound = None if bound is None else arguments.per_image(bound, "bound", images, (3,))
    return on_batch(operators.log_affine, images, matrix, offset, white, backend, bound)


def separate_stains(
    images: Tensor, density: Density = "tellez", *, stains: Numbers | None = None
) -> Tensor:
    """The amount of each stain at each pixel: −ln((x + o) / w) · M⁻¹, as in `hed_jitter`.

    The result has the images' shape, with haematoxylin, eosin and DAB as its channels, and is
    float32 (float64 for float64 images). Negative amounts are kept, so `combine_stains` undoes it.
    """
    arguments.check_images(images)
    if not has_cpu_kernel(images):
        return reference.separate_stains(images, density, stains=stains)
    return on_batch(cpu_only.separate, images, density, arguments.stain_matrix(stains))


def combine_stains(
    amounts: Tensor,
    density: Density = "tellez",
    *,
    stains: Numbers | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The colours of stain amounts: clip(w · exp(−s M) − o), in [0, 1] or, as uint8, in 0-255."""
    dtype = arguments.check_amounts(amounts, dtype)
    if dtype == torch.float64 or not has_cpu_kernel(amounts):
        return reference.combine_stains(amounts, density, stains=stains, dtype=dtype)
    return on_batch(cpu_only.combine, amounts, density, arguments.stain_matrix(stains), dtype)


def _backend(images: Tensor, stored: torch.dtype) -> str:
    backend = KERNELS.select(images.device)
    if stored != torch.float64:
        return backend
    if backend not in ("auto", "reference"):
        raise RuntimeError(f"the {backend!r} back end computes colours in float32, got float64")
    return "reference"


def on_batch(operator: Callable[..., Tensor], images: Tensor, *others: Any) -> Tensor:
    """Pixels are independent, so a transposed image is walked in the order of its memory."""
    if images.stride(-1) > images.stride(-2):
        return on_batch(operator, images.mT, *others).mT
    if images.ndim == 3:
        return operator(images.unsqueeze(0), *others).squeeze(0)
    return operator(images, *others)
