"""The relevance index: each class's share of an image's maps."""

from typing import Literal, overload

import torch
from torch import Tensor


def _evidence(maps: Tensor) -> Tensor:
    # Subtracting one map first makes equal maps exactly zero, which a rounded mean might not.
    relative = maps - maps[:, :1]
    return relative.sub_(relative.mean(1, keepdim=True)).relu_().sum(2)


def _area(maps: Tensor) -> Tensor:
    wins = (maps == maps.amax(1, keepdim=True)).to(maps.dtype)
    return (wins / wins.sum(1, keepdim=True)).sum(2)


def _minmax(maps: Tensor) -> Tensor:
    low, high = maps.aminmax(dim=2)
    return ((maps - low[..., None]).sum(2) / (high - low)).masked_fill(high == low, 0)


_MODES = {"evidence": _evidence, "area": _area, "minmax": _minmax}


@overload
def relevance_index(
    raw: Tensor, mode: str = "evidence", *, return_sums: Literal[False] = False
) -> Tensor: ...
@overload
def relevance_index(
    raw: Tensor, mode: str = "evidence", *, return_sums: Literal[True]
) -> tuple[Tensor, Tensor]: ...
def relevance_index(
    raw: Tensor, mode: str = "evidence", *, return_sums: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """Each class's share E[k] / Σ E of an image's maps, as (N, K); 1/K where Σ E is 0.

    It is neither a probability nor a lesion's area. An image with a non-finite value gets NaN.

    Args:
        raw: Signed maps (N, K, *positions) of all K ≥ 2 classes: `explainer(x, "all").raw`.
        mode: What E[k] is. "evidence": the sum of map k's excess over the mean of the maps.
            "area": the number of positions where it is the largest, with ties split equally.
            "minmax": its sum when stretched over [0, 1] by itself, which can favour the wrong
            class, and is for comparison only.
        return_sums: Also return each map's sum, (N, K).
    """
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {list(_MODES)}, got {mode!r}")
    if not isinstance(raw, Tensor):
        raise TypeError(f"raw must be a tensor, such as a result's .raw, got {type(raw).__name__}")
    if raw.dim() < 3 or raw.shape[1] < 2 or 0 in raw.shape[2:]:
        raise ValueError(
            f'raw must be (N, K, *positions) for all K ≥ 2 classes (classes="all"), '
            f"got {tuple(raw.shape)}"
        )
    maps = raw.flatten(2).to(torch.promote_types(raw.dtype, torch.float32))
    amounts = _MODES[mode](maps)
    total = amounts.sum(1, keepdim=True)
    shares = (amounts / total).masked_fill(total == 0, 1 / maps.shape[1])
    finite = maps.amin((1, 2)).isfinite() & maps.amax((1, 2)).isfinite()
    shares = shares.where(finite[:, None], torch.nan)
    return (shares, maps.sum(2)) if return_sums else shares
