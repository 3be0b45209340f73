"""The colour functions. Each chooses a back end, and calls the reference or the operator."""

from collections.abc import Callable

import torch
from torch import Tensor

from hpkern.ops.color import checks, operators, reference
from hpkern.ops.color.checks import GAMUT_SHAPE, Density, Numbers, per_image
from hpkern.ops.color.checks import HED_STAINS as HED_STAINS
from hpkern.ops.color.checks import as_constant as as_constant
from hpkern.ops.color.checks import check_images as check_images
from hpkern.ops.color.checks import check_range as check_range
from hpkern.ops.color.primitives import CPU_KERNELS, KERNELS

_RGB_AS_STAINS = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))
_IDENTITY = checks.parse_stains(_RGB_AS_STAINS)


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
            clamped. Floats outside [−0.5, 1.5] raise; on a GPU, as a device-side assertion.
            float64 runs the reference.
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
    checks.check_is_tensor(images)
    backend = KERNELS.select_float32(images.device, dtype or images.dtype)
    if backend == "reference":
        return reference.hed_jitter(
            images, alpha, beta, density, stains=stains, mean=mean, std=std, dtype=dtype
        )
    alpha, beta = per_image(alpha, images, (3,)), per_image(beta, images, (3,))
    scaling, dtype = checks.parse_output(images.dtype, mean, std, dtype)
    options = checks.parse_stains(stains), density, scaling, dtype, backend
    return _on_batch(operators.hed_jitter, images, alpha, beta, *options)


