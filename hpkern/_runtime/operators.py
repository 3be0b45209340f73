"""Registering functions as torch.ops.hpkern operators.

The interface follows `torch.library.custom_op`, which we cannot use because its first call spends
seconds importing the compiler:

    @operator("scale")
    def scale(x: Tensor, factor: float, backend: str) -> Tensor: ...

    @scale.register_fake
    def _(x: Tensor, factor: float, backend: str) -> Tensor: ...

    scale.register_autograd(_scale_backward, setup_context=_save_factor)

Anybody may call torch.ops.hpkern, and the kernels trust their arguments. So the decorated function
is where tensors are validated.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor

from hpkern._runtime import torch_compat

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LIBRARY = torch.library.Library("hpkern", "FRAGMENT")


def operator(
    name: str, mutates: Sequence[str] = ()
) -> Callable[[Callable[Arguments, Result]], "Operator[Arguments, Result]"]:
    """Register the decorated function as torch.ops.hpkern.<name>, with its annotations' schema.

    Saved programs name an operator and its arguments, so a released schema may only gain
    arguments at its end, with defaults. Return several outputs as a tuple: autograd does not look
    into a list.

    Args:
        mutates: The arguments that are written to. Such an operator stays outside autograd.
    """
    return lambda implementation: Operator(name, implementation, mutates)


class Operator(Generic[Arguments, Result]):
    """A registered operator. Call it like its implementation, with positional arguments."""

    def __init__(
        self,
        name: str,
        implementation: Callable[Arguments, Result],
        mutates: Sequence[str],
    ) -> None:
        schema = torch.library.infer_schema(implementation, mutates_args=mutates)
        _LIBRARY.define(name + schema)
        _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
        self.name = name
        self.overload = getattr(torch.ops.hpkern, name).default
        self.__doc__ = implementation.__doc__
        self._implementation: Callable[..., Result] = implementation
        self._backward: Callable[..., Any] = self._refuse_backward
        self._setup_context: Callable[..., None] = lambda ctx, inputs, output: None
        self._autograd_function = None if mutates else self._connect_to_autograd()

    def register_fake(self, fake: Callable[..., Result]) -> None:
        """`fake` allocates the same outputs, strides included, without computing them."""
        torch.library.register_fake(self.overload, fake, lib=_LIBRARY)

    def register_autograd(
        self, backward: Callable[..., Any], setup_context: Callable[..., None] | None = None
    ) -> None:
        """As `torch.library.register_autograd`. Without it, differentiating the operator raises."""
        self._backward = backward
        self._setup_context = setup_context or self._setup_context

    def __call__(self, *arguments: Arguments.args, **_: Arguments.kwargs) -> Result:
        if torch_compat.is_tracing():
            return self.overload(*arguments)
        if self._autograd_function is not None and _is_differentiated(arguments):
            return self._autograd_function.apply(*arguments)
        return self._dispatch(*arguments)

    def _dispatch(self, *arguments: Any) -> Result:
        """Call the operator. This is the one place that goes around PyTorch's dispatcher.

        For plain tensors all that the dispatcher does is call the implementation. But it crosses
        between C++ and Python four times to get there, which costs as much as the kernels of a
        small input. `python -m benchmarks.dispatcher` measures it.
        """
        if _needs_dispatcher(arguments):
            return self.overload(*arguments)
        return self._implementation(*arguments)

    def _connect_to_autograd(self) -> type[torch.autograd.Function]:
        """Give the derivative to the dispatcher, for graphs, and to a Function, for eager calls.

        The dispatcher's registration alone would not do: torch.func refuses it, and forward-mode
        differentiation drops its tangents without an error.
        """

        def forward(*arguments: Any) -> Result:
            return self._dispatch(*arguments)

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Result) -> None:
            self._setup_context(ctx, inputs, output)

        def backward(ctx: Any, *grads: Tensor) -> Any:
            return self._backward(ctx, *grads)

        torch.library.register_autograd(
            self.overload, backward, setup_context=setup_context, lib=_LIBRARY
        )
        # Function.apply fills in defaults from the signature, as the dispatcher does.
        forward.__signature__ = inspect.signature(self._implementation)  # type: ignore[attr-defined]
        members = {
            "forward": staticmethod(forward),
            "setup_context": staticmethod(setup_context),
            "backward": staticmethod(backward),
            "generate_vmap_rule": True,
        }
        return type(self.name, (torch.autograd.Function,), members)

    def _refuse_backward(self, *_: Any) -> NoReturn:
        raise RuntimeError(
            f"hpkern::{self.name} has no derivative; double backward is not supported"
        )


def _is_differentiated(arguments: tuple[Any, ...]) -> bool:
    if torch.is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return torch_compat.in_function_transform()


def _needs_dispatcher(arguments: tuple[Any, ...]) -> bool:
    for argument in arguments:
        if isinstance(argument, Tensor) and not torch_compat.is_plain(argument):
            return True
    return torch_compat.in_dispatch_mode()
