"""A whole network's training step and inference: stock, with BPCA swapped in, and accelerated."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hpkern._runtime import torch_compat
from hpkern.bench.harness import Comparison, Contender, require_close
from hpkern.bench.networks import Network
from hpkern.nn.acceleration.accelerate import accelerate
from hpkern.nn.swap import swap_pooling

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

_COMPILED = "stock, compiled"

Form = Callable[[nn.Module], Callable[..., Any]]
"""Turns a copy of the stock model into a contender's."""


def comparisons(
    network: Network, device: str, dtype: str = "float32", compiled: bool = True
) -> Iterator[Comparison]:
    """A training step on a batch, and then inference on one sample."""
    if dtype not in DTYPES:
        raise ValueError(f"the type must be one of {list(DTYPES)}, got {dtype!r}")
    stock = network.make()
    if not isinstance(stock, nn.Module):
        raise TypeError(f"{network.name} must return a torch.nn.Module, got {type(stock).__name__}")
    channels_last = functools.partial(_channels_last, dims=len(network.shape) - 2)
    forms: dict[str, Form] = {"accelerated": _accelerated, "stock": lambda model: model}
    with contextlib.suppress(RuntimeError), torch.no_grad():  # Its `forward` may need `.view`.
        channels_last(copy.deepcopy(stock).to(device))(torch.randn(network.shape, device=device))
        forms["stock, channels-last"] = channels_last
    if compiled:
        best_layout = forms.get("stock, channels-last", forms["stock"])
        forms[_COMPILED] = lambda model: torch.compile(best_layout(model), dynamic=False)
    with contextlib.suppress(ValueError):  # It has no pooling or strided convolution.
        _swapped(copy.deepcopy(stock))
        forms["BPCA"] = _swapped
        forms["BPCA, accelerated"] = lambda model: _accelerated(_swapped(model))

    for training in True, False:
        shape = network.shape if training else (1, *network.shape[1:])
        job = "training step" if training else "inference"
        run = functools.partial(_train if training else _infer, dtype=DTYPES[dtype])
        yield Comparison(
            f"{network.name}, {job}: {'×'.join(map(str, shape))}, {dtype}",
            functools.partial(_make_inputs, network, shape, training, device),
            functools.partial(_check, forms=forms, dtype=DTYPES[dtype]),
            [
                Contender(
                    name, run, prepare=functools.partial(_prepare, form), may_fail=name == _COMPILED
                )
                for name, form in forms.items()
            ],
            is_about_memory=True,
        )


def _accelerated(model: nn.Module) -> nn.Module:
    accelerate(model)
    return model


def _swapped(model: nn.Module) -> nn.Module:
    with warnings.catch_warnings(action="ignore"):  # about the layers that it leaves
        swap_pooling(model, strided=True)
    return model


def _channels_last(model: nn.Module, dims: int) -> nn.Module:
    layout = torch.channels_last_3d if dims == 3 else torch.channels_last
    for parameter in model.parameters():
        if parameter.ndim == dims + 2 and dims in (2, 3):
            parameter.data = parameter.data.to(memory_format=layout)
    return model


def _make_inputs(network: Network, shape: Sequence[int], training: bool, device: str) -> list[Any]:
    return [network.make().to(device).train(training), torch.randn(*shape, device=device)]


def _prepare(form: Form, stock: nn.Module, x: Tensor) -> list[Any]:
    model = copy.deepcopy(stock)
    # A rate of 0 does an update's work, and keeps every contender on the same weights.
    return [form(model), torch.optim.SGD(model.parameters(), lr=0, momentum=0.9), x]


def _outputs(model: Callable[..., Any], x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
        result = model(x)
    outputs = [each for each in torch_compat.pytree.tree_leaves(result) if isinstance(each, Tensor)]
    if not outputs:
        raise TypeError(f"the model must return tensors, got {type(result).__name__}")
    return outputs


def _train(model: Callable[..., Any], optimizer: Any, x: Tensor, dtype: torch.dtype) -> None:
    """No loss is timed, so that any model will do: each output is its own gradient."""
    outputs = [each for each in _outputs(model, x, dtype) if each.requires_grad]
    torch.autograd.backward(outputs, [each.detach() for each in outputs])
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def _infer(model: Callable[..., Any], optimizer: Any, x: Tensor, dtype: torch.dtype) -> None:
    _outputs(model, x, dtype)


@torch.no_grad()
def _check(stock: nn.Module, x: Tensor, forms: dict[str, Form], dtype: torch.dtype) -> None:
    """Each accelerated form must give the outputs of the form that it was made from."""
    exact = dtype == torch.float32 and x.is_cpu  # A GPU convolves float32 in TF32.
    for pair in ("accelerated", "stock"), ("BPCA, accelerated", "BPCA"):
        if pair[0] in forms:
            results = []
            for name in pair:
                torch.manual_seed(0)  # for dropout
                results.append(_outputs(forms[name](copy.deepcopy(stock)), x, dtype))
            for actual, expected in zip(*results, strict=True):
                require_close(actual, expected, 1e-3 if exact else 0.1)
