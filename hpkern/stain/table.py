"""Storing one slide's map for all 2²⁴ colours."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpkern._runtime.memory import with_huge_pages
from hpkern.ops.color import functional as color
from hpkern.stain.blocks import LARGE_BLOCK, map_blocks
from hpkern.stain.matching import MatchingNormalizer
from hpkern.stain.tissue import measuring_backend

COLOURS = 1 << 24
_BREAK_EVEN = COLOURS  # Filling a table costs as much as mapping this many pixels.


def make_table(recolour: Callable[[Tensor], Tensor], device: torch.device) -> Tensor:
    """What a function of (1, 3, H, W) uint8 images makes of each colour, for `look_up`."""
    table = with_huge_pages(torch.empty(COLOURS, dtype=torch.int32, device=device))
    # Each entry starts as the opaque RGBA colour that it stands for: its index, with a top byte of
    # 255, which makes it negative.
    torch.arange(-COLOURS, 0, out=table)
    for part in table.view(torch.uint8).view(-1, 1, 256, 4096, 4).movedim(-1, 2):
        part.copy_(color.replace_colours(part, recolour(part[:, :3]), measuring_backend()))
    return table.view(256, 256, 256)


def look_up(images: Tensor, table: Tensor) -> Tensor:
    if images.is_cpu:
        return color.look_up(images, table, measuring_backend())
    return map_blocks(lambda x, _: color.look_up(x, table, "reference"), images, LARGE_BLOCK)


class _Table(NamedTuple):
    """The table of one slide's map on one device, and how many pixels that map has had."""

    key: tuple[Any, ...]
    pixels_mapped: int = 0
    colours: Tensor | None = None


class TableNormalizer(MatchingNormalizer):
    """After `fit_source`, a long uint8 job looks its colours up, with the same results."""

    def __init__(self, max_gain: float = 5.0) -> None:
        super().__init__(max_gain)
        self._table = _Table(())

    def normalize(self, images: Tensor) -> Tensor:
        if self.source is not None and images.dtype == torch.uint8:
            table = self._current_table(images.device)
            mapped = table.pixels_mapped + images.numel() // 3
            self._table = table._replace(pixels_mapped=mapped)
            if table.colours is not None or mapped > _BREAK_EVEN:
                return look_up(images, self._colours(images.device))
        return super().normalize(images)

    def table(self, device: torch.device | str = "cpu") -> Tensor:
        """The slide's (256, 256, 256, 3) uint8 colours, indexed by red, green and blue."""
        colours = self._colours(torch.empty(0, device=device).device)
        return colours[..., None].view(torch.uint8)[..., :3].transpose(0, 2).contiguous()

    def _current_table(self, device: torch.device) -> _Table:
        if self.source is None or self.template is None:
            raise RuntimeError("there is a table only after fit(template) and fit_source(tiles)")
        fitted = self.source, self.template, self.source_glass
        key = (
            device,
            self.max_gain,
            self.source_spares_dim_glass,
            *(each.tobytes() for each in fitted if each is not None),
        )
        table = self._table
        return table if table.key == key else _Table(key)

    def _colours(self, device: torch.device) -> Tensor:
        table = self._current_table(device)
        colours = table.colours
        if colours is None:
            colours = make_table(self.normalize_part, device)
            self._table = table._replace(colours=colours)
        return colours

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_table": _Table(())}  # Its 64 MiB can be made again.
