"""Reading autograd's graph, to learn what a model does with a tensor."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from hpkern.explain import running
from hpkern.explain.running import LayerCall, ModelCall

_PRODUCTS = {"Mul", "Div", "Mm", "Bmm", "Mv", "Dot"}
_SQUASHING = {"Sigmoid", "Softmax", "Hardsigmoid"}
# Steps that rearrange or average values, so that probabilities remain probabilities.
_REARRANGING = {
    *("Alias", "Cat", "Clone", "Expand", "Index", "Permute", "Repeat", "ReshapeAlias", "Select"),
    *("Slice", "Squeeze", "Stack", "T", "ToCopy", "Transpose", "UnsafeView", "Unsqueeze", "View"),
    *(
        "Add",
        "Clamp",
        "Div",
        "Mean",
        "Mul",
        "Rsub",
        "Sum",
        "UpsampleNearest2D",
        "UpsampleNearest3D",
    ),
    *("UpsampleBilinear2D", "UpsampleTrilinear3D"),
}
# Steps that leave each position where it is: convolutions, poolings, norms and activations.
_KEEPING_POSITIONS = re.compile(
    "Convolution|.*Pool.*|ConstantPadNd|.*(Batch|Group)Norm.*|Add|Mul|Cat|Clone|ToCopy"
    "|(Un)?squeeze|.*elu.*|Silu|.*swish.*|Mish|.*tanh|Sigmoid|Threshold",
    re.IGNORECASE,
)


def trace(call: ModelCall, sources: Collection[LayerCall]) -> tuple[Any, dict[LayerCall, Node]]:
    """Run the model with a graph that starts at the outputs of `sources`.

    The graph keeps no tensors, so it costs little memory and cannot be differentiated.

    Returns:
        The model's output, and the node of each layer's output that is in the graph.
    """
    nodes = {}

    def note(layer_call: LayerCall, features: Tensor) -> Tensor:
        if features.grad_fn is None and layer_call in sources:
            _, features = running.start_graph(features)
        if features.grad_fn is not None:
            nodes[layer_call] = features.grad_fn
        return features

    with (
        running.watching(running.hookable_layers(call.model), note),
        torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)),
    ):
        return call.run(call.inputs.clone()), nodes


def ends_in_probabilities(scores: Tensor) -> bool:
    """Whether the scores come straight from a softmax or a sigmoid, or are averages of such."""
    return scores.grad_fn is not None and _is_squashed(scores.grad_fn)


def is_gate(node: Node, output: Node) -> bool:
    """Whether a tensor reaches the output only as weights that multiply other features.

    An attention gate does. It says where the model looks, whatever it then finds there, so its map
    would be the same for every class.
    """
    dependent, ungated = {node}, {node}
    for each in _inputs_first(output):
        operands = _operands(each)
        if dependent.isdisjoint(operands):
            continue
        dependent.add(each)
        carriers = [operand for operand in operands if operand in ungated]
        others = [operand for operand in operands if operand not in ungated]
        if not carriers:
            continue
        is_weighting = _name(each) in _PRODUCTS and bool(others)
        # Of two unrelated factors, the one that comes from a sigmoid or a softmax is the gate.
        if not is_weighting or (_is_squashed(others[0]) and not _is_squashed(carriers[0])):
            ungated.add(each)
    return output in dependent and output not in ungated


def same_place_ancestors(node: Node, excluded: Collection[Node]) -> set[Node]:
    """The nodes that lead to this one by steps that keep positions, and not via `excluded`."""
    found: set[Node] = set()
    pending = [node]
    while pending:
        node = pending.pop()
        if _KEEPING_POSITIONS.fullmatch(_name(node)):
            operands = {each for each in _operands(node) if each not in excluded} - found
            found |= operands
            pending += operands
    return found


def _name(node: Node) -> str:
    """The operation's name, such as Mul for MulBackward0."""
    return node.name().partition("Backward")[0]


def _operands(node: Node) -> list[Node]:
    return [operand for operand, _ in node.next_functions if operand is not None]


def _inputs_first(output: Node) -> Iterator[Node]:
    """Every node that the output depends on, each after its own operands."""
    seen, path = {output}, [(output, iter(_operands(output)))]
    while path:
        node, operands = path[-1]
        operand = next((each for each in operands if each not in seen), None)
        if operand is None:
            path.pop()
            yield node
        else:
            seen.add(operand)
            path.append((operand, iter(_operands(operand))))


def _is_squashed(node: Node) -> bool:
    """Whether every path back from a node meets a sigmoid or softmax before other arithmetic."""
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        name, operands = _name(node), _operands(node)
        if name in _SQUASHING or (name == "Exp" and _name(operands[0]) == "LogSoftmax"):
            continue
        if name not in _REARRANGING:
            return False
        pending += [each for each in operands if each not in seen]
        seen.update(operands)
    return True
