"""The Dice + cross-entropy loss as a module."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hpkern.ops.loss.functional import dice_ce_loss


class DiceCELoss(nn.Module):
    """Soft Dice loss plus cross-entropy, from logits and labels, with no one-hot or softmax volume.

    With p the softmax and y = 1 where a class is the label, that class's Dice score is
    (2 Σ p y + smooth_nr) / (Σ p + Σ y + smooth_dr). The loss is lambda_dice · mean(1 - Dice) +
    lambda_ce · cross-entropy. Options that share a name with those of MONAI's
    `DiceCELoss(to_onehot_y=True, softmax=True)` have their meaning and default.

    Args:
        include_background: Whether class 0 has a Dice term. It always counts in the cross-entropy.
        batch: Sum over the whole batch for one Dice score per class, not one per sample and class.
        ignore_index: Voxels with this label count in neither term.
        weight: One for each class, background included. It weighs both terms.
        ce_weight: The same for the cross-entropy alone, where it replaces `weight`.
        lambda_dice, lambda_ce: The weights of the two terms.
        smooth_nr, smooth_dr: Added to the Dice score's numerator and denominator.
        squared_pred: Use Σ p² in the denominator.
        jaccard: Use the Jaccard index in place of the Dice score.
        negative_dice: Use -Dice in place of 1 - Dice, as nnU-Net does. The gradient is the same.
        sync: With `batch`, sum over the batches of all `torch.distributed` processes.
    """

    weight: Tensor | None
    ce_weight: Tensor | None

    def __init__(
        self,
        include_background: bool = True,
        batch: bool = False,
        ignore_index: int | None = None,
        *,
        weight: Tensor | Sequence[float] | None = None,
        ce_weight: Tensor | Sequence[float] | None = None,
        lambda_dice: float = 1.0,
        lambda_ce: float = 1.0,
        smooth_nr: float = 1e-5,
        smooth_dr: float = 1e-5,
        squared_pred: bool = False,
        jaccard: bool = False,
        negative_dice: bool = False,
        sync: bool = False,
    ) -> None:
        super().__init__()
        self.include_background, self.batch = include_background, batch
        self.ignore_index, self.sync = ignore_index, sync
        self.lambda_dice, self.lambda_ce = lambda_dice, lambda_ce
        self.smooth_nr, self.smooth_dr = smooth_nr, smooth_dr
        self.squared_pred, self.jaccard, self.negative_dice = squared_pred, jaccard, negative_dice
        for name, values in ("weight", weight), ("ce_weight", ce_weight):
            self.register_buffer(name, None if values is None else torch.as_tensor(values))
        for name in "weight", "ce_weight", "lambda_dice", "lambda_ce", "smooth_nr", "smooth_dr":
            value = getattr(self, name)
            if value is not None and not torch.as_tensor(value).ge(0).all():
                raise ValueError(f"{name} must be 0 or more, got {value}")

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """
        Args:
            logits: (N, classes, ...) with 1 to 3 spatial axes, of any float type. A single channel
                is the logit of class 1 against class 0, as with MONAI's `sigmoid=True`.
            labels: (N, 1, ...) or (N, ...): whole numbers of any dtype. One that is neither a class
                nor `ignore_index` raises a ValueError, or on a GPU a device-side assertion.

        Returns:
            A float32 scalar, or float64 for float64 logits.
        """
        return dice_ce_loss(
            logits,
            labels,
            self.include_background,
            self.batch,
            self.ignore_index,
            weight=self.weight,
            ce_weight=self.ce_weight,
            lambda_dice=self.lambda_dice,
            lambda_ce=self.lambda_ce,
            smooth_nr=self.smooth_nr,
            smooth_dr=self.smooth_dr,
            squared_pred=self.squared_pred,
            jaccard=self.jaccard,
            negative_dice=self.negative_dice,
            sync=self.sync,
        )
