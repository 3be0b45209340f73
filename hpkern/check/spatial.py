from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hpkern.check.case import Case
from hpkern.ops.spatial.checks import Padding
from hpkern.ops.spatial.functional import (
    compose_fields,
    gaussian_smooth,
    integrate_velocity,
    local_ncc,
    mutual_information,
    warp,
)
from hpkern.ops.spatial.primitives import KERNELS

_TOLERANCE = 1e-5
_Draw = Callable[[], Tensor]


def _inputs(*draws: _Draw, dtype: torch.dtype = torch.float32) -> Callable[[], list[Tensor]]:
    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(dtype).requires_grad_() if tensor.is_floating_point() else tensor

    return lambda: [convert(draw()) for draw in draws]


def _volume(*shape: int) -> _Draw:
    return lambda: torch.rand(shape)


def _labels(*shape: int, dtype: torch.dtype = torch.uint8) -> _Draw:
    return lambda: torch.randint(1, 100, shape).to(dtype)


def _mask(*shape: int) -> _Draw:
    return lambda: torch.rand(shape) < 0.7


def _field(samples: int, *size: int, reach: float = 1.0) -> _Draw:
    """In 64ths, so that every type finds the same cells: the gradient jumps at their faces."""
    return lambda: (64 * reach * torch.randn(samples, 3, *size)).round() / 64


def _affine(samples: int) -> _Draw:
    return lambda: torch.eye(3, 4) + torch.randint(-3, 4, (samples, 3, 4)) / 16


def _with_affine(volume: Tensor, field: Tensor, affine: Tensor) -> Tensor:
    return warp(volume, field, -2.0, affine=affine)


def _by_affine(volume: Tensor, affine: Tensor) -> Tensor:
    shared = volume.expand(len(affine), -1, -1, -1, -1)
    return warp(shared, padding="border", affine=affine, size=(4, 7, 19))


def _nearest_by_affine(labels: Tensor, affine: Tensor) -> Tensor:
    return warp(labels, padding=7, affine=affine, size=(4, 7, 19), mode="nearest")


def _nearest(padding: Padding) -> Callable[..., Tensor]:
    return partial(warp, padding=padding, mode="nearest")


def _without_gradients(make_inputs: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
    return lambda: [each.detach() for each in make_inputs()]


def _one_gradient(make_inputs: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
    def make() -> list[Tensor]:
        first, second = make_inputs()
        return [first.detach(), second]

    return make


def _weighted(loss: Callable[..., Tensor], **options: object) -> Callable[..., Tensor]:
    return lambda first, second, mask: loss(first, second, weight=mask, reduction="none", **options)


def _ct() -> Tensor:
    """A noisy body in flat air."""
    return torch.nn.functional.pad(500 * torch.rand(1, 1, 3, 4, 9), [5] * 6) - 1000.25


def _case(
    name: str,
    make_inputs: Callable[[], list[Tensor]],
    function: Callable[..., Tensor],
    tolerance: float = _TOLERANCE,
    gradient_tolerance: float | None = None,
    tuned: bool = False,
) -> Case:
    tolerances = tolerance, gradient_tolerance or tolerance
    return Case(f"spatial/{name}", make_inputs, function, *tolerances, tuned, kernels=KERNELS)


_IMAGE, _PAIR = _volume(1, 1, 7, 9, 35), _volume(2, 2, 5, 6, 11)

CASES: list[Case] = [
    _case("warp", _inputs(_IMAGE, _field(1, 7, 9, 35, reach=0.5)), warp, tuned=True),
    _case(
        "warp far, to another size, with the border",
        _inputs(_volume(2, 3, 4, 5, 6), _field(2, 3, 6, 17, reach=4)),
        partial(warp, padding="border"),
    ),
    _case(
        "warp of a slice, float64",
        _inputs(_volume(1, 2, 6, 9, 1), _field(1, 6, 9, 1), dtype=torch.float64),
        warp,
        1e-12,
    ),
    _case(
        "warp bfloat16",
        _inputs(_IMAGE, _field(1, 3, 4, 18), dtype=torch.bfloat16),
        warp,
        gradient_tolerance=4e-3,
    ),
    _case(
        "warp by a field and an affine map, with a constant outside",
        _inputs(_volume(2, 1, 6, 7, 20), _field(2, 5, 6, 21), _affine(2)),
        _with_affine,
    ),
    _case(
        "warp one volume by two affine maps", _inputs(_IMAGE, _affine(2)), _by_affine, tuned=True
    ),
    _case(
        "warp labels",
        _without_gradients(_inputs(_labels(2, 1, 5, 6, 19), _field(2, 5, 6, 19))),
        _nearest("zeros"),
        0,
        tuned=True,
    ),
    _case(
        "warp int16 labels, with the border",
        _without_gradients(_inputs(_labels(1, 2, 3, 4, 5, dtype=torch.int16), _field(1, 4, 5, 9))),
        _nearest("border"),
        0,
    ),
    _case(
        "warp int64 labels by an affine map",
        _without_gradients(_inputs(_labels(2, 1, 4, 6, 17, dtype=torch.int64), _affine(2))),
        _nearest_by_affine,
        0,
    ),
    _case("compose", _inputs(_field(2, 4, 5, 6), _field(2, 5, 4, 19)), compose_fields, tuned=True),
    _case(
        "scaling and squaring",
        _inputs(_field(1, 6, 7, 18)),
        partial(integrate_velocity, steps=2),
        tuned=True,
    ),
    _case("smooth", _inputs(_IMAGE), partial(gaussian_smooth, sigma=1.0), tuned=True),
    _case(
        "smooth further than the volume reaches, float64",
        _inputs(_volume(2, 2, 3, 4, 2), dtype=torch.float64),
        partial(gaussian_smooth, sigma=(2.5, 0, 1.7)),
        1e-12,
    ),
    _case("local NCC", _one_gradient(_inputs(_IMAGE, _IMAGE)), local_ncc, tuned=True),
    _case(
        "local NCC without gradients",
        _without_gradients(_inputs(_IMAGE, _IMAGE)),
        partial(local_ncc, window=3),
        tuned=True,
    ),
    # The gradient's rounding grows with a window's brightness over its contrast, here up to 2000.
    _case("local NCC of CT", _inputs(_ct, _ct), partial(local_ncc, window=5), _TOLERANCE, 3e-4),
    _case(
        "local NCC with a weight and a flat window, float64",
        _inputs(_PAIR, _PAIR, _mask(2, 1, 5, 6, 11), dtype=torch.float64),
        _weighted(local_ncc, window=(7, 1, 3)),
        1e-12,
    ),
    _case(
        "mutual information",
        _inputs(_IMAGE, _IMAGE),
        partial(mutual_information, value_range=(0, 1)),
        gradient_tolerance=1e-4,
        tuned=True,
    ),
    _case(
        "mutual information with a weight, float64",
        _inputs(_PAIR, _PAIR, _mask(2, 1, 5, 6, 11), dtype=torch.float64),
        _weighted(mutual_information, bins=7),
        1e-10,
    ),
]
