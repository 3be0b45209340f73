"""Finding calls of `F.max_pool2d` and `F.max_pool3d` in a module's code, without running it."""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

_MAX_POOL = re.compile(r"max_pool[23]d(_with_indices)?")


def calls_max_pool(module: nn.Module) -> bool:
    """Whether its `forward` mentions one, or a method, function or attribute that it uses does."""
    pending, seen = _attributes_named("forward", module), set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, functools.partial):
            pending.append(value.func)
        elif isinstance(value, (staticmethod, classmethod)) or inspect.ismethod(value):
            pending.append(value.__func__)
        elif inspect.isroutine(value):
            if _MAX_POOL.fullmatch(getattr(value, "__name__", "")):
                return True
            function = inspect.unwrap(value)
            if not inspect.isfunction(function) or str(function.__module__).startswith("torch.nn"):
                continue
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # the variable has no value yet
                    pending.append(cell.cell_contents)
            for name in _names_in(function.__code__):
                # A layer may have the function's name, as in self.max_pool3d = nn.MaxPool3d(2).
                if _MAX_POOL.fullmatch(name) and name not in module._modules:
                    return True
                pending += [function.__globals__.get(name), *_attributes_named(name, module)]
    return False


def _attributes_named(name: str, module: nn.Module) -> list[Any]:
    """Those of the base classes too, which `super()` reaches."""
    return [vars(owner)[name] for owner in (module, *type(module).__mro__) if name in vars(owner)]


def _names_in(code: CodeType) -> Iterator[str]:
    """The global and attribute names that code uses, also in its lambdas and comprehensions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
