"""Whether a map points at the lesion."""

from typing import NamedTuple

from torch import Tensor


class Pointing(NamedTuple):
    peak: float
    """1 if the map's peak lies on the mask, else 0. Tied peaks share the point."""
    chance: float
    """The same for a cell drawn at random."""
    centre: float
    """The same for the image's centre, which peaks tend to favour whatever the image shows."""


def pointing(raw: Tensor, mask: Tensor) -> Pointing:
    """Judge an (h, w) map on an (H, W) bool mask. A cell stands for the pixel at its centre."""
    rows, columns = (
        [(2 * cell + 1) * pixels // (2 * cells) for cell in range(cells)]
        for cells, pixels in zip(raw.shape, mask.shape, strict=True)
    )
    on_mask = mask[rows][:, columns].double()
    return Pointing(
        peak=on_mask[raw == raw.max()].mean().item(),
        chance=on_mask.mean().item(),
        centre=float(mask[mask.shape[0] // 2, mask.shape[1] // 2]),
    )
