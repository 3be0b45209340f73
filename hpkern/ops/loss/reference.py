"""The loss's work on whole volumes, in plain PyTorch. functional.py makes the loss from it."""

import torch
from torch import Tensor

from hpkern._runtime.dtypes import real_dtype
from hpkern.ops.loss import checks


def class_sums(logits: Tensor, labels: Tensor, ignore_index: int | None, squared: bool) -> Tensor:
    """Four sums for each sample and class, as (N, 4, C), over the voxels that are not ignored.

    With p the class's probability and y = 1 where it is the label, they are the overlap Σ p y, the
    predicted size Σ p (or if `squared`, Σ p²), the count Σ y, and the entropy Σ -y log p.
    """
    log_p = logits.flatten(2).to(real_dtype(logits.dtype)).log_softmax(1)
    classes, labels = logits.shape[1], checks.widen(labels).flatten(1).unsqueeze(1)
    kept = torch.ones_like(labels, dtype=torch.bool)
    if ignore_index is not None:
        kept = labels != ignore_index
    # An unknown label becomes -1, for which `gather` raises on every device.
    index = torch.where(checks.is_class(labels, classes), labels.long(), -1) * kept
    entropy = -log_p.gather(1, index)

    is_label = kept & (index == torch.arange(classes, device=logits.device).unsqueeze(1))
    p = log_p.exp() * kept
    terms = p * is_label, p * p if squared else p, is_label, torch.where(is_label, entropy, 0)
    return torch.stack([each.sum(2, dtype=p.dtype) for each in terms], 1)
