"""The torch operators: `reference.class_sums` in float64, and its derivative."""

from typing import Any

import torch
from torch import Tensor

from hpkern._runtime import torch_compat
from hpkern._runtime.layouts import layout_of
from hpkern._runtime.memory import new_empty, with_huge_pages
from hpkern._runtime.operators import operator
from hpkern._runtime.validation import check_tensor
from hpkern.ops.loss import checks, reference
from hpkern.ops.loss.primitives import KERNELS

_LABEL_DTYPES = (torch.uint8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64)


@operator("loss_class_sums")
def class_sums(
    logits: Tensor, labels: Tensor, ignore_index: int | None, squared: bool, backend: str
) -> Tensor:
    checks.check_tensors(logits, labels)
    kernels = KERNELS.primitives(KERNELS.resolve(backend, logits, labels))
    layout, sums, classes = layout_of(logits), _empty_sums(logits), logits.shape[1]
    kernels.class_sums(
        layout.arrange(logits), _dense(labels), sums, ignore_index, squared, layout.channels_last
    )
    all_known = sums[:, 2].sum() >= 0  # A label out of range makes the counts NaN.
    if not logits.is_cpu:
        torch_compat.assert_async(all_known, checks.labels_rule(classes, ignore_index))
    elif not all_known:
        checks.check_labels(labels, classes, ignore_index)
    return sums


@class_sums.register_fake
def _(logits: Tensor, labels: Tensor, *_: Any) -> Tensor:
    checks.check_tensors(logits, labels)
    return _empty_sums(logits)


def _save_for_sums(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    logits, labels, ctx.ignore_index, ctx.squared, ctx.backend = inputs
    ctx.save_for_backward(logits, labels)


def _differentiate_sums(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    logits, labels = ctx.saved_tensors
    if torch.is_grad_enabled() and logits.requires_grad:  # create_graph=True
        sums = reference.class_sums(logits, labels, ctx.ignore_index, ctx.squared)
        (grad_logits,) = torch.autograd.grad(sums, logits, grad.to(sums.dtype), create_graph=True)
    else:
        grad_logits = backward(grad, logits, labels, ctx.ignore_index, ctx.squared, ctx.backend)
    return grad_logits, None, None, None, None


class_sums.register_autograd(_differentiate_sums, _save_for_sums)


@operator("loss_backward")
def backward(
    grad: Tensor,
    logits: Tensor,
    labels: Tensor,
    ignore_index: int | None,
    squared: bool,
    backend: str,
) -> Tensor:
    """The gradient of the logits."""
    checks.check_tensors(logits, labels)
    check_tensor(grad, "grad", (logits.shape[0], 4, logits.shape[1]), torch.float64)
    kernels = KERNELS.primitives(KERNELS.resolve(backend, logits, labels, grad))
    layout = layout_of(logits)
    grad_logits = with_huge_pages(layout.empty(logits))
    kernels.backward(
        layout.arrange(logits), _dense(labels), grad.contiguous(), grad_logits, ignore_index,
        squared, layout.channels_last,
    )  # fmt: skip
    return grad_logits


@backward.register_fake
def _(grad: Tensor, logits: Tensor, *_: Any) -> Tensor:
    return layout_of(logits).empty(logits)


def _empty_sums(logits: Tensor) -> Tensor:
    return new_empty(logits, logits.shape[0], 4, logits.shape[1], dtype=torch.float64)


def _dense(labels: Tensor) -> Tensor:
    """The labels as the primitives take them."""
    return (labels if labels.dtype in _LABEL_DTYPES else checks.widen(labels)).contiguous()
