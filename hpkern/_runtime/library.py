"""Registering functions as torch.ops.hpkern operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

# Not torch.library.custom_op, whose first call spends seconds importing the compiler.
_LIBRARY = torch.library.Library("hpkern", "FRAGMENT")

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

Result = TypeVar("Result")


def define_operator(
    name: str,
    implementation: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
    mutates: Sequence[str] = (),
    check: Callable[..., object] = lambda *_: None,
) -> Callable[..., Any]:
    """Register torch.ops.hpkern.<name>, with the schema of `implementation`'s annotations.

    `fake` allocates the same outputs, strides included, without computing them. Without
    `backward`, differentiating the operator raises; PyTorch alone would warn and go on.
    An operator that `mutates` some arguments returns nothing and stays outside autograd.
    Several outputs are a tuple: autograd does not look into a list. `check` refuses arguments that
    the kernels cannot take, since anybody may call torch.ops; the public functions have their own.

    Returns a function of the same positional arguments. On plain tensors in eager mode it goes
    around the dispatcher, whose Python layers take longer than the kernels of a small input.
    """

    def refuse(*_: Any) -> NoReturn:
        raise RuntimeError(f"hpkern::{name} has no derivative; double backward is not supported")

    def checked(*arguments: Any) -> Any:
        check(*arguments)
        return implementation(*arguments)

    _LIBRARY.define(name + torch.library.infer_schema(implementation, mutates_args=mutates))
    _LIBRARY.impl(name, checked, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.hpkern, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    if not mutates:
        torch.library.register_autograd(
            operator, backward or refuse, setup_context=setup_context, lib=_LIBRARY
        )

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = implementation(*arguments)
        if setup_context is not None:
            setup_context(ctx, arguments, output)
        return output

    methods: dict[str, Any] = {
        "forward": staticmethod(forward),
        "backward": staticmethod(backward or refuse),
    }
    function: Any = type(name, (torch.autograd.Function,), methods)

    # The bare operator would drop a forward-mode tangent, and torch.func.grad refuses it.
    methods |= {
        "forward": staticmethod(lambda *arguments: operator(*arguments)),
        "setup_context": staticmethod(setup_context or (lambda *_: None)),
        "generate_vmap_rule": True,
    }
    transformable: Any = type(name, (torch.autograd.Function,), methods)

    tensors = [i for i, each in enumerate(operator._schema.arguments) if "Tensor" in str(each.type)]

    def call(*arguments: Any) -> Any:
        if _is_transformed():
            return (operator if mutates else transformable.apply)(*arguments)
        if _is_captured():
            return operator(*arguments)
        requires_grad = False
        for index in tensors:
            if (each := arguments[index]) is not None:
                if not is_plain(each):
                    return operator(*arguments)
                requires_grad = requires_grad or each.requires_grad
        recorded = requires_grad and torch.is_grad_enabled() and not mutates
        return (function.apply if recorded else implementation)(*arguments)

    return call


def require(tensor: Tensor | None, name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
    """For an operator's `check`. None passes."""
    if tensor is not None and (tensor.shape != tuple(shape) or tensor.dtype != dtype):
        raise ValueError(
            f"{name} must be {tuple(shape)} {dtype}, got {tuple(tensor.shape)} {tensor.dtype}"
        )


def remembered(function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache a function of shapes and options, which takes as long as a small input's kernels."""
    cached = functools.lru_cache(maxsize=256, typed=True)(function)

    def call(*arguments: Any) -> Result:
        if not _is_captured():
            try:
                return cached(*arguments)
            except TypeError:  # a list has no hash; any other cause comes back below
                pass
        return function(*arguments)

    return call


def _is_transformed() -> bool:
    """Whether forward-mode differentiation, or an eager torch.func transform, is under way."""
    return forward_ad._current_level >= 0 or (
        torch._C._are_functorch_transforms_active() and not torch.compiler.is_compiling()
    )


def _is_captured() -> bool:
    """Whether a compiler, tracer or dispatch mode must see the operator."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def is_traced() -> bool:
    return _is_captured() or _is_transformed()


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are simply those in memory at its address."""
    return (
        type(tensor) in _PLAIN_TYPES
        and torch._C._has_storage(tensor)
        and not (tensor.is_meta or tensor.is_neg() or tensor._is_zerotensor())
    )
