"""Measuring by how much a model crops or pads its input before its first convolution.

The noise of `probing` only notices a sixth of an axis or more, and a smaller margin would still put
the map in the wrong place. So the model gets an input that steps from dark to bright at a quarter
of an axis, and one that steps at three quarters. Where the two steps arrive at the first
convolution gives the scale and the offset. These passes stop there, and so cost little.
"""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpkern.explain import probing, running
from hpkern.explain.running import LayerCall, ModelCall

Margins = tuple[tuple[int, int], ...]
"""For each position axis, what the features leave out at its start and its end. Padding is < 0."""

_MIN_LENGTH = 8
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class _Entrance(NamedTuple):
    layer: nn.Module
    inputs: Tensor


class _Reached(BaseException):
    """Ends a forward pass early. Unlike an Exception, a model's own `except` lets it through."""


@torch.no_grad()
def measure_margins(call: ModelCall, explained: LayerCall, channel_axis: int) -> Margins:
    """Empty if the features span the input, or if its steps do not arrive as steps."""
    inputs = call.inputs.detach().nan_to_num(0, 0, 0)
    entrance = _enter(call, inputs.clone())
    if entrance is None or torch.equal(entrance.inputs, inputs):
        return ()
    axes = [axis for axis in range(1, inputs.dim()) if axis != channel_axis]
    margins = tuple(_margins_along(call, inputs, axis) for axis in axes)
    is_moved = any(map(any, margins)) and _leads_to(call, inputs, entrance.layer, explained)
    return margins if is_moved else ()


def _enter(call: ModelCall, inputs: Tensor) -> _Entrance | None:
    """Run the model up to the first convolution that is given something like the batch."""
    convolutions = [each for each in call.model.modules() if isinstance(each, _CONVOLUTIONS)]
    entrances = []

    def stop(layer: nn.Module, given: tuple[Any, ...]) -> None:
        x = given[0] if given else None
        if isinstance(x, Tensor) and x.dim() == inputs.dim() and len(x) == len(inputs):
            entrances.append(_Entrance(layer, x.as_subclass(Tensor).to(inputs.device)))
            raise _Reached

    # A model may refuse the steps, say for want of any foreground. That shows no margin.
    with contextlib.suppress(_Reached, Exception), contextlib.ExitStack() as stack:
        for layer in convolutions:
            stack.enter_context(layer.register_forward_pre_hook(stop))
        if convolutions:
            call.run(inputs)
    return next(iter(entrances), None)


def _margins_along(call: ModelCall, inputs: Tensor, axis: int) -> tuple[int, int]:
    length = inputs.shape[axis]
    steps = length // 4, length - length // 4
    if length < _MIN_LENGTH:
        return 0, 0
    first, second = (_arrival(call, inputs, axis, step) for step in steps)
    if first is None or second is None or first[0] == second[0]:
        return 0, 0
    scale = (steps[1] - steps[0]) / (second[0] - first[0])  # negative if the model flips the axis
    start, end = sorted(steps[0] + scale * (face - first[0]) for face in (0, first[1]))
    # Resizing rounds each step's arrival to a whole position.
    tolerance = 0 if abs(scale) == 1 else 2 * max(1, abs(scale))
    if max(abs(start), abs(length - end)) <= tolerance:
        return 0, 0
    return round(start), round(length - end)


def _arrival(call: ModelCall, inputs: Tensor, axis: int, step: int) -> tuple[int, int] | None:
    """The position at which a step arrives, and the length of the axis that it arrives on."""
    low, high = probing.value_range(inputs[0])
    arrived = []
    for before, after in (low, high), (high, low):
        stepped = torch.full_like(inputs, after)
        stepped.narrow(axis, 0, step).fill_(before)
        if entrance := _enter(call, stepped):
            arrived.append(entrance.inputs[0].float())
    if len(arrived) < 2 or arrived[0].shape != arrived[1].shape:
        return None
    # The difference changes its sign at the step, whatever the standardisation. In a mask or in
    # constant padding it is 0.
    difference = arrived[0] - arrived[1]
    for own_axis, length in enumerate(difference.shape[1:], start=1):
        profile = difference.movedim(own_axis, 0).reshape(length, -1).mean(1).cpu()
        (places,) = (profile.abs() > 0.01 * difference.abs().max().item()).nonzero(as_tuple=True)
        (turns,) = profile[places].sign().diff().nonzero(as_tuple=True)
        if len(turns) == 1:
            return int(places[turns] + places[turns + 1] + 1) // 2, length
    return None


def _leads_to(call: ModelCall, inputs: Tensor, entrance: nn.Module, explained: LayerCall) -> bool:
    """Whether the explained layer changes with the entrance's input, unlike another branch."""
    outputs = []

    def keep(layer_call: LayerCall, output: Tensor) -> None:
        if layer_call == explained:
            outputs.append(output.clone())

    def disturb(_: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
        return (probing.noise_like(given[0]), *given[1:])

    for hook in (lambda *_: None), disturb:
        with entrance.register_forward_pre_hook(hook), running.watching([explained.layer], keep):
            call.run(inputs.clone())
    return len(outputs) == 2 and not torch.allclose(outputs[0], outputs[1])
