"""Deletion and insertion scores: whether a map ranks first what the model relies on."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hpkern.explain import running, targets

_MOST_STEPS = 10_000


class Faithfulness(NamedTuple):
    """What `deletion_insertion` returns.

    Attributes:
        deletion: (N, K), the area under the deletion curve. Lower is more faithful.
        insertion: (N, K), the area under the insertion curve. Higher is more faithful.
        deletion_curve: (N, K, steps + 1), from the input to the baseline.
        insertion_curve: (N, K, steps + 1), from the baseline to the input.
    """

    deletion: Tensor
    insertion: Tensor
    deletion_curve: Tensor
    insertion_curve: Tensor


def deletion_insertion(
    model: nn.Module,
    inputs: Tensor,
    maps: Tensor,
    classes: targets.Classes = None,
    *,
    steps: int = 20,
    baseline: float | Tensor = 0.0,
    target: targets.Target | None = None,
) -> Faithfulness:
    """Follow each class's probability while pixels are removed, or restored, in its map's order.

    The probability is the softmax, or the sigmoid of a single logit. Ties in a map are broken in a
    fixed random order, and a map with a NaN scores NaN. The model runs 2 + 2 K (steps − 1) times,
    and is left as it was.

    Args:
        model: As for `Explainer`.
        inputs: (N, C, *size).
        maps: (N, K, *size), from any method.
        classes: The maps' classes, as for `Explainer`: usually `result.classes`.
        steps: How many equal shares the pixels are taken in.
        baseline: What a removed pixel holds: a number, or a tensor such as the blurred inputs.
        target: As for `Explainer`. Its scores are followed as they are.
    """
    running.check_inputs(inputs)
    if not isinstance(maps, Tensor):
        raise TypeError(
            f"maps must be a tensor, such as a result's .maps, got {type(maps).__name__}"
        )
    if maps.shape[:1] != inputs.shape[:1] or maps.shape[2:] != inputs.shape[2:]:
        raise ValueError(
            f"maps must be (N, K, *size) for inputs {tuple(inputs.shape)}, got {tuple(maps.shape)}"
        )
    if not isinstance(steps, int) or not 1 <= steps <= _MOST_STEPS:
        raise ValueError(f"steps must be an integer from 1 to {_MOST_STEPS}, got {steps!r}")
    wanted = targets.parse_classes("all" if target and classes is None else classes, len(inputs))
    empty = torch.as_tensor(baseline).to(inputs)
    try:
        empty = empty.expand_as(inputs)
    except RuntimeError:
        raise ValueError(
            f"baseline must broadcast to the inputs {tuple(inputs.shape)}, got {tuple(empty.shape)}"
        ) from None
    model, maps = running.unwrap(model), maps.detach().to(inputs.device)

    def measure(batch: Tensor) -> Tensor:
        scores = targets.scores_of(model(batch), target, len(batch)).float()
        if target:
            return scores
        return scores.sigmoid() if scores.shape[1] == 1 else scores.softmax(1)

    with running.borrowed(model), torch.no_grad():
        whole = measure(inputs.clone())
        chosen = targets.choose_classes(wanted, whole)
        if chosen.shape[1] != maps.shape[1]:
            raise ValueError(
                f"there are {maps.shape[1]} maps for each image, but {chosen.shape[1]} classes"
            )
        ends = whole.gather(1, chosen), measure(empty.clone()).gather(1, chosen)
        deletion = whole.new_empty((*chosen.shape, steps + 1))
        insertion = torch.empty_like(deletion)
        deletion[..., 0], deletion[..., -1] = insertion[..., -1], insertion[..., 0] = ends
        for k, column in enumerate(chosen.split(1, dim=1)):
            ranks = _ranks(maps[:, k])[:, None]
            for step in range(1, steps):
                top = ranks < ranks[0].numel() * step // steps
                deletion[:, k, step] = measure(empty.where(top, inputs)).gather(1, column)[:, 0]
                insertion[:, k, step] = measure(inputs.where(top, empty)).gather(1, column)[:, 0]
        unordered = maps.isnan().flatten(2).any(2, keepdim=True)
        curves = [curve.masked_fill(unordered, torch.nan) for curve in (deletion, insertion)]
    return Faithfulness(*(torch.trapezoid(curve, dx=1 / steps) for curve in curves), *curves)


def _ranks(maps: Tensor) -> Tensor:
    """0 for each map's highest position. In raster order, ties would favour the top of an image."""
    values = maps.flatten(1)
    shuffle = torch.randperm(values.shape[1], generator=torch.Generator().manual_seed(0))
    shuffle = shuffle.to(maps.device)
    order = shuffle[values[:, shuffle].argsort(dim=1, descending=True, stable=True)]
    places = torch.arange(values.shape[1], device=maps.device).expand_as(order)
    return torch.empty_like(order).scatter_(1, order, places).view(maps.shape)
