"""Validation, for the operators and the reference alike."""

import numbers

import torch
from torch import Tensor

from hpkern._runtime.dtypes import FLOATS


def check_tensors(logits: Tensor, labels: Tensor) -> None:
    if logits.dtype not in FLOATS:
        raise TypeError(f"logits must be float32, float64, float16 or bfloat16, got {logits.dtype}")
    if not 3 <= logits.ndim <= 5 or logits.shape[1] == 0:
        raise ValueError(
            f"logits must be (N, classes, ...) with 1 to 3 spatial axes, got {tuple(logits.shape)}"
        )
    if labels.is_complex():
        raise TypeError(f"labels must be whole numbers, got {labels.dtype}")
    samples, _, *sizes = logits.shape
    if labels.shape != ((samples, 1, *sizes) if labels.ndim == logits.ndim else (samples, *sizes)):
        raise ValueError(
            f"labels must hold each voxel's class, as {(samples, 1, *sizes)} or "
            f"{(samples, *sizes)}, got {tuple(labels.shape)}"
        )


def as_ignore_index(value: int | None) -> int | None:
    """A Python integer, also from NumPy's."""
    if value is not None and not isinstance(value, numbers.Integral):
        raise TypeError(f"ignore_index must be an integer or None, got {value!r}")
    return None if value is None else int(value)


def check_class_weights(weight: Tensor | None, name: str, classes: int) -> None:
    if weight is not None and weight.shape != (classes,):
        raise ValueError(f"{name} must be ({classes},), one per class, got {tuple(weight.shape)}")


def widen(labels: Tensor) -> Tensor:
    """The labels in a type that can be compared with any `ignore_index` without wrapping it."""
    if labels.is_floating_point():
        return labels.to(torch.promote_types(labels.dtype, torch.float32))
    return labels.long()


def is_class(labels: Tensor, classes: int) -> Tensor:
    """For widened labels."""
    return (labels >= 0) & (labels < classes) & (labels == labels.long())


def check_labels(labels: Tensor, classes: int, ignore_index: int | None) -> None:
    """Raise for a label that is neither a class nor ignored. This reads the labels' values."""
    labels = widen(labels)
    unknown = labels[~is_class(labels, classes)]
    if ignore_index is not None:
        unknown = unknown[unknown != ignore_index]
    if len(unknown):
        raise ValueError(f"{labels_rule(classes, ignore_index)}, got {unknown[0].item()}")


def labels_rule(classes: int, ignore_index: int | None) -> str:
    rule = f"labels must be whole numbers from 0 to {classes - 1}"
    return rule if ignore_index is None else f"{rule}, or the ignore_index {ignore_index}"
