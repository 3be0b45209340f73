from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hpkern.check.case import Case
from hpkern.ops.cam.functional import cam, cam_overlay
from hpkern.ops.cam.primitives import KERNELS

_TOLERANCE = 1e-5
_raw = partial(cam, relu=False, normalize=False)


def _operands(
    features: tuple[int, ...],
    weights: tuple[int, ...],
    dtype: torch.dtype = torch.float32,
    weight_dtype: torch.dtype | None = None,
    grad: bool = False,
) -> Callable[[], list[Tensor]]:
    return lambda: [
        torch.randn(features).to(dtype).requires_grad_(grad),
        torch.randn(weights).to(weight_dtype or dtype).requires_grad_(grad),
    ]


def _with_images(
    images: tuple[int, ...], operands: Callable[[], list[Tensor]]
) -> Callable[[], list[Tensor]]:
    return lambda: [torch.randint(256, images, dtype=torch.uint8), *operands()]


def _channels_last(features: Tensor, weights: Tensor) -> Tensor:
    return cam(features.movedim(-1, 1), weights, (40, 32))


def _tokens(tokens: Tensor, weights: Tensor) -> Tensor:
    return cam(tokens[:, 1:].unflatten(1, (3, 4)).movedim(-1, 1), weights, (25, 37))


def _per_element_channels_last(features: Tensor, weights: Tensor) -> Tensor:
    return cam(features.movedim(-1, 1), weights.movedim(-1, 2), 20)


# A map value halfway between two levels may round to either. Copper's neighbouring colours differ
# by 2 at most, so with this alpha the overlays differ by 1 at most.
def _overlay(images: Tensor, features: Tensor, weights: Tensor) -> Tensor:
    return cam_overlay(images, features, weights, "copper", 0.4)


def _interleaved_overlay(images: Tensor, features: Tensor, weights: Tensor) -> Tensor:
    return _overlay(images.movedim(-1, 1)[:, :3], features, weights)


_SMALL = _operands((2, 12, 3, 4), (2, 12))

_case = partial(Case, kernels=KERNELS)

CASES: list[Case] = [
    _case(
        "cam/2D",
        _operands((2, 96, 7, 7), (2, 1, 96)),
        partial(cam, size=(48, 64)),
        _TOLERANCE,
        tuned=True,
    ),
    _case(
        "cam/2D channels-last bfloat16, five classes",
        _operands((1, 5, 4, 72), (5, 72), torch.bfloat16, torch.float32),
        _channels_last,
        _TOLERANCE,
        tuned=True,
    ),
    _case(
        "cam/ViT tokens float16",
        _operands((2, 13, 50), (2, 2, 50), torch.float16),
        _tokens,
        _TOLERANCE,
    ),
    _case(
        "cam/3D",
        _operands((1, 19, 5, 6, 7), (2, 19)),
        partial(cam, size=(11, 18, 16)),
        _TOLERANCE,
        tuned=True,
    ),
    _case(
        "cam/shrinking, signed, float64",
        _operands((1, 9, 37, 41), (1, 9), torch.float64),
        partial(cam, size=(13, 9), relu=False),
        1e-12,
    ),
    _case("cam/same size", _operands((1, 5, 9, 10, 13), (2, 5)), cam, _TOLERANCE),
    _case(
        "cam/not normalised, flagged",
        _SMALL,
        partial(cam, size=(3, 21), normalize=False, return_blank=True),
        _TOLERANCE,
    ),
    _case(
        "cam/per-element channels-last",
        _operands((2, 3, 5, 36), (2, 2, 3, 5, 36)),
        _per_element_channels_last,
        _TOLERANCE,
    ),
    _case(
        "cam/raw sum", _operands((2, 21, 5, 7), (3, 21), grad=True), _raw, _TOLERANCE, _TOLERANCE
    ),
    _case(
        "cam/raw sum per element 3D",
        _operands((2, 10, 2, 3, 4), (2, 2, 10, 2, 3, 4), grad=True),
        _raw,
        _TOLERANCE,
        _TOLERANCE,
    ),
    _case("cam/overlay", _with_images((2, 3, 20, 32), _SMALL), _overlay, 1, tuned=True),
    _case(
        "cam/overlay interleaved",
        _with_images((2, 20, 32, 3), _SMALL),
        _interleaved_overlay,
        1,
        tuned=True,
    ),
    _case(
        "cam/overlay of RGBA, odd width",
        _with_images((2, 9, 23, 4), _SMALL),
        _interleaved_overlay,
        1,
    ),
    _case(
        "cam/overlay of a grey volume",
        _with_images((1, 1, 7, 10, 13), _operands((1, 8, 2, 3, 4), (2, 8))),
        _overlay,
        1,
    ),
]
