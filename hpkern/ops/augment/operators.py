"""The torch operators: validation and allocation. They have no derivatives."""

from typing import Any

import torch
from torch import Tensor

from hpkern._runtime.memory import new_empty, with_huge_pages
from hpkern._runtime.operators import operator
from hpkern.ops.augment import checks
from hpkern.ops.augment.primitives import KERNELS

_TYPE_OF_SIZE = {1: torch.uint8, 2: torch.float16, 4: torch.float32, 8: torch.int64}


@operator("augment_reorient")
def reorient(source: Tensor, orientations: Tensor, backend: str) -> Tensor:
    kernels = KERNELS.primitives(KERNELS.resolve(backend, source, orientations))
    checks.check_reorient(source, orientations)
    out = with_huge_pages(torch.empty_like(source))
    if out.numel():
        kernels.reorient(_as_bits(source), _as_bits(out), orientations.contiguous())
    return out


def _as_bits(values: Tensor) -> Tensor:
    """With a type that the extension can read. A copy needs to know only the size of a value."""
    if values.dtype in _TYPE_OF_SIZE.values():
        return values
    if values.element_size() not in _TYPE_OF_SIZE:
        raise TypeError(f"the kernel copies values of up to 8 bytes, got {values.dtype}")
    return values.view(_TYPE_OF_SIZE[values.element_size()])


@reorient.register_fake
def _(source: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(source)


@operator("augment_warp")
def warp(
    images: Tensor,
    orientations: Tensor,
    zoom: Tensor,
    knots: Tensor,
    strength: Tensor,
    sigma: Tensor,
    with_nearest: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Return the colours, and the nearest pixels, which are empty unless `with_nearest`."""
    resolved = KERNELS.resolve(backend, images, orientations, zoom, knots, strength, sigma)
    checks.check_warp(images, orientations, zoom, knots, strength, sigma)
    colours, nearest = _empty_warped(images, with_nearest)
    if images.numel():
        KERNELS.primitives(resolved).warp(
            images, with_huge_pages(colours), nearest if with_nearest else None,
            orientations.contiguous(), _dense(zoom), _dense(knots), _dense(strength), _dense(sigma),
        )  # fmt: skip
    return colours, nearest


def _empty_warped(images: Tensor, with_nearest: bool) -> tuple[Tensor, Tensor]:
    count, _, height, width = images.shape
    nearest = new_empty(images, count, 1, height * width if with_nearest else 0, dtype=torch.int64)
    return new_empty(images, images.shape, dtype=torch.float32), nearest


@warp.register_fake
def _(images: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, with_nearest, _backend = others
    return _empty_warped(images, with_nearest)


@operator("augment_degrade")
def degrade(
    colours: Tensor,
    brightness: Tensor | None,
    contrast: Tensor | None,
    noise: Tensor,
    blur: Tensor,
    seeds: Tensor,
    dtype: torch.dtype,
    channels_last: bool,
    backend: str,
) -> Tensor:
    resolved = KERNELS.resolve(backend, colours, brightness, contrast, noise, blur, seeds)
    checks.check_degrade(colours, brightness, contrast, noise, blur, seeds, dtype)
    out = with_huge_pages(_empty_degraded(colours, dtype, channels_last))
    if brightness is not None and contrast is not None:
        brightness, contrast = _dense(brightness), _dense(contrast)
    if out.numel():
        parameters = brightness, contrast, _dense(noise), _dense(blur), seeds.contiguous()
        KERNELS.primitives(resolved).degrade(_dense(colours), out, *parameters)
    return out


def _empty_degraded(colours: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty_like(colours, dtype=dtype, memory_format=layout)


@degrade.register_fake
def _(colours: Tensor, *others: Any) -> Tensor:
    *_, dtype, channels_last, _backend = others
    return _empty_degraded(colours, dtype, channels_last)


def _dense(values: Tensor) -> Tensor:
    return values.float().contiguous()
