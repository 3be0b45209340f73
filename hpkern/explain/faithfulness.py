"""Deletion and insertion scores: whether a map ranks first what the model relies on."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpkern.explain import graph, running, targets
from hpkern.explain.running import LayerCall, ModelCall

_MAX_STEPS = 10_000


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
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Faithfulness:
    """Follow each class's probability while pixels are removed, or restored, in its map's order.

    The probability is that of `Explanation.probabilities`, or its complement for class -1. Ties in
    a map are broken in a fixed random order, and a map with a NaN scores NaN. The model runs
    2 + 2 K (steps − 1) times, and is left as it was.

    Args:
        model: As for `Explainer`.
        inputs: A batch, as the model takes it.
        maps: (N, K, *size), from any method.
        classes: The maps' classes, as for `Explainer`: usually `result.classes`.
        steps: How many equal shares the pixels are taken in.
        baseline: What a removed pixel holds: a number, or a tensor such as the blurred inputs.
        target: As for `Explainer`. Its scores are followed as they are.
        args: The model's further inputs, as for `Explainer`. They are left whole.
        kwargs: Its keyword inputs.
    """
    call = ModelCall(running.unwrap(model), inputs, args, {} if kwargs is None else kwargs)
    channel_axis = _channel_axis(inputs, maps)
    if not isinstance(steps, int) or not 1 <= steps <= _MAX_STEPS:
        raise ValueError(f"steps must be an integer from 1 to {_MAX_STEPS}, got {steps!r}")
    wanted = targets.parse_classes("all" if target and classes is None else classes, len(inputs))
    empty = torch.as_tensor(baseline).to(inputs)
    try:
        empty = empty.expand_as(inputs)
    except RuntimeError:
        raise ValueError(
            f"baseline must broadcast to the inputs {tuple(inputs.shape)}, got {tuple(empty.shape)}"
        ) from None
    maps = maps.detach().to(inputs.device)

    with running.borrowed(call.model):
        # The graph shows whether the model ends in a softmax or a sigmoid of its own.
        layer_calls = {LayerCall(layer, 0) for layer in running.hookable_layers(call.model)}
        whole = targets.scores_of(graph.trace(call, layer_calls)[0], target, len(inputs))
        ends_in_probabilities = graph.ends_in_probabilities(whole)

        def followed(scores: Tensor) -> Tensor:
            if target:
                return scores.detach().float()
            return targets.probabilities_of(scores, ends_in_probabilities).float()

        chosen = targets.choose_classes(wanted, whole, None if target else followed(whole))
        if chosen.shape[1] != maps.shape[1]:
            raise ValueError(
                f"there are {maps.shape[1]} maps for each image, but {chosen.shape[1]} classes"
            )
        columns = chosen.clamp(min=0)

        @torch.no_grad()
        def measure(batch: Tensor) -> Tensor:
            scores = targets.scores_of(call.run(batch), target, len(batch))
            # Logits of one step could sum to 1 by chance, and so pass for probabilities.
            return followed(torch.stack([scores, whole]))[0].gather(1, columns)

        deletion = torch.empty(*chosen.shape, steps + 1, device=whole.device)
        insertion = torch.empty_like(deletion)
        deletion[..., 0] = insertion[..., -1] = followed(whole).gather(1, columns)
        deletion[..., -1] = insertion[..., 0] = measure(empty.clone())
        for k in range(chosen.shape[1]):
            ranks = _ranks(maps[:, k]).unsqueeze(channel_axis)
            for step in range(1, steps):
                top = ranks < ranks[0].numel() * step // steps
                deletion[:, k, step] = measure(empty.where(top, inputs))[:, k]
                insertion[:, k, step] = measure(inputs.where(top, empty))[:, k]

    against = (chosen == targets.AGAINST)[..., None]
    unordered = maps.isnan().flatten(2).any(2, keepdim=True)
    curves = [
        torch.where(against, -curve if target else 1 - curve, curve).masked_fill(
            unordered, torch.nan
        )
        for curve in (deletion, insertion)
    ]
    return Faithfulness(*(torch.trapezoid(curve, dx=1 / steps) for curve in curves), *curves)


def _channel_axis(inputs: Tensor, maps: Tensor) -> int:
    """The one axis of the inputs that the maps do not cover."""
    if not isinstance(maps, Tensor):
        raise TypeError(
            f"maps must be a tensor, such as a result's .maps, got {type(maps).__name__}"
        )
    for axis in range(1, inputs.dim()):
        if inputs.select(axis, 0).shape == maps.shape[:1] + maps.shape[2:]:
            return axis
    raise ValueError(
        f"maps must be (N, K, *size) for inputs {tuple(inputs.shape)}, got {tuple(maps.shape)}"
    )


def _ranks(maps: Tensor) -> Tensor:
    """0 for each map's highest position. In raster order, ties would favour the top of an image."""
    values = maps.flatten(1)
    shuffle = torch.randperm(values.shape[1], generator=torch.Generator().manual_seed(0))
    shuffle = shuffle.to(maps.device)
    order = shuffle[values[:, shuffle].argsort(dim=1, descending=True, stable=True)]
    places = torch.arange(values.shape[1], device=maps.device).expand_as(order)
    return torch.empty_like(order).scatter_(1, order, places).view(maps.shape)
