"""Running a user's model, and leaving it as it was."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hpkern._runtime import torch_compat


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


def check_inputs(inputs: Tensor) -> None:
    if not isinstance(inputs, Tensor):
        raise TypeError(f"inputs must be a tensor, got {type(inputs).__name__}")
    if inputs.dim() not in (4, 5) or not inputs.numel():
        raise ValueError(
            f"inputs must be a non-empty batch, (N, C, H, W) or (N, C, D, H, W), "
            f"got {tuple(inputs.shape)}"
        )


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


def run(model: nn.Module, inputs: Tensor) -> Any:
    return model(inputs.clone() if inputs.is_inference() else inputs.detach())


@contextlib.contextmanager
def watching(
    layers: Iterable[nn.Module], watch: Callable[[nn.Module, Tensor], Tensor | None]
) -> Iterator[None]:
    """`watch` sees each layer's output, or its first one, and may replace it."""

    def hook(layer: nn.Module, _: Any, output: Any) -> Any:
        several = type(output) in (tuple, list) and len(output) > 0
        first = output[0] if several else output
        if not isinstance(first, Tensor) or (replacement := watch(layer, first)) is None:
            return None
        return type(output)([replacement, *output[1:]]) if several else replacement

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(hook))
        yield


@contextlib.contextmanager
def tapping(
    model: nn.Module, inputs: Tensor, layers: Iterable[nn.Module]
) -> Iterator[tuple[Any, dict[nn.Module, list[Tensor]]]]:
    """Yield the model's output, and what each call of each layer gave, for differentiating.

    The hooks stay meanwhile: a checkpointed block runs again, and must record the same graph.
    """
    taps: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}
    output = None

    def tap(layer: nn.Module, features: Tensor) -> Tensor | None:
        if not features.is_floating_point():
            return None
        torch.set_grad_enabled(True)  # the layer may be inside the model's own no_grad
        # In-place operations may follow, on the copy handed on or on the layer's own tensor.
        kept = features.clone().requires_grad_()
        if output is None:
            taps[layer].append(kept)
        return kept.clone()

    with watching(taps, tap):
        output = run(model, inputs)
        yield output, taps


def gradients(scores: Tensor, taps: list[Tensor], upstream: Tensor) -> list[Tensor | None]:
    """None for a tap that the scores do not depend on."""
    if not scores.requires_grad:
        return [None] * len(taps)
    return list(torch.autograd.grad(scores, taps, upstream, retain_graph=True, allow_unused=True))


def main_tensor(output: Any) -> Tensor | None:
    """The logits, also from a tuple (MONAI's ViT) or a mapping (transformers, torchvision)."""
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("out"))
    elif isinstance(output, (tuple, list)) and output:
        output = output[0]
    return output if isinstance(output, Tensor) else None
