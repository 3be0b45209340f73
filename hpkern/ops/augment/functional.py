"""The augmentation steps. They take batches, and parameters that were drawn for each image."""

import torch
from torch import Tensor

from hpkern.ops.augment import operators, reference
from hpkern.ops.augment.checks import knot_count as knot_count
from hpkern.ops.augment.primitives import KERNELS
from hpkern.ops.augment.reference import take_pixels as take_pixels


def reorient(source: Tensor, orientations: Tensor) -> Tensor:
    """Flip and transpose each image. No value changes, and the order of axes in memory is kept.

    Args:
        source: (N, C, H, W), of any dtype.
        orientations: (N, 3) bool: whether to flip the rows, flip the columns, and then transpose.
            Images that are not square are never transposed, so that they keep their shape.
    """
    # A copy loses no precision, so float64 needs no reference.
    is_double = source.dtype == torch.float64 and not source.requires_grad
    backend = KERNELS.select(source.device) if is_double else KERNELS.select_inference(source)
    if backend == "reference":
        return reference.reorient(source, orientations)
    return operators.reorient(source, orientations, backend)


def warp(
    images: Tensor,
    orientations: Tensor,
    zoom: Tensor,
    knots: Tensor,
    strength: Tensor,
    sigma: Tensor,
    with_nearest: bool,
) -> tuple[Tensor, Tensor]:
    """`reorient`, zoom and deform, in one bilinear resampling with a reflected border.

    Args:
        images: (N, 3, H, W) uint8, or floats, which are clamped to [0, 1].
        zoom: (N,) factors, about the centre.
        knots: (N, 2, knot_count(H), knot_count(W)) standard normal noise.
        strength, sigma: (N,). The displacements, in pixels, are distributed like uniform noise in
            [−1, 1] that is smoothed with a Gaussian of `sigma` and multiplied by `strength`.

    Returns:
        The colours in [0, 1], as contiguous float32 (float64 for float64 images); and, for
        `take_pixels`, the (N, 1, H·W) index of the pixel nearest to where each one was sampled.
        The indices are empty unless `with_nearest`.
    """
    parameters = orientations, zoom, knots, strength, sigma, with_nearest
    backend = KERNELS.select_inference(images)
    if backend == "reference":
        return reference.warp(images, *parameters)
    return operators.warp(images, *parameters, backend)


def degrade(
    colours: Tensor,
    brightness: Tensor | None,
    contrast: Tensor | None,
    noise: Tensor,
    blur: Tensor,
    seeds: Tensor,
    dtype: torch.dtype,
    channels_last: bool,
) -> Tensor:
    """Change brightness and contrast, add noise, and blur. Each step clips to [0, 1].

    Args:
        colours: (N, 3, H, W), as from `warp`.
        brightness, contrast: (N,) factors, or both None. Contrast is about the mean Rec. 601 luma.
        noise, blur: (N,) standard deviations. The blur's window is 7×7.
        seeds: (N,) int64. On the CPU, an image's noise is a function of its seed. Elsewhere it
            comes from torch's generator.
        dtype, channels_last: Those of the result.
    """
    parameters = brightness, contrast, noise, blur, seeds, dtype, channels_last
    backend = KERNELS.select_inference(colours, dtype=dtype)
    if backend == "reference":
        return reference.degrade(colours, *parameters)
    return operators.degrade(colours, *parameters, backend)
