"""Colour maps as (256, 3) uint8 tables."""

import difflib
import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hpkern._runtime import torch_compat

if TYPE_CHECKING:
    from matplotlib.colors import Colormap


def color_table(colormap: "str | Colormap | Tensor", device: torch.device) -> Tensor:
    """A matplotlib colour map, its name or a table, as a table on the device.

    It may return a cached tensor, so an operator calls `new_table` instead: CUDA graphs refuse an
    operator that keeps what it allocated.
    """
    if isinstance(colormap, Tensor):
        return colormap.to(device)
    if not isinstance(colormap, str):
        return torch.tensor(_colors_of(colormap), dtype=torch.uint8, device=device)
    # A tensor made while a graph is recorded may be a fake one, which must not enter the cache.
    is_recorded = (
        torch_compat.is_tracing()
        or torch_compat.in_dispatch_mode()
        or torch_compat.in_function_transform()
    )
    return new_table(colormap, device) if is_recorded else _cached_table(colormap, device)


def new_table(name: str, device: torch.device) -> Tensor:
    return torch.tensor(_colors_named(name), dtype=torch.uint8, device=device)


_cached_table = functools.cache(new_table)


@torch_compat.constant_when_compiled
def _colors_named(name: str) -> list[list[int]]:
    import matplotlib

    if name not in matplotlib.colormaps:
        near = difflib.get_close_matches(name, list(matplotlib.colormaps), cutoff=0.4)
        raise ValueError(f"matplotlib has no colour map {name!r}; near names: {near}")
    return _colors_of(matplotlib.colormaps[name])


def _colors_of(colormap: "Colormap") -> list[list[int]]:
    from matplotlib.colors import Colormap

    if not isinstance(colormap, Colormap):
        raise TypeError(
            f"colormap must be a name, a matplotlib Colormap or a tensor, got {type(colormap)}"
        )
    colors = colormap([level / 255 for level in range(256)])[:, :3]
    return (255 * colors).round().astype(int).tolist()
