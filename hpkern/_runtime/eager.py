"""CPU kernels that are no operators: they stand in for a few steps of PyTorch, where they can."""

import functools
from typing import Any

import torch
from torch import Tensor

from hpkern._runtime import backends, torch_compat
from hpkern._runtime.operators import operator
from hpkern._runtime.torch_compat import is_plain


def is_traced() -> bool:
    return (
        torch_compat.is_tracing()
        or torch_compat.in_dispatch_mode()
        or torch_compat.in_function_transform()
    )


def kernels(backend: str, operation: str) -> Any:
    return backends.Kernels[Any](operation, (backend,)).primitives(backend)


def define_operator(
    name: str,
    implementation: Any,
    fake: Any,
    backward: Any = None,
    setup_context: Any = None,
    check: Any = lambda *_: None,
) -> Any:
    @functools.wraps(implementation)
    def checked(*arguments: Any) -> Any:
        check(*arguments)
        return implementation(*arguments)

    defined = operator(name)(checked)
    defined.register_fake(fake)
    if backward is not None:
        defined.register_autograd(backward, setup_context)
    return defined


def may_run_natively(x: Tensor) -> bool:
    """Whether it has values in the CPU's memory, and nothing needs to see the steps taken on it."""
    if not x.is_cpu or is_traced():
        return False
    if type(x) is not Tensor and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__:
        x = x.as_subclass(Tensor)  # such as MONAI's, which only add attributes
    return (
        is_plain(x)
        and not (x.requires_grad and torch.is_grad_enabled())
        and backends.requested() in ("auto", "cpu")
        and x.numel() > 0
    )
