"""`dice_ce_loss`: the few steps from each class's sums to the loss, the same on every back end."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from hpkern._runtime import torch_compat
from hpkern._runtime.dtypes import real_dtype
from hpkern._runtime.validation import common_device
from hpkern.ops.loss import checks, operators, reference
from hpkern.ops.loss.primitives import KERNELS

_MIN_DENOMINATOR = 1e-8  # nnU-Net's; without smoothing, an absent class would give 0 / 0


def dice_ce_loss(
    logits: Tensor,
    labels: Tensor,
    include_background: bool = True,
    batch: bool = False,
    ignore_index: int | None = None,
    *,
    weight: Tensor | None = None,
    ce_weight: Tensor | None = None,
    lambda_dice: float = 1.0,
    lambda_ce: float = 1.0,
    smooth_nr: float = 1e-5,
    smooth_dr: float = 1e-5,
    squared_pred: bool = False,
    jaccard: bool = False,
    negative_dice: bool = False,
    sync: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`hpkern.DiceCELoss` as a function. `backend` overrides `hpkern.use_backend` for this call."""
    logits, labels = torch_compat.without_subclass(logits), torch_compat.without_subclass(labels)
    checks.check_tensors(logits, labels)
    common_device(logits, labels)
    classes, ignore_index = logits.shape[1], checks.as_ignore_index(ignore_index)
    checks.check_class_weights(weight, "weight", classes)
    checks.check_class_weights(ce_weight, "ce_weight", classes)
    ce_weight = weight if ce_weight is None else ce_weight
    if classes == 1:  # The sigmoid of a logit is its softmax beside a background logit of 0.
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    sums = _class_sums(logits, labels, ignore_index, squared_pred, backend)

    first = 0 if include_background and classes > 1 else 1
    for_dice = sums[..., first:]
    if batch:
        for_dice = for_dice.sum(0)
        if sync and dist.is_available() and dist.is_initialized():
            for_dice = _SumOverProcesses.apply(for_dice)
    overlap, predicted, count, _ = for_dice.unbind(-2)
    total = 2 * (predicted + count - overlap) if jaccard else predicted + count
    dice = (2 * overlap + smooth_nr) / (total + smooth_dr).clamp_min(_MIN_DENOMINATOR)
    dice_losses = -dice if negative_dice else 1 - dice
    if weight is not None and dice.shape[-1] > 1:  # MONAI does not weigh a lone class either
        dice_losses = dice_losses * weight[first:].to(sums)

    loss = lambda_dice * dice_losses.mean() + lambda_ce * _cross_entropy(sums, ce_weight, classes)
    return loss.to(real_dtype(logits.dtype))


def _class_sums(
    logits: Tensor, labels: Tensor, ignore_index: int | None, squared: bool, backend: str | None
) -> Tensor:
    backend = KERNELS.select_for_layer(logits, backend)
    if backend != "reference":
        return operators.class_sums(logits, labels, ignore_index, squared, backend)
    # The reference raises by itself, but its message does not name the label.
    if labels.is_cpu and not torch_compat.is_tracing() and torch_compat.is_plain(labels):
        checks.check_labels(labels, logits.shape[1], ignore_index)
    return reference.class_sums(logits, labels, ignore_index, squared)


def _cross_entropy(sums: Tensor, weight: Tensor | None, classes: int) -> Tensor:
    """The weighted mean over the voxels, or 0 if all of them are ignored."""
    count, entropy = sums.detach()[:, 2], sums[:, 3]
    if weight is not None and classes == 1:  # `pos_weight` of binary_cross_entropy_with_logits
        entropy = entropy * F.pad(weight.to(sums), (1, 0), value=1)
    elif weight is not None:
        count, entropy = count * weight.to(sums), entropy * weight.to(sums)
    voxels = count.sum()
    return entropy.sum() / torch.where(voxels == 0, 1, voxels)


class _SumOverProcesses(torch.autograd.Function):
    """Every process's loss depends on this process's values, so the gradients are summed too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return _all_reduce(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _all_reduce(grad)


def _all_reduce(values: Tensor) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total
