"""How well two label maps agree, label by label."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def dice(predicted: Tensor, true: Tensor, labels: Sequence[int]) -> list[float]:
    """2|A ∩ B| / (|A| + |B|) for each label, or NaN where neither map has it.

    The maps hold integers and have one shape.
    """
    _require_one_shape(predicted, true)
    predicted, true = predicted.flatten(), true.flatten()
    in_predicted, in_true, in_both = (
        _counts(values, labels) for values in (predicted, true, true[predicted == true])
    )
    return (2 * in_both / (in_predicted + in_true)).tolist()


def hd95(
    predicted: Tensor, true: Tensor, labels: Sequence[int], spacing: Sequence[float] = (1, 1, 1)
) -> list[float]:
    """MONAI's 95th-percentile Hausdorff distance between (D, H, W) maps, in units of `spacing`.

    It is infinite for a label that one map lacks, and NaN where both do. Every boundary voxel
    counts once, whereas Learn2Reg weights the surface by area.
    """
    _require_one_shape(predicted, true)
    masks = ((predicted == label, true == label) for label in labels)
    return [_hd95(first, second, [float(step) for step in spacing]) for first, second in masks]


def _counts(values: Tensor, labels: Sequence[int]) -> Tensor:
    if values.dtype == torch.uint8:
        counts = dict(enumerate(values.bincount().tolist()))
    else:  # ids can be too sparse for a bin each
        counts = dict(
            zip(*(each.tolist() for each in values.unique(return_counts=True)), strict=True)
        )
    return torch.tensor([counts.get(label, 0) for label in labels], dtype=torch.float64)


def _hd95(first: Tensor, second: Tensor, spacing: list[float]) -> float:
    from monai.metrics import compute_hausdorff_distance  # takes seconds, and Dice needs none of it

    if not (first.any() and second.any()):
        return math.inf if first.any() or second.any() else math.nan
    # MONAI crops too, but only after making several floating-point copies of the whole volume.
    voxels = (first | second).nonzero()
    box = tuple(map(slice, voxels.amin(0).tolist(), (voxels.amax(0) + 1).tolist()))
    first, second = (mask[box][None, None].cpu() for mask in (first, second))
    distance = compute_hausdorff_distance(
        first, second, include_background=True, percentile=95, spacing=spacing
    )
    return distance.item()


def _require_one_shape(predicted: Tensor, true: Tensor) -> None:
    if predicted.shape != true.shape:
        raise ValueError(
            f"label maps must have one shape, got {tuple(predicted.shape)} and {tuple(true.shape)}"
        )
