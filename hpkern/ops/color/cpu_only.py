"""Launching the kernels that only the CPU has, on batches. See csrc/color/kernels.h."""

import torch
from torch import Tensor

from hpkern._runtime import eager
from hpkern._runtime.eager import may_run_natively
from hpkern._runtime.memory import with_huge_pages
from hpkern.ops.color.arguments import KERNEL_DTYPES, offset_and_white, require_colours
from hpkern.ops.color.operators import mapped, stain_space


def has_cpu_kernel(images: Tensor) -> bool:
    return images.dtype in KERNEL_DTYPES and may_run_natively(images)


def separate(images: Tensor, density: str, stains: tuple[float, ...]) -> Tensor:
    space = stain_space(stains, *offset_and_white(density))
    out = _planar_like(images, torch.float32)
    if not eager.kernels("cpu", "color").separate(images, out, space):
        require_colours(images)
    return out


def combine(amounts: Tensor, density: str, stains: tuple[float, ...], dtype: torch.dtype) -> Tensor:
    space = stain_space(stains, *offset_and_white(density))
    out = _planar_like(amounts, dtype)
    eager.kernels("cpu", "color").combine(amounts, out, space)
    return out


def chain(images: Tensor, mixes: Tensor, curves: Tensor, fade: tuple[float, float]) -> Tensor:
    kernel = eager.kernels("cpu", "color").chain
    return mapped(kernel, images, images.dtype, mixes, curves, fade)


def paint(images: Tensor, logits: Tensor, fade: tuple[float, float]) -> Tensor:
    return mapped(eager.kernels("cpu", "color").paint, images, images.dtype, logits, fade)


def _planar_like(images: Tensor, dtype: torch.dtype) -> Tensor:
    """As the reference's result is, which callers may `view`."""
    planar = torch.empty_like(images, dtype=dtype, memory_format=torch.contiguous_format)
    return with_huge_pages(planar)
