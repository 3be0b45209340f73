"""The colour maps: each dtype, and each way in which the kernels walk memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpkern.check.case import Case
from hpkern.ops.color import functional as color
from hpkern.ops.color.checks import TABLE_SHAPE
from hpkern.ops.color.functional import hed_jitter, hsv_jitter
from hpkern.ops.color.primitives import CPU_KERNELS, KERNELS

_TOLERANCES = {torch.uint8: 1, torch.float32: 2e-6, torch.float16: 5e-4, torch.bfloat16: 4e-3}
_STANDARDISED: dict[str, Any] = {"mean": (0.7, 0.5, 0.6), "std": (0.2, 0.25, 0.15)}


def random_images(size: tuple[int, int], dtype: torch.dtype, interleaved: bool) -> Tensor:
    """Two RGB images."""
    images = (torch.rand(2, *size, 3) * (256 if dtype == torch.uint8 else 1)).to(dtype)
    return images.movedim(-1, 1) if interleaved else images.movedim(-1, 1).contiguous()


def _jitter_case(
    name: str,
    jitter: Callable[..., Tensor],
    size: tuple[int, int],
    stored: torch.dtype = torch.uint8,
    interleaved: bool = False,
    view: Callable[[Tensor], Tensor] = lambda images: images,
    tuned: bool = True,
    **options: Any,
) -> Case:
    def make_inputs() -> list[Tensor]:
        images = random_images(size, stored, interleaved)
        if jitter is hsv_jitter:
            return [images, torch.tensor([-0.3, 0.6]), torch.tensor([0.8, -0.5])]
        alpha, beta = torch.empty(2, 2, 3).uniform_(-0.2, 0.2)
        inputs = images, 1 + alpha, beta
        return [each.requires_grad_(images.is_floating_point()) for each in inputs]

    def function(images: Tensor, *parameters: Tensor) -> Tensor:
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


def _colours_of_rgba(images: Tensor) -> Tensor:
    rgba = torch.cat([images, images[:, :1]], 1).contiguous(memory_format=torch.channels_last)
    return rgba[:, :3]


def _gamuts(count: int) -> Tensor:
    """Planes through the middle of the colour cube, with about a third of it inside them all."""
    normals = 4 * torch.randn(count, 5, 3)
    return torch.cat([normals, 3 - normals.sum(2, keepdim=True) / 2], 2)


def _log_affine_case(
    name: str, size: tuple[int, int], dtype: torch.dtype, interleaved: bool
) -> Case:
    def make_inputs() -> list[Tensor]:
        matrix = torch.eye(3) + torch.empty(2, 3, 3).uniform_(-0.4, 0.4)
        bound = torch.tensor([[0.9, 4, 1], [0.7, 1, 0.2]])
        return [random_images(size, dtype, interleaved), matrix, bound, _gamuts(2)]

    def function(images: Tensor, matrix: Tensor, bound: Tensor, gamut: Tensor) -> Tensor:
        return color.log_affine(images, matrix, 1 / 255, 240 / 255, bound, gamut)

    name = f"color/log-affine {_name(dtype)} {name}"
    return Case(name, make_inputs, function, _TOLERANCES[dtype], tuned=True, kernels=KERNELS)


def _cpu_cases(
    name: str,
    function: Callable[..., Tensor],
    parameters: Callable[[Tensor], Sequence[Tensor]] = lambda images: (),
    tolerance: float = 1,
    float_tolerance: float = 2e-6,
) -> list[Case]:
    """One for interleaved uint8 and one for planar floats. Both end in a partial vector."""

    def make_inputs(dtype: torch.dtype) -> list[Tensor]:
        images = random_images((37, 31), dtype, interleaved=dtype == torch.uint8)
        return [images, *parameters(images)]

    return [
        Case(
            f"color/{name} {_name(dtype)}",
            functools.partial(make_inputs, dtype),
            function,
            tolerance if dtype == torch.uint8 else float_tolerance,
            kernels=CPU_KERNELS,
        )
        for dtype in (torch.uint8, torch.float32)
    ]


def _separate_and_combine(images: Tensor) -> Tensor:
    amounts = color.separate_stains(images, "beer-lambert")
    return color.combine_stains(0.8 * amounts, "beer-lambert", dtype=images.dtype)


def _lab_parameters(_: Tensor) -> list[Tensor]:
    return [torch.empty(2, 3).uniform_(0.7, 1.3), 5 * torch.randn(2, 3), _gamuts(2)]


def _bytes_case(
    name: str, function: Callable[..., Tensor], make_inputs: Callable[[], Sequence[Tensor]]
) -> Case:
    return Case(f"color/{name}", make_inputs, function, 0, kernels=CPU_KERNELS)


def _images_and_table() -> list[Tensor]:
    words = torch.arange(1 << 24, dtype=torch.int32).mul_(113)
    return [random_images((37, 31), torch.uint8, True), words.view(TABLE_SHAPE)]


def _rgba_and_colours() -> list[Tensor]:
    rgba = torch.randint(256, (2, 37, 31, 4), dtype=torch.uint8).movedim(-1, 1)
    return [rgba, random_images((37, 31), torch.uint8, True)]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


_hed = functools.partial(_jitter_case, jitter=hed_jitter)
_hsv = functools.partial(_jitter_case, jitter=hsv_jitter)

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
    _hed("hed uint8 from RGBA", size=(23, 29), view=_colours_of_rgba, tuned=False),
    _log_affine_case("planar", (48, 52), torch.uint8, False),
    _log_affine_case("interleaved", (24, 28), torch.float32, True),
    _hsv("hsv uint8 planar", size=(48, 52)),
    _hsv("hsv uint8 interleaved", size=(48, 52), interleaved=True),
    _hsv("hsv float32 odd", size=(13, 19), stored=torch.float32, **_STANDARDISED),
    *_cpu_cases("separate stains", color.separate_stains, tolerance=2e-6),
    *_cpu_cases("separate and combine stains", _separate_and_combine),
    *_cpu_cases("rgb to lab", color.rgb_to_lab, tolerance=2e-6),
    *_cpu_cases("lab affine", color.lab_affine, _lab_parameters, float_tolerance=1e-5),
    *_cpu_cases("gamut weights", color.gamut_weights, lambda _: [_gamuts(2)], 2e-6),
    *_cpu_cases("gamut counts", color.gamut_counts, lambda _: [_gamuts(3)], 0, 0),
    *_cpu_cases("gamut blend", color.gamut_blend, lambda x: [torch.randn(x.shape), _gamuts(2)]),
    _bytes_case("look up", color.look_up, _images_and_table),
    _bytes_case("replace colours", color.replace_colours, _rgba_and_colours),
]
