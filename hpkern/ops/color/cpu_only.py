"""Launching the kernels that only the CPU has, on batches. See csrc/color/kernels.h."""

import torch
from torch import Tensor

from hpkern._runtime import backends
from hpkern._runtime.eager import may_run_natively
from hpkern._runtime.memory import with_huge_pages
from hpkern.ops.color.arguments import KERNEL_DTYPES, offset_and_white
from hpkern.ops.color.operators import empty_result, mapped, stain_space


def has_cpu_kernel(images: Tensor) -> bool:
    return images.dtype in KERNEL_DTYPES and may_run_natively(images)


def separate(images: Tensor, density: str, stains: tuple[float, ...]) -> Tensor:
    space = stain_space(stains, *offset_and_white(density))
    return mapped(backends.kernels("cpu", "color").separate, images, torch.float32, space)


def combine(amounts: Tensor, density: str, stains: tuple[float, ...], dtype: torch.dtype) -> Tensor:
    space = stain_space(stains, *offset_and_white(density))
    out = with_huge_pages(empty_result(amounts, dtype))
    backends.kernels("cpu", "color").combine(amounts, out, space)
    return out


def chain(images: Tensor, mixes: Tensor, curves: Tensor, fade: tuple[float, float]) -> Tensor:
    kernel = backends.kernels("cpu", "color").chain
    return mapped(kernel, images, images.dtype, mixes, curves, fade)


def paint(images: Tensor, logits: Tensor, fade: tuple[float, float]) -> Tensor:
    return mapped(backends.kernels("cpu", "color").paint, images, images.dtype, logits, fade)
