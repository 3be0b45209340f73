"""Normalisers whose map for one slide is worth storing for all 2²⁴ colours."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpkern._runtime.memory import with_huge_pages
from hpkern.stain.blocks import block_size_for_steps, blocks
from hpkern.stain.levels import copy_colours
from hpkern.stain.matching import MatchingNormalizer

_COLOURS = 1 << 24


class _Table(NamedTuple):
    """The table of one slide's map on one device, and how many pixels that map has had."""

    key: tuple[Any, ...]
    pixels_mapped: int = 0
    colours: Tensor | None = None  # red, green, blue and a spare byte in each int32


class TableNormalizer(MatchingNormalizer):
    """After `fit_source`, a long uint8 job looks its colours up, with the same results.

    A subclass defines `measure` and `compute`.
    """

    def __init__(self, max_gain: float = 5.0) -> None:
        super().__init__(max_gain)
        self._table = _Table(())

    def compute(self, images: Tensor, source: np.ndarray, template: np.ndarray) -> Tensor:
        """As `match`. A pixel's result must depend on its colour and the statistics alone."""
        raise NotImplementedError

    def match(self, images: Tensor, source: np.ndarray, template: np.ndarray) -> Tensor:
        if self.source is not None and images.dtype == torch.uint8:
            # Filling the table costs as much as mapping as many pixels, so it waits until then.
            table = self._current_table(images.device)
            mapped = table.pixels_mapped + images.numel() // 3
            self._table = table._replace(pixels_mapped=mapped)
            if table.colours is not None or mapped > _COLOURS:
                return _look_up(images, self._colours(images.device))
        return self.compute(images, source, template)

    def table(self, device: torch.device | str = "cpu") -> Tensor:
        """The slide's (256, 256, 256, 3) uint8 colours, indexed by red, green and blue."""
        colours = self._colours(torch.empty(0, device=device).device)
        return colours.view(torch.uint8).view(256, 256, 256, 4)[..., :3].clone()

    def _current_table(self, device: torch.device) -> _Table:
        if self.source is None or self.template is None:
            raise RuntimeError("there is a table only after fit(template) and fit_source(tiles)")
        key = (
            device,
            self.max_gain,
            self.source_spares_dim_glass,
            self.source.tobytes(),
            self.template.tobytes(),
        )
        table = self._table
        return table if table.key == key else _Table(key)

    def _colours(self, device: torch.device) -> Tensor:
        table = self._current_table(device)
        if table.colours is not None:
            return table.colours
        assert self.source is not None and self.template is not None
        colours = with_huge_pages(torch.zeros(256, 256, 256, 4, dtype=torch.uint8, device=device))
        levels = torch.arange(256, dtype=torch.uint8, device=device)
        for reds, part in zip(levels.split(16), colours.split(16), strict=True):
            grid = torch.stack(torch.meshgrid(reds, levels, levels, indexing="ij"), 1)
            part[..., :3] = self.compute(grid, self.source[None], self.template).movedim(1, -1)
        packed = colours.view(torch.int32).flatten()
        self._table = table._replace(colours=packed)
        return packed

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_table": _Table(())}  # Its 64 MiB can be made again.


def _look_up(images: Tensor, colours: Tensor) -> Tensor:
    out = with_huge_pages(torch.empty_like(images))
    for block in blocks(images, block_size_for_steps(images)):
        red, green, blue = images[block].unbind(1)
        index = blue.int().add_(green.int(), alpha=1 << 8).add_(red.int(), alpha=1 << 16)
        found = colours.index_select(0, index.flatten()).view(torch.uint8).view(*index.shape, 4)
        copy_colours(out[block], found[..., :3].movedim(-1, 1))
    return out
