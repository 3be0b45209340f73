"""Choosing the layer to explain: the user's own, or the best that a survey finds."""

import contextlib
import dataclasses
import difflib
import functools
import itertools
from collections.abc import Callable
from typing import Any

from torch import nn

from hpkern.explain import probing
from hpkern.explain.probing import View
from hpkern.explain.running import LayerCall, ModelCall
from hpkern.explain.survey import Choice, Survey, UnsuitableLayer, name_of
from hpkern.explain.targets import Target, main_tensor

_LAYERS_LISTED = 6


def named_layer(model: nn.Module, wrapper: nn.Module, layer: nn.Module | str) -> nn.Module:
    """A name may be the model's own, or have the prefixes of its wrappers."""
    if isinstance(layer, nn.Module):
        if not any(layer is module for module in model.modules()):
            raise ValueError(
                f"the layer must be part of the model, got another {type(layer).__name__}"
            )
        return layer
    if not isinstance(layer, str):
        raise TypeError(f"layer must be a module, its name or None, got {layer!r}")
    own = dict(model.named_modules(remove_duplicate=False))
    found = own.get(layer, dict(wrapper.named_modules()).get(layer))
    if found is None:
        near = difflib.get_close_matches(layer, own.keys() - {""}, n=5, cutoff=0)
        raise ValueError(f"the model has no layer {layer!r}; the nearest names are {near}")
    return found


def find_layer(call: ModelCall, target: Target | None) -> Choice:
    """The last feature map that follows the input, influences the scores and is not a gate."""

    def find(call: ModelCall) -> Choice:
        survey = Survey(call, target)
        if choice := next(survey.suitable_layers(), None):
            return choice
        raise ValueError(
            f"no layer of this {type(call.model).__name__} gives a feature map of the inputs "
            f"(N, C, *size) = {tuple(call.inputs.shape)}. Pass layer=, with a reshape= to "
            "(N, C, *positions) if you know how its positions lie over the input."
            + "".join(f"\n- {reason}" for reason in survey.rejections[:_LAYERS_LISTED])
        )

    return _on_fewest_inputs(find, call)


def check_layer(call: ModelCall, layer: nn.Module, target: Target | None) -> Choice:
    """Measure the layout of the user's layer, or raise and list the layers that would do."""

    def check(call: ModelCall) -> Choice:
        with contextlib.suppress(UnsuitableLayer):
            return Survey(call, target, only=layer).choose(layer)
        survey = Survey(call, target)
        try:
            return survey.choose(layer)  # the layers before it may vouch for it
        except UnsuitableLayer as error:
            others = [
                each.name for each in itertools.islice(survey.suitable_layers(), _LAYERS_LISTED)
            ]
            advice = f"choose layer= among {others}" if others else "no other layer would do"
            raise UnsuitableLayer(
                f"{error}; {advice}. If you know how the layer's positions lie over the input, "
                "pass a reshape= to (N, C, *positions)"
            ) from None

    return _on_fewest_inputs(check, call)


def trust_layer(call: ModelCall, layer: nn.Module, reshape: View) -> Choice:
    """The user's `reshape` vouches for the layer. Only the input's channel axis can be in doubt."""
    if len(probing.possible_channel_axes(call.inputs.shape)) > 1:
        with contextlib.suppress(UnsuitableLayer):
            choice = _on_fewest_inputs(
                lambda call: Survey(call, None, layer, reshape).choose(layer), call
            )
            if choice.layout and choice.layout.input_channel_axis != 1:
                return choice
    return Choice(name_of(layer, call.model), LayerCall(layer, 0), 1, None)


def _on_fewest_inputs(search: Callable[[ModelCall], Choice], call: ModelCall) -> Choice:
    """One input is enough to search with, unless the model or the target holds a batch's data."""
    # A NaN would spread, and hide every response.
    call = dataclasses.replace(call, inputs=call.inputs.detach().nan_to_num(0, 0, 0))
    if len(call.inputs) > 1:
        # Such data either raises, or broadcasts one input into a batch. A real fault recurs below.
        guard = functools.partial(_refuse_batch, len(call.inputs))
        with contextlib.suppress(Exception), call.model.register_forward_hook(guard):
            return search(call.first_only())
    return search(call)


def _refuse_batch(count: int, model: nn.Module, inputs: Any, output: Any) -> None:
    if (logits := main_tensor(output)) is not None and logits.shape[:1] == (count,):
        raise ValueError("the model made a whole batch of one input")
