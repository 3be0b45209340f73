"""Running a user's model, and leaving it as it was."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hpkern._runtime import torch_compat


class LayerCall(NamedTuple):
    """One call of a layer in a forward pass. A layer's first call has number 0."""

    layer: nn.Module
    number: int


@dataclasses.dataclass(frozen=True)
class ModelCall:
    """`model(inputs, *args, **kwargs)`, where `inputs` is the batch that is explained."""

    model: nn.Module
    inputs: Tensor
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.inputs, Tensor):
            raise TypeError(
                f"inputs must be a tensor, got {type(self.inputs).__name__}; "
                "the model's other inputs go in args= and kwargs="
            )
        if self.inputs.dim() not in (3, 4, 5) or not self.inputs.numel():
            raise ValueError(
                "inputs must be a non-empty batch, (N, C, L), (N, C, H, W) or (N, C, D, H, W), "
                f"got {tuple(self.inputs.shape)}"
            )
        if not isinstance(self.args, (tuple, list)):
            raise TypeError(
                f"args must be a tuple, such as (ages,), got {type(self.args).__name__}"
            )
        if not isinstance(self.kwargs, Mapping):
            raise TypeError(f"kwargs must be a dict, got {type(self.kwargs).__name__}")

    def run(self, inputs: Tensor | None = None) -> Any:
        """The model's output, for these inputs if they are given."""
        call = self.map_tensors(lambda x: x.clone() if x.is_inference() else x.detach())
        return self.model(call.inputs if inputs is None else inputs, *call.args, **call.kwargs)

    def first_only(self) -> "ModelCall":
        """The call for a batch of one. Tensors as long as the batch are taken to belong to it."""
        return self.map_tensors(lambda x: x[:1] if x.shape[:1] == self.inputs.shape[:1] else x)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "ModelCall":
        def mapped(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(mapped, value))
            if type(value) is dict:
                return {key: mapped(each) for key, each in value.items()}
            return function(value) if isinstance(value, Tensor) else value

        return ModelCall(self.model, *mapped([self.inputs, tuple(self.args), dict(self.kwargs)]))


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any torch.compile, DataParallel and DistributedDataParallel wrappers."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            f"the model must be an nn.Module that is not TorchScript, got {type(model).__name__}"
        )
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrap(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, frozen parameters and no compilation, whatever the caller's grad mode.

    With the parameters frozen, autograd records only what follows a tapped layer. Unlike a
    `no_grad` that a hook ends, this survives a model that uses `no_grad` itself.
    """
    modules = list(model.modules())
    training = [module for module in modules if module.training]
    trainable = [
        parameter
        for module in modules
        for parameter in module._parameters.values()
        if parameter is not None and parameter.requires_grad and not parameter.is_inference()
    ]

    def set_flags(value: bool) -> None:
        for module in training:
            vars(module)["training"] = value  # not train(), which a module may give side effects
        for parameter in trainable:
            parameter.requires_grad = value

    with contextlib.ExitStack() as stack:
        stack.callback(set_flags, True)
        set_flags(False)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for store in [each for module in modules for each in (module._parameters, module._buffers)]:
            _lend_copies(store, stack)
        if torch_compat.compiler_is_imported():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _lend_copies(store: dict[str, Any], stack: contextlib.ExitStack) -> None:
    """Autograd cannot save the weights of a model that was loaded under `inference_mode`."""
    for name, tensor in store.items():
        if tensor is not None and tensor.is_inference():
            stack.callback(store.__setitem__, name, tensor)
            store[name] = tensor.detach().clone()


@contextlib.contextmanager
def watching(
    layers: Iterable[nn.Module], watch: Callable[[LayerCall, Tensor], Tensor | None]
) -> Iterator[None]:
    """Show `watch` the layers' floating-point outputs in one forward pass; it may replace them.

    Of a layer that returns several tensors, it sees the first.
    """
    calls: collections.Counter[nn.Module] = collections.Counter()

    def hook(layer: nn.Module, _: Any, output: Any) -> Any:
        several = type(output) in (tuple, list) and len(output) > 0
        first = output[0] if several else output
        if not isinstance(first, Tensor) or not first.is_floating_point():
            return None
        calls[layer] += 1
        if (replacement := watch(LayerCall(layer, calls[layer] - 1), first)) is None:
            return None
        return type(output)([replacement, *output[1:]]) if several else replacement

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(hook))
        yield


def hookable_layers(model: nn.Module) -> list[nn.Module]:
    return [
        layer
        for layer in model.modules()
        if layer is not model and not isinstance(layer, torch.jit.ScriptModule)
    ]


def start_graph(features: Tensor) -> tuple[Tensor, Tensor]:
    """A copy of a layer's output to differentiate with respect to, and one to hand on.

    Both are copies, since the model may change its own tensor, or the one it is handed, in place.
    """
    torch.set_grad_enabled(True)  # the layer may be inside the model's own no_grad
    kept = features.clone().requires_grad_()
    return kept, kept.clone()


@contextlib.contextmanager
def capturing(
    call: ModelCall, layers: Iterable[nn.Module]
) -> Iterator[tuple[Any, dict[LayerCall, Tensor]]]:
    """Yield the model's output and the layers' outputs, ready for `gradients`.

    The hooks stay meanwhile, since a checkpointed block runs again in the backward pass and must
    record the same graph.
    """
    captured: dict[LayerCall, Tensor] = {}
    finished = False

    def capture(layer_call: LayerCall, features: Tensor) -> Tensor:
        kept, handed_on = start_graph(features)
        if not finished:
            captured[layer_call] = kept
        return handed_on

    with watching(layers, capture):
        output = call.run()
        finished = True
        yield output, captured


def gradients(scores: Tensor, features: list[Tensor], upstream: Tensor) -> list[Tensor | None]:
    """None for features that the scores do not depend on."""
    if not scores.requires_grad:
        return [None] * len(features)
    found = torch.autograd.grad(scores, features, upstream, retain_graph=True, allow_unused=True)
    return list(found)
