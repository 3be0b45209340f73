"""Planning once per shape."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from hpkern._runtime import torch_compat

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def cached(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Cache a function of shapes and options, which can take longer than a small input's kernels.

    Unlike `functools.lru_cache` it can be traced, and takes lists and symbolic sizes, by calling
    the function each time. The result must hold no tensors.
    """
    with_cache: Callable[..., Result] = functools.lru_cache(maxsize=256, typed=True)(function)

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if not torch_compat.is_tracing():
            try:
                return with_cache(*arguments, **options)
            except TypeError:  # An argument has no hash. Any other cause is raised again below.
                pass
        return function(*arguments, **options)

    return call
