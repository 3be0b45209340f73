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
        parameters = inspect.signature(implementation).parameters.values()
        self.name = name
        self.overload = getattr(torch.ops.hpkern, name).default
        self.__doc__ = implementation.__doc__
        self._implementation: Callable[..., Result] = implementation
        self._backward: Callable[..., Any] = self._refuse_backward
        self._setup_context: Callable[..., None] = lambda ctx, inputs, output: None
        self._defaults = [each.default for each in parameters]
        self._mutates = bool(mutates)
        if not mutates:
            self._connect_to_autograd()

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
        """Call the operator. This is the one place that goes around PyTorch's dispatcher.

        For plain tensors in eager mode, all that the dispatcher does is attach the derivative and
        call the implementation. But it crosses between C++ and Python four times to get there,
        which costs as much as a small input's kernels; see `python -m benchmarks.dispatcher`.
        """
        if torch_compat.is_tracing():
            return self.overload(*arguments)
        if torch_compat.in_function_transform() and not self._mutates:
            return self._transformable.apply(*arguments)
        if torch_compat.in_dispatch_mode():
            return self.overload(*arguments)
        requires_grad = False
        for argument in arguments:
            if isinstance(argument, Tensor):
                if not torch_compat.is_plain(argument):
                    return self.overload(*arguments)
                requires_grad = requires_grad or argument.requires_grad
        if requires_grad and torch.is_grad_enabled() and not self._mutates:
            return self._differentiable.apply(*arguments, *self._defaults[len(arguments) :])
        return self._implementation(*arguments)

    def _connect_to_autograd(self) -> None:
        """Give the derivative to the dispatcher, to the way around it, and to torch.func."""

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Result) -> None:
            self._setup_context(ctx, inputs, output)

        def backward(ctx: Any, *grads: Tensor) -> Any:
            return self._backward(ctx, *grads)

        def direct_forward(ctx: Any, *arguments: Any) -> Result:
            output = self._implementation(*arguments)
            self._setup_context(ctx, arguments, output)
            return output

        def dispatched_forward(*arguments: Any) -> Result:
            return self.overload(*arguments)

        torch.library.register_autograd(
            self.overload, backward, setup_context=setup_context, lib=_LIBRARY
        )
        self._differentiable = _autograd_function(
            self.name, forward=direct_forward, backward=backward
        )
        # torch.func refuses the dispatcher's derivative, and forward-mode differentiation would
        # drop its tangents without an error. They need a Function with `setup_context`, which is
        # too slow for every call since it looks up the signature's defaults.
        dispatched_forward.__signature__ = inspect.signature(self._implementation)  # type: ignore[attr-defined]
        self._transformable = _autograd_function(
            self.name, forward=dispatched_forward, setup_context=setup_context, backward=backward
        )
        self._transformable.generate_vmap_rule = True

    def _refuse_backward(self, *_: Any) -> NoReturn:
        raise RuntimeError(
            f"hpkern::{self.name} has no derivative; double backward is not supported"
        )


def _autograd_function(name: str, **methods: Callable[..., Any]) -> type[torch.autograd.Function]:
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(name, (torch.autograd.Function,), members)
