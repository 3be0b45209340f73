"""A call of the public functions, and how far a back end's answer is from the exact one."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpkern._runtime.backends import Kernels, use_backend


class Measured(NamedTuple):
    """One kind of error, beside the most that is allowed."""

    error: float
    allowed: float


class Errors(NamedTuple):
    """The worst of a case's outputs and of its gradients, by `error` and `elementwise_error`."""

    output: Measured
    output_element: Measured
    gradient: Measured
    gradient_element: Measured

    @property
    def passes(self) -> bool:
        return all(each.error <= each.allowed for each in self)


@dataclasses.dataclass(frozen=True)
class Case:
    """
    Attributes:
        name: "operation/what is particular about it".
        make_inputs: Dense CPU tensors, drawn from torch's generator, which is seeded for it.
            Gradients are compared for those that require one.
        function: The call. Any slicing happens here, so that it survives a change of device.
        tolerance: Allowed `error` of each output.
        gradient_tolerance: Allowed `error` of each gradient.
        tuned: Whether it takes only paths that were tuned, which must not spill registers.
        kernels: Those that the call runs. The case is tried on each of their back ends.
        elementwise_factor: How many times a tolerance one element's `elementwise_error` may be.
    """

    name: str
    make_inputs: Callable[[], Sequence[Tensor]]
    function: Callable[..., Tensor | Sequence[Tensor]]
    tolerance: float
    gradient_tolerance: float = 0.0
    tuned: bool = False
    _: dataclasses.KW_ONLY
    kernels: Kernels[Any]
    elementwise_factor: float = 4.0

    def inputs(self, device: str, exact: bool = False) -> list[Tensor]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            drawn = self.make_inputs()
        return [
            each.detach()
            .to(device, torch.float64 if exact and each.is_floating_point() else each.dtype)
            .requires_grad_(each.requires_grad)
            for each in drawn
        ]

    def evaluate(
        self, inputs: Sequence[Tensor], function: Callable[..., Any] | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the outputs and the inputs' gradients. `function` stands in for the case's own."""
        result = (function or self.function)(*inputs)
        outputs = list(result) if isinstance(result, Sequence) else [result]
        leaves = [each for each in inputs if each.requires_grad]
        if not leaves:
            return outputs, []
        roots = [each for each in outputs if each.requires_grad]
        return outputs, list(torch.autograd.grad(roots, leaves, list(map(_upstream, roots))))

    def errors(self, backend: str, device: str) -> Errors:
        """Compare a back end with the reference in float64."""
        with use_backend("reference"):
            exact_outputs, exact_gradients = self.evaluate(self.inputs("cpu", exact=True))
        with use_backend(backend):
            outputs, gradients = self.evaluate(self.inputs(device))
        return Errors(
            *self._compare(outputs, exact_outputs, self.tolerance),
            *self._compare(gradients, exact_gradients, self.gradient_tolerance),
        )

    def _compare(
        self, actual: list[Tensor], exact: list[Tensor], tolerance: float
    ) -> tuple[Measured, Measured]:
        pairs = list(zip(actual, exact, strict=True))
        overall = max((error(*pair) for pair in pairs), default=0.0)
        element = max((elementwise_error(*pair) for pair in pairs), default=0.0)
        return Measured(overall, tolerance), Measured(element, self.elementwise_factor * tolerance)


def error(actual: Tensor, exact: Tensor) -> float:
    """Relative error in the 2-norm for floats; the largest difference for integers. NaN is inf."""
    return _measure(actual, exact, lambda difference, exact: difference.norm() / exact.norm())


def elementwise_error(actual: Tensor, exact: Tensor) -> float:
    """The same for the worst element, which the 2-norm would dilute.

    Its difference is relative to its own size plus the tensor's root mean square, since an element
    near zero carries the rounding of the larger terms that made it.
    """

    def worst(difference: Tensor, exact: Tensor) -> Tensor:
        return (difference.abs() / (exact.abs() + exact.square().mean().sqrt())).max()

    return _measure(actual, exact, worst)


def _measure(actual: Tensor, exact: Tensor, relative: Callable[[Tensor, Tensor], Tensor]) -> float:
    if actual.shape != exact.shape:
        return torch.inf
    exact = exact.detach().double()
    difference = actual.detach().to(exact) - exact
    if not difference.any():
        return 0.0
    size = relative(difference, exact) if actual.is_floating_point() else difference.abs().max()
    return size.nan_to_num(torch.inf, torch.inf).item()


def _upstream(output: Tensor) -> Tensor:
    """An irregular gradient that is the same on every device and exact in every float type."""
    index = torch.arange(output.numel(), device=output.device).view(output.shape)
    return torch.empty_like(output).copy_((index * (index + 7919) % 251 - 100) / 128)
