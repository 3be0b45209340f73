"""Weighing the evidence on a model's layers: which of them would give a map of the input."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from hpkern.explain import graph, probing, running
from hpkern.explain.layouts import Layout, infer_layout
from hpkern.explain.probing import View
from hpkern.explain.running import LayerCall, ModelCall
from hpkern.explain.targets import Target, main_tensor, scores_of

_LAYERS_PER_BACKWARD_PASS = 6


class UnsuitableLayer(ValueError):
    """A layer's output would not give a map of the input."""


class Choice(NamedTuple):
    """The layer to explain.

    Attributes:
        layer_call: The one call of the layer that depends on the explained input.
        calls: How often the layer is called in all; an encoder may also serve other inputs.
        layout: How its output lies over the input, or None where the user's `reshape` says so.
        is_final: False if no layer had a gradient, as under a head of zeros that is yet to learn.
    """

    name: str
    layer_call: LayerCall
    calls: int
    layout: Layout | None
    is_final: bool = True


def call_count_error(name: str, calls: int) -> UnsuitableLayer:
    if calls == 0:
        return UnsuitableLayer(
            f"the output does not depend on layer {name!r}: the forward pass does not call it, "
            "or it returns no floating-point tensor"
        )
    return UnsuitableLayer(
        f"layer {name!r} is called {calls} times in one forward pass, so it has no single "
        "feature map"
    )


def name_of(layer: nn.Module, model: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is layer)


