"""The augmentation steps: each layout, sizes that end in a partial vector, and several bands."""

import torch
from torch import Tensor

from hpkern.check.case import Case
from hpkern.check.color import random_images
from hpkern.ops.augment import functional as augment
from hpkern.ops.augment.primitives import KERNELS

_ORIENTATIONS = ((True, False, True), (False, True, False))


def _reorient(name: str, size: tuple[int, int], dtype: torch.dtype, interleaved: bool) -> Case:
    def make_inputs() -> list[Tensor]:
        return [random_images(size, dtype, interleaved), torch.tensor(_ORIENTATIONS)]

    return Case(f"augment/reorient {name}", make_inputs, augment.reorient, 0, kernels=KERNELS)


def _warp(name: str, size: tuple[int, int], dtype: torch.dtype, interleaved: bool) -> Case:
    def make_inputs() -> list[Tensor]:
        knots = torch.randn(2, 2, *map(augment.knot_count, size))
        zoom, strength, sigma = torch.tensor([[0.8, 1.2], [80, 120], [11, 9]])
        images = random_images(size, dtype, interleaved)
        return [images, torch.tensor(_ORIENTATIONS), zoom, knots, strength, sigma]

    def function(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        images, orientations, zoom, knots, strength, sigma = inputs
        return augment.warp(images, orientations, zoom, knots, strength, sigma, with_nearest=True)

    # The kernel leaves out knots that would move a pixel by less than 1e-4.
    return Case(f"augment/warp {name}", make_inputs, function, 1e-4, kernels=KERNELS)


def _degrade(name: str, size: tuple[int, int], to_uint8: bool) -> Case:
    """uint8 results are interleaved, and have had their brightness and contrast changed."""

    def make_inputs() -> list[Tensor]:
        parameters = torch.tensor([[0.1, 0.02], [0.3, 1], [0.7, 1.3], [1.5, 0.6]])
        colours, seeds = random_images(size, torch.float32, False), torch.tensor([7, -(2**62) - 5])
        return [colours, seeds, *parameters[: 4 if to_uint8 else 2]]

    def function(x: Tensor, seeds: Tensor, noise: Tensor, blur: Tensor, *light: Tensor) -> Tensor:
        brightness, contrast = light or (None, None)
        dtype = torch.uint8 if to_uint8 else x.dtype
        return augment.degrade(x, brightness, contrast, noise, blur, seeds, dtype, to_uint8)

    tolerance = 1 if to_uint8 else 5e-6
    return Case(f"augment/degrade {name}", make_inputs, function, tolerance, kernels=KERNELS)


CASES = [
    _reorient("uint8 interleaved", (35, 35), torch.uint8, True),
    _reorient("float16 oblong", (131, 9), torch.float16, False),
    _warp("uint8 interleaved", (21, 21), torch.uint8, True),
    _warp("float32 oblong", (131, 11), torch.float32, False),
    _degrade("to uint8", (21, 37), to_uint8=True),
    _degrade("float32", (131, 11), to_uint8=False),
]
