"""Comparisons for `cam`, `cam_overlay` and `Explainer`."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hpkern import reference
from hpkern._runtime.backends import use_backend
from hpkern.bench.harness import Comparison, Contender, on_each_backend, require_close
from hpkern.explain.explainer import Explainer
from hpkern.functional import cam, cam_overlay
from hpkern.ops.cam.checks import plan_shapes
from hpkern.ops.cam.colormaps import color_table
from hpkern.ops.cam.primitives import KERNELS

Shape = tuple[int, ...]

# Features, map size and classes: resnet50 on one image and on a batch, and a 3D network.
JOBS: list[tuple[Shape, Shape, int]] = [
    ((1, 2048, 7, 7), (224, 224), 1),
    ((32, 2048, 7, 7), (224, 224), 1),
    ((32, 2048, 7, 7), (224, 224), 4),
    ((2, 256, 10, 12, 14), (80, 96, 112), 1),
]

_MAX_VALUES = 2**27  # checking an overlay in float64 takes about 120 bytes for each


def plain_cam(features: Tensor, weights: Tensor, size: Shape) -> Tensor:
    """As CAM libraries write it, but with the sum as one matrix product."""
    mode = "bilinear" if len(size) == 2 else "trilinear"
    maps = F.interpolate(_rectified_sum(features, weights), size, mode=mode)
    return _min_max(maps)


def matmul_cam(features: Tensor, weights: Tensor, matrices: list[Tensor]) -> Tensor:
    """The fastest that we know in PyTorch alone on a CPU: one resizing matrix for each axis."""
    maps = _rectified_sum(features, weights) @ matrices[-1].T
    maps = matrices[-2] @ maps
    if len(matrices) == 3:
        maps = (matrices[0] @ maps.flatten(3)).unflatten(3, maps.shape[3:])
    return _min_max(maps)


def plain_overlay(images: Tensor, maps: Tensor, alpha: float = 0.5) -> Tensor:
    colors = color_table("turbo", maps.device)[(255 * maps).round().long()].movedim(-1, 2)
    return ((1 - alpha) * images[:, None] + alpha * colors).round().to(torch.uint8)


def _rectified_sum(features: Tensor, weights: Tensor) -> Tensor:
    return torch.bmm(weights, features.flatten(2)).relu_().unflatten(2, features.shape[2:])


def _min_max(maps: Tensor) -> Tensor:
    positions = tuple(range(2, maps.dim()))
    maps -= maps.amin(positions, keepdim=True)
    return maps.div_(maps.amax(positions, keepdim=True) + 1e-7)


def resizing_matrices(features: Tensor, size: Shape) -> list[Tensor]:
    return [
        F.interpolate(torch.eye(old, device=features.device)[None], new, mode="linear")[0].T
        for old, new in zip(features.shape[2:], size, strict=True)
    ]


def _operands(shape: Shape, classes: int, device: str) -> list[Tensor]:
    features = torch.randn(shape, device=device).relu()
    weights = torch.randn(shape[0], classes, shape[1], device=device)
    return [features, weights - weights.mean(2, keepdim=True)]


def _title(shape: Shape, size: Shape, classes: int) -> str:
    noun = "class" if classes == 1 else "classes"
    return f"{'×'.join(map(str, shape))} → {'×'.join(map(str, size))}, {classes} {noun}"


def map_comparison(shape: Shape, size: Shape, classes: int, device: str) -> Comparison:
    result_shape = (shape[0], classes, *size)
    moved = 4 * (math.prod(shape) + math.prod(result_shape))

    def fused(features: Tensor, weights: Tensor) -> Tensor:
        return cam(features, weights, size)

    def check(features: Tensor, weights: Tensor) -> None:
        exact = reference.cam(features.double(), weights.double(), size)
        require_close(fused(features, weights), exact, 1e-5)

    return Comparison(
        f"maps {_title(shape, size, classes)}",
        lambda: _operands(shape, classes, device),
        check,
        [
            *on_each_backend(KERNELS, "hpkern", fused, device, moved),
            Contender("plain PyTorch", lambda a, w: plain_cam(a, w, size)),
            Contender(
                "matmul-resize PyTorch",
                matmul_cam,
                prepare=lambda a, w: (a, w, resizing_matrices(a, size)),
            ),
            Contender("read + write", lambda a, _: (a.sum(), a.new_ones(result_shape)), moved),
        ],
    )


def overlay_comparison(shape: Shape, size: Shape, classes: int, device: str) -> Comparison:
    moved = 4 * math.prod(shape) + 3 * shape[0] * math.prod(size) * (1 + classes)

    def make_inputs() -> list[Tensor]:
        images = torch.randint(256, (shape[0], 3, *size), dtype=torch.uint8, device=device)
        return [images, *_operands(shape, classes, device)]

    def check(images: Tensor, features: Tensor, weights: Tensor) -> None:
        exact = reference.cam_overlay(images, features.double(), weights.double(), "gray")
        require_close(cam_overlay(images, features, weights, "gray"), exact, 1)

    def interleave(images: Tensor, *operands: Tensor) -> list[Tensor]:
        return [images.movedim(1, -1).contiguous().movedim(-1, 1), *operands]

    def plain(images: Tensor, features: Tensor, weights: Tensor) -> Tensor:
        return plain_overlay(images, plain_cam(features, weights, size))

    return Comparison(
        f"overlays {_title(shape, size, classes)}",
        make_inputs,
        check,
        [
            *on_each_backend(KERNELS, "hpkern", cam_overlay, device, moved),
            *on_each_backend(
                KERNELS, "hpkern, channels-last", cam_overlay, device, moved, interleave
            ),
            Contender("plain PyTorch", plain),
            Contender("plain PyTorch, channels-last", plain, prepare=interleave),
        ],
    )


def explainer_comparison(model: nn.Module, name: str, device: str) -> Comparison:
    """Grad-CAM of four classes for eight images, beside the model alone."""
    shape, classes = (8, 3, 224, 224), [0, 1, 2, 3]
    explain = Explainer(model.to(device).eval())

    def check(images: Tensor) -> None:
        maps = explain(images, classes).maps
        with use_backend("reference"):
            require_close(maps, explain(images, classes).maps, 1e-4)

    return Comparison(
        f"Grad-CAM of {name}, {_title(shape, shape[2:], len(classes))}",
        lambda: [torch.randn(shape, device=device)],
        check,
        [
            Contender("forward pass alone", torch.no_grad()(model.__call__)),
            *on_each_backend(KERNELS, "hpkern", lambda images: explain(images, classes), device),
        ],
    )


def comparisons(device: str, jobs: list[tuple[Shape, Shape, int]] = JOBS) -> Iterator[Comparison]:
    for shape, size, classes in jobs:
        plan_shapes(shape, torch.float32, (classes, *shape[1:2]), torch.float32, size)
        if (values := math.prod(shape) + shape[0] * classes * math.prod(size)) > _MAX_VALUES:
            raise ValueError(
                f"features and maps may hold {_MAX_VALUES:,} values together, got {values:,}"
            )
        yield map_comparison(shape, size, classes, device)
        yield overlay_comparison(shape, size, classes, device)