def hsv_jitter(
    images: Tensor,
    hue: Numbers,
    saturation: Numbers,
    *,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Shift the hue and change the saturation, keeping the value, in one pass over the pixels.

    H ← (H + hue) mod 1. With b = `saturation`, S ← S(1 + b) if b < 0, else S(1 + (1 − S)b),
    clipped to [0, 1]. `hue` and `saturation` are (N,), or numbers for all images alike. The other
    arguments and the result are those of `hed_jitter`. Gradients come from plain PyTorch.
    """
    checks.check_is_tensor(images)
    backend = KERNELS.select_float32(images.device, dtype or images.dtype)
    if backend == "reference":
        return reference.hsv_jitter(images, hue, saturation, mean=mean, std=std, dtype=dtype)
    hue, saturation = per_image(hue, images, ()), per_image(saturation, images, ())
    scaling, dtype = checks.parse_output(images.dtype, mean, std, dtype)
    return _on_batch(operators.hsv_jitter, images, hue, saturation, scaling, dtype, backend)


def separate_stains(
    images: Tensor, density: Density = "tellez", *, stains: Numbers | None = None
) -> Tensor:
    """The amount of each stain at each pixel: −ln((x + o) / w) · M⁻¹, as in `hed_jitter`.

    The result has the images' shape, with haematoxylin, eosin and DAB as its channels, and is
    float32 (float64 for float64 images). Negative amounts are kept, so `combine_stains` undoes it.
    """
    checks.check_is_tensor(images)
    backend = CPU_KERNELS.select_inference(images)
    if backend == "reference":
        return reference.separate_stains(images, density, stains=stains)
    options = checks.parse_stains(stains), density, backend
    return _on_batch(operators.separate_stains, images, *options)


def combine_stains(
    amounts: Tensor,
    density: Density = "tellez",
    *,
    stains: Numbers | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The colours of stain amounts: clip(w · exp(−s M) − o), in [0, 1] or, as uint8, in 0-255."""
    checks.check_is_tensor(amounts)
    backend = CPU_KERNELS.select_inference(amounts, dtype=dtype)
    if backend == "reference":
        return reference.combine_stains(amounts, density, stains=stains, dtype=dtype)
    options = checks.parse_stains(stains), density, dtype or amounts.dtype, backend
    return _on_batch(operators.combine_stains, amounts, *options)


def check_jitter_options(
    density: Density,
    stains: Numbers | None,
    mean: Numbers | None,
    std: Numbers | None,
    dtype: torch.dtype | None,
) -> None:
    """Raise as `hed_jitter` would, so that a transform refuses them when it is made."""
    checks.stain_space(checks.parse_stains(stains), *checks.offset_and_white(density))
    scaling, dtype = checks.parse_output(torch.uint8, mean, std, dtype)
    checks.check_output_dtype(torch.uint8, dtype, scaling)


# The steps of the stain normalisers. They take (N, 3, H, W) images of the types above, and have no
# gradients. A parameter is given for each image, or once for all alike.
#
# A gamut is a set of colours with a soft boundary, given as five planes: a (5, 4) tensor. Each
# plane gives a colour the depth (r, g, b, 1) · plane, and the colour's depth in the gamut is
# min(max(d₀, d₁), d₂, d₃, d₄). Its weight is that depth clipped to [0, 1].


def log_affine(
    images: Tensor, matrix: Tensor, offset: float, white: float, bound: Tensor, gamut: Tensor
) -> Tensor:
    """Multiply the optical densities −ln((x + offset) / white) by a 3×3 `matrix`.

    `bound` holds (level, slope, max_change). A value's change is limited to
    clip(slope · (level − green), 0, max_change), and then scaled by the colour's weight in `gamut`.
    """
    backend = KERNELS.select_float32(images.device, images.dtype)
    if backend == "reference":
        return reference.log_affine(images, matrix, offset, white, bound, gamut)
    matrix = per_image(matrix, images, (3, 3))
    bound, gamut = per_image(bound, images, (3,)), per_image(gamut, images, GAMUT_SHAPE)
    return _on_batch(operators.log_affine, images, matrix, offset, white, backend, bound, gamut)


def optical_density(images: Tensor, backend: str | None = None) -> Tensor:
    """−ln((level + 1) / 256) for levels of 0-255, as float32 (float64 for float64 images)."""
    backend = CPU_KERNELS.select_inference(images, backend=backend)
    if backend == "reference":
        return reference.separate_stains(images, "beer-lambert", stains=_RGB_AS_STAINS)
    return operators.separate_stains(images, _IDENTITY, "beer-lambert", backend)


def rgb_to_lab(images: Tensor) -> Tensor:
    """The L*, a* and b* of sRGB colours, as float32 (float64 for float64 images)."""
    backend = CPU_KERNELS.select_inference(images)
    if backend == "reference":
        return reference.rgb_to_lab(images)
    return operators.rgb_to_lab(images, backend)


def lab_affine(images: Tensor, gain: Tensor, shift: Tensor, gamut: Tensor) -> Tensor:
    """`gamut_blend` towards the colours whose L*, a* and b* are scaled and shifted."""
    backend = CPU_KERNELS.select_inference(images)
    if backend == "reference":
        return reference.lab_affine(images, gain, shift, gamut)
    gain, shift = per_image(gain, images, (3,)), per_image(shift, images, (3,))
    gamut = per_image(gamut, images, GAMUT_SHAPE)
    return _on_batch(operators.lab_affine, images, gain, shift, gamut, backend)


def gamut_weights(images: Tensor, gamut: Tensor, backend: str | None = None) -> Tensor:
    """Each pixel's weight in the gamut, as (N, 1, H, W) floats."""
    backend = CPU_KERNELS.select_inference(images, backend=backend)
    if backend == "reference":
        return reference.gamut_weights(images, gamut)
    return operators.gamut_weights(images, per_image(gamut, images, GAMUT_SHAPE), backend)


def gamut_counts(images: Tensor, gamuts: Tensor, backend: str | None = None) -> Tensor:
    """How many of each image's pixels have the weight 1 in each of G `gamuts`, as (N, G) int64."""
    backend = CPU_KERNELS.select_inference(images, backend=backend)
    if backend == "reference":
        return reference.gamut_counts(images, gamuts)
    return operators.gamut_counts(images, gamuts, backend)


def gamut_blend(images: Tensor, colours: Tensor, gamut: Tensor) -> Tensor:
    """Move each pixel, by its weight in the gamut, towards its new colour clipped to [0, 1]."""
    backend = CPU_KERNELS.select_inference(images, colours)
    if backend == "reference":
        return reference.gamut_blend(images, colours, gamut)
    return operators.gamut_blend(images, colours, per_image(gamut, images, GAMUT_SHAPE), backend)


def look_up(images: Tensor, table: Tensor, backend: str | None = None) -> Tensor:
    """The new colour of each uint8 pixel, which is table[blue, green, red].

    The table is (256, 256, 256) int32. An entry's first three bytes are red, green and blue.
    """
    backend = CPU_KERNELS.select_inference(images, backend=backend)
    if backend == "reference":
        return reference.look_up(images, table)
    return _on_batch(operators.look_up, images, table, backend)


def replace_colours(images: Tensor, colours: Tensor, backend: str | None = None) -> Tensor:
    """A copy of (N, 4, H, W) RGBA images, whose mostly opaque pixels have the RGB `colours`."""
    backend = CPU_KERNELS.select_inference(images, colours, backend=backend)
    if backend == "reference" or images.dtype != torch.uint8:
        return reference.replace_colours(images, colours)
    return operators.replace_colours(images, colours, backend)


def _on_batch(operator: Callable[..., Tensor], images: Tensor, *others: object) -> Tensor:
    """Call an operator with (N, 3, H, W) images whose rows run along their memory.

    Any other shape is passed on as it is, for the operator to refuse.
    """
    strides = images.stride()
    if len(strides) not in (3, 4) or images.shape[-3] != 3:
        return operator(images, *others)
    if strides[-1] > strides[-2]:
        return _on_batch(operator, images.mT, *others).mT
    if len(strides) == 3:
        return operator(images.unsqueeze(0), *others).squeeze(0)
    return operator(images, *others)