class Survey:
    """The evidence about all layers of a model, or `only` one, and what follows from it."""

    def __init__(
        self,
        call: ModelCall,
        target: Target | None,
        only: nn.Module | None = None,
        reshape: View | None = None,
    ) -> None:
        self._call, self._target = call, target
        layers = running.hookable_layers(call.model) if only is None else [only]
        self._responses = probing.probe(call, layers, reshape)
        changed = {
            layer_call
            for layer_call, responses in self._responses.items()
            if any(response.has_changed() for response in responses.values())
        }
        self._output: Any = None
        self._nodes: dict[LayerCall, Node] = {}
        if only is None:
            self._output, self._nodes = graph.trace(call, changed)
        # A ReLU may hide every change from the noise, while the graph still shows the dependence.
        self._dependent = [
            layer_call
            for layer_call, responses in self._responses.items()
            if layer_call in changed or (responses and layer_call in self._nodes)
        ]
        self._layouts: dict[LayerCall, Layout | None] = {}
        self.rejections: list[str] = []

    def choose(self, layer: nn.Module) -> Choice:
        """Raises UnsuitableLayer unless exactly one call of the layer follows the input."""
        name = name_of(layer, self._call.model)
        calls = [each for each in self._responses if each.layer is layer]
        dependent = [each for each in self._dependent if each.layer is layer]
        if not calls or len(dependent) > 1:
            raise call_count_error(name, len(calls))
        if not any(self._responses[each] for each in calls):
            shape = tuple(self._call.inputs.shape)
            raise UnsuitableLayer(f"layer {name!r} gives no feature map of inputs {shape}")
        if not dependent:
            raise UnsuitableLayer(
                f"layer {name!r} does not change with the explained input, or comes after a crop"
            )
        layout = self._measured_layout(dependent[0]) or self._inherited_layout(dependent[0])
        if layout is None:
            raise UnsuitableLayer(
                f"the positions of layer {name!r} do not follow the input's: it may mix them all, "
                "or come after a crop, a shift or wide padding"
            )
        return Choice(name, dependent[0], len(calls), layout)

    def suitable_layers(self) -> Iterator[Choice]:
        """The last first. Why others are passed over is added to `rejections`."""
        candidates, without_gradient = self._feature_maps(), []
        count = 1  # the last one usually does
        while group := list(itertools.islice(candidates, count)):
            for choice, gradient in zip(group, self._gradients(group), strict=True):
                if gradient is None:
                    self.rejections.append(f"the output does not depend on layer {choice.name!r}")
                elif not gradient.any():
                    without_gradient.append(choice._replace(is_final=False))
                elif choice.layout and _reaches_positions(gradient, choice.layout):
                    yield choice
                else:
                    self.rejections.append(f"only one token of layer {choice.name!r} is read")
            if without_gradient and count > 1:
                break
            count = _LAYERS_PER_BACKWARD_PASS
        yield from without_gradient

    def _feature_maps(self) -> Iterator[Choice]:
        """The layers whose positions follow the input's, and that are no gates, the last first."""
        scores_node = scores_of(self._output, self._target, len(self._call.inputs)).grad_fn
        layers = self._worth_explaining()
        norms = {layer for layer in layers if "Norm" in type(layer).__name__}
        has_class_token = False
        for layer in reversed(layers):
            # Beside a class token, patches matter up to the last attention, whose input is a norm.
            if has_class_token and norms and layer not in norms:
                continue
            try:
                choice = self.choose(layer)
            except UnsuitableLayer as error:
                self.rejections.append(str(error))
                continue
            node = self._nodes.get(choice.layer_call)
            if node and scores_node and graph.is_gate(node, scores_node):
                self.rejections.append(f"layer {choice.name!r} is part of a gate on other features")
            elif choice.layout and math.prod(choice.layout.grid) > 1:
                has_class_token = choice.layout.has_extra_tokens
                yield choice

    def _worth_explaining(self) -> list[nn.Module]:
        """The layers with the shape of a feature map, less those whose map would show nothing."""
        calls = [each for each, responses in self._responses.items() if responses]
        # What comes before the first weights only prepares the input.
        if weighted := next((each for each in calls if list(each.layer.parameters())), None):
            calls = calls[calls.index(weighted) :]
        # A segmentation's own logits need no explaining.
        logits = main_tensor(self._output)
        if logits is not None and logits.dim() == self._call.inputs.dim():
            while calls and self._responses[calls[-1]][1].shape[:2] == logits.shape[:2]:
                calls.pop()
        attention_projections = {
            child
            for module in self._call.model.modules()
            if hasattr(module, "num_heads")
            for child in module.children()
            if isinstance(child, nn.Linear)
        }
        layers = dict.fromkeys(each.layer for each in calls)
        return [layer for layer in layers if layer not in attention_projections]

    def _measured_layout(self, layer_call: LayerCall) -> Layout | None:
        if layer_call not in self._layouts:
            input_shape = tuple(self._call.inputs.shape)
            self._layouts[layer_call] = infer_layout(self._responses[layer_call], input_shape)
        return self._layouts[layer_call]

    def _inherited_layout(self, layer_call: LayerCall) -> Layout | None:
        """The layout of an earlier feature map that leads here by convolutions and the like.

        On a small grid every position sees the whole input, so noise may show no order.
        """
        if layer_call not in self._nodes:
            return None
        nodes = {each: self._nodes[each] for each in self._dependent if each in self._nodes}
        sizes = {each: self._responses[each][1].shape[2:] for each in nodes}
        size = sizes[layer_call]
        # A path through a smaller grid has lost the positions on the way.
        smaller = {
            nodes[each]
            for each, other in sizes.items()
            if len(other) != len(size) or any(map(operator.lt, other, size))
        }
        ancestors = graph.same_place_ancestors(nodes[layer_call], excluded=smaller)
        for earlier in (each for each in reversed(nodes) if nodes[each] in ancestors):
            layout = self._measured_layout(earlier)
            if layout and layout.channel_axis == 1 and layout.size == layout.grid:
                return dataclasses.replace(layout, size=size, grid=size)
        return None

    def _gradients(self, choices: list[Choice]) -> list[Tensor | None]:
        """Of the highest score, with respect to each layer's output."""
        layers = [choice.layer_call.layer for choice in choices]
        with running.capturing(self._call.map_tensors(torch.clone), layers) as (output, captured):
            scores = scores_of(output, self._target, len(self._call.inputs)).amax(1)
            features = [captured[choice.layer_call] for choice in choices]
            gradients = running.gradients(scores, features, torch.ones_like(scores))
        return [None if each is None else each.nan_to_num() for each in gradients]


def _reaches_positions(gradient: Tensor, layout: Layout) -> bool:
    """Whether the scores depend on the positions, and not just on a token that summarises them.

    That is a transformer's class token, or a recurrent network's first or last step.
    """
    positions = layout.view(gradient).flatten(2)
    if layout.is_sequence and positions.shape[2] > 2:
        positions = positions[..., 1:-1]
    return bool(positions.any())
