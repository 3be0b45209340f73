"""Viewing a layer's output as a feature map (N, C, *positions), without copying it."""

import math
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

_MOST_PREFIX_TOKENS = 8  # class, distillation and register tokens


View = Callable[[Tensor], Tensor]


def layout_of(
    shape: tuple[int, ...], layer: nn.Module, model: nn.Module, input_shape: tuple[int, ...]
) -> View | None:
    """For channels-first (CNNs), channels-last (Swin) or tokens (ViT); None for anything else."""
    images, _, *size = input_shape
    if shape[:1] != (images,):
        return None
    if len(shape) == len(input_shape):
        channels = -1 if _has_channels_last(shape, layer, model) else 1
        return lambda output: output.movedim(channels, 1)
    if len(shape) == 3 and (grid := _token_grid(shape[1], size, model)):
        return lambda tokens: tokens[:, -math.prod(grid) :].unflatten(1, grid).movedim(-1, 1)
    return None


def _has_channels_last(shape: tuple[int, ...], layer: nn.Module, model: nn.Module) -> bool:
    """Judged by the widths of the modules in the layer or, failing that, in the model."""
    for scope in (layer, model):
        first: set[int] = set()
        last: set[int] = set()
        for module in scope.modules():
            if isinstance(module, _ConvNd):
                first.add(module.out_channels)
            elif isinstance(module, _NormBase):
                first.add(module.num_features)
            elif isinstance(module, nn.LayerNorm) and len(module.normalized_shape) == 1:
                on_images = type(module).__name__.endswith(("2d", "3d"))
                (first if on_images else last).add(module.normalized_shape[0])
            elif isinstance(module, nn.Linear) and scope is layer:  # else it may be the head
                last.add(module.out_features)
        if (shape[1] in first) != (shape[-1] in last):
            return shape[-1] in last
    return False


def _token_grid(tokens: int, size: list[int], model: nn.Module) -> list[int] | None:
    def spare(grid: list[int]) -> int:
        return tokens - math.prod(grid)

    patch = next(filter(None, map(_patch_size, model.modules())), ())
    if len(patch) == len(size):
        grid = [length // step for length, step in zip(size, patch, strict=True)]
        if 0 <= spare(grid) <= _MOST_PREFIX_TOKENS and 0 not in grid:
            return grid
    # Hybrid and hierarchical models: any patch that is equal on all sides and tiles the input.
    common = math.gcd(*size)
    grids = [
        [length // side for length in size] for side in range(1, common + 1) if common % side == 0
    ]
    fitting = (grid for grid in grids if 0 <= spare(grid) <= _MOST_PREFIX_TOKENS)
    return next((grid for grid in fitting if math.prod(grid) > 1), None)


def _patch_size(module: nn.Module) -> tuple[int, ...]:
    """Of a convolution, or of the einops Rearrange with which MONAI's perceptron cuts patches."""
    if isinstance(module, _ConvNd):
        return module.stride
    lengths = getattr(module, "axes_lengths", {})
    return tuple(lengths[name] for name in ("p1", "p2", "p3") if name in lengths)
