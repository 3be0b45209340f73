"""What is explained: scores (N, classes), and the classes chosen among them (N, K)."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

Classes = int | Sequence[int] | Tensor | Literal["all"] | None
ParsedClasses = Tensor | Literal["all"] | None
Target = Callable[[Any], Tensor]

AGAINST = -1  # The class that stands for the opposite of a model's single output.


def main_tensor(output: Any) -> Tensor | None:
    """The logits, also from a tuple (MONAI's ViT) or a mapping (transformers, torchvision)."""
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("out"))
    elif isinstance(output, (tuple, list)) and output:
        output = output[0]
    return output if isinstance(output, Tensor) else None


def scores_of(output: Any, target: Target | None, images: int) -> Tensor:
    scores = target(output) if target else main_tensor(output)
    if isinstance(scores, Tensor):
        if images == 1 and scores.dim() < 2:
            scores = scores.reshape(1, -1)  # the batch axis was squeezed away
        if scores.shape[:1] == (images,) and scores.numel() and math.prod(scores.shape[2:]) == 1:
            return scores.reshape(images, -1)
    found = (
        tuple(scores.shape) if isinstance(scores, Tensor) else type(scores if target else output)
    )
    if target:
        raise ValueError(f"target must return a tensor, ({images},) or ({images}, K), got {found}")
    raise ValueError(
        f"expected logits, ({images},) or ({images}, classes), but the model gave {found}; "
        "pass target=, a function from its output to scores"
    )


def probabilities_of(scores: Tensor, ends_in_probabilities: bool) -> Tensor:
    """The softmax of scores (..., classes), or one logit's sigmoid, unless the model took it."""
    tolerance = max(torch.finfo(scores.dtype).eps, 1e-5)
    scores = scores.detach().to(torch.promote_types(scores.dtype, torch.float32))
    is_single = scores.shape[-1] == 1
    if is_single and not ends_in_probabilities:
        return scores.sigmoid()
    are_logits = (scores < 0) | (scores > 1 + tolerance)
    if not ends_in_probabilities:
        # A softmax that was written by hand does not show in the graph, but it sums to 1.
        are_logits |= (scores.sum(-1, keepdim=True) - 1).abs() > tolerance
    # An `if` would read the value, and synchronise a GPU.
    return torch.where(
        are_logits.any(), scores.sigmoid() if is_single else scores.softmax(-1), scores
    )


def parse_classes(classes: Classes, images: int) -> ParsedClasses:
    """Given classes as (N, K). This can be checked before the model runs; their range cannot."""
    if classes is None or (isinstance(classes, str) and classes == "all"):
        return classes
    refusal = (
        'classes must be None, "all", an integer, a list of them or an (N, K) tensor of them, '
        "got {!r}"
    )
    if callable(classes):
        refusal += "; a function is passed as target="
    try:
        given = torch.as_tensor(classes)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(refusal.format(classes)) from None
    if (
        given.is_floating_point()
        or given.is_complex()
        or given.dtype == torch.bool
        or not given.numel()
    ):
        raise TypeError(refusal.format(classes))
    shared = given.dim() < 2 and (given.numel() == 1 or isinstance(classes, Sequence))
    if shared:
        return given.long().reshape(1, -1).expand(images, -1)
    if given.dim() != 2 or len(given) != images:
        raise ValueError(
            f"a tensor of classes must be ({images}, K), got {tuple(given.shape)}; pass "
            "labels[:, None] for one class per image, or a list for the same classes in all"
        )
    return given.long()


def choose_classes(classes: ParsedClasses, scores: Tensor, probabilities: Tensor | None) -> Tensor:
    """Each image's classes as (N, K). `probabilities` is None for the scores of a target."""
    images, count = scores.shape
    if classes is None:
        if count == 1 and probabilities is not None:
            return torch.where(probabilities < 0.5, AGAINST, 0)
        return scores.argmax(1, keepdim=True)
    if isinstance(classes, str):
        return torch.arange(count, device=scores.device).repeat(images, 1)
    lowest = AGAINST if count == 1 else 0
    if (outside := classes[(classes < lowest) | (classes >= count)]).numel():
        allowed = f"the classes are 0 to {count - 1}"
        if count == 1:
            allowed = f"a single output is class 0, and {AGAINST} stands for its opposite"
        raise ValueError(f"class {outside[0].item()} is out of range: {allowed}")
    # A fresh copy is in pageable memory, so sending it to a GPU without waiting is safe.
    fresh = classes.clone(memory_format=torch.contiguous_format)
    return fresh.to(scores.device, non_blocking=fresh.is_cpu)
