"""Stain and HSV jitter: each dtype, and each way in which the kernels walk memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpkern.check.case import Case
from hpkern.ops.color.function import hed_jitter, hsv_jitter, log_affine
from hpkern.ops.color.primitives import KERNELS

_TOLERANCES = {torch.uint8: 1, torch.float32: 2e-6, torch.float16: 5e-4, torch.bfloat16: 4e-3}
_STANDARDISED: dict[str, Any] = {"mean": (0.7, 0.5, 0.6), "std": (0.2, 0.25, 0.15)}
_MACENKO: dict[str, Any] = {"offset": 1 / 255, "white": 240 / 255}


def _case(
    name: str,
    jitter: Callable[..., Tensor],
    size: tuple[int, int],
    stored: torch.dtype = torch.uint8,
    interleaved: bool = False,
    view: Callable[[Tensor], Tensor] = lambda images: images,
    tuned: bool = True,
    bounded: bool = False,
    **options: Any,
) -> Case:
    def make_inputs() -> list[Tensor]:
        images = (torch.rand(2, *size, 3) * (256 if stored == torch.uint8 else 1)).to(stored)
        images = images.movedim(-1, 1) if interleaved else images.movedim(-1, 1).contiguous()
        if jitter is hsv_jitter:
            return [images, torch.tensor([-0.3, 0.6]), torch.tensor([0.8, -0.5])]
        if jitter is log_affine:
            matrix = torch.eye(3) + torch.empty(2, 3, 3).uniform_(-0.4, 0.4)
            return [images, matrix, *[torch.tensor([[0.9, 4, 1], [0.7, 1, 0.2]])] * bounded]
        alpha, beta = torch.empty(2, 2, 3).uniform_(-0.2, 0.2)
        inputs = images, 1 + alpha, beta
        return [each.requires_grad_(images.is_floating_point()) for each in inputs]

    def function(images: Tensor, *parameters: Tensor) -> Tensor:
        if bounded:
            return jitter(images, parameters[0], bound=parameters[1], **options)
        return jitter(view(images), *parameters, **options)

    tolerance = _TOLERANCES[options.get("dtype", stored)]
    return Case(
        f"color/{name}",
        make_inputs,
        function,
        tolerance,
        max(tolerance, 2e-5),
        tuned,
        kernels=KERNELS,
    )


_hed = functools.partial(_case, jitter=hed_jitter)
_hsv = functools.partial(_case, jitter=hsv_jitter)

CASES = [
    _hed("hed uint8 planar", size=(48, 52)),
    _hed("hed uint8 interleaved", size=(48, 52), interleaved=True),
    _hed("hed uint8 groups of four", size=(30, 30), interleaved=True, density="beer-lambert"),
    _hed("hed uint8 odd", size=(37, 31), interleaved=True),
    _hed("hed uint8 to float32", size=(20, 28), dtype=torch.float32, **_STANDARDISED),
    _hed("hed uint8 to bfloat16", size=(20, 28), interleaved=True, dtype=torch.bfloat16),
    _hed("hed float32 planar", size=(68, 64), stored=torch.float32, density="beer-lambert"),
    _hed(
        "hed float32 interleaved",
        size=(22, 30),
        stored=torch.float32,
        interleaved=True,
        **_STANDARDISED,
    ),
    _hed(
        "hed float16 cropped",
        size=(20, 48),
        stored=torch.float16,
        view=lambda x: x[..., 2:, 8:32],
        tuned=False,
    ),
    _hed(
        "hed bfloat16 strided",
        size=(21, 35),
        stored=torch.bfloat16,
        view=lambda x: x[..., ::2],
        tuned=False,
    ),
    _case("log-affine uint8", log_affine, (48, 52), **_MACENKO),
    _case("log-affine bounded", log_affine, (24, 28), interleaved=True, bounded=True, **_MACENKO),
    _hsv("hsv uint8 planar", size=(48, 52)),
    _hsv("hsv uint8 interleaved", size=(48, 52), interleaved=True),
    _hsv("hsv float32 odd", size=(13, 19), stored=torch.float32, **_STANDARDISED),
]
