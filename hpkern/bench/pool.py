"""BPCA pooling and unpooling beside PyTorch's own layers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hpkern
from hpkern.bench import meters, pool_passes
from hpkern.bench.harness import Comparison, Contender, on_each_backend, require_close
from hpkern.ops.bpca.primitives import KERNELS

DTYPES = {name: getattr(torch, name) for name in ("float32", "float64", "float16", "bfloat16")}
LAYOUTS = ("contiguous", "channels-last")
MODES = ("exact", "running", "unpool", "passes")

_WINDOW_OPTIONS = ("stride", "padding", "dilation", "ceil_mode")
_BYTES_PER_VALUE = 56  # of the input, at the peak of the float64 check


@dataclasses.dataclass(frozen=True)
class Problem:
    """
    Attributes:
        shape: (N, C, ...), with one size for each axis of the window. N may be left out.
        options: The pooling layer's other keyword arguments.
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    layout: str = "contiguous"
    device: str = "cpu"
    window: tuple[int, ...] = (2, 2, 2)
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        _require_one_of("dtype", self.dtype, tuple(DTYPES))
        _require_one_of("layout", self.layout, LAYOUTS)
        if self.dims not in (2, 3):
            raise ValueError(f"the window must have 2 or 3 sizes, got {self.window}")
        if len(self.shape) - self.dims not in (1, 2):
            raise ValueError(
                f"the shape must be N (optional), C and {self.dims} sizes for a window of "
                f"{self.window}, got {self.shape}"
            )

    def __str__(self) -> str:
        shape, window = ("×".join(map(str, each)) for each in (self.batched, self.window))
        options = "".join(f", {key}={value}" for key, value in self.options.items())
        return f"{shape}, {self.dtype}, {self.layout}, window {window}{options}"

    @property
    def dims(self) -> int:
        return len(self.window)

    @property
    def batched(self) -> tuple[int, ...]:
        return (1, *self.shape)[-self.dims - 2 :]

    def pool(self, **extra: Any) -> nn.Module:
        layer = getattr(hpkern, f"BPCAPool{self.dims}d")(self.window, **self.options, **extra)
        return layer.to(self.device)

    def peer(self, kind: str, accepts: Sequence[str] = _WINDOW_OPTIONS, **extra: Any) -> nn.Module:
        options = {key: value for key, value in self.options.items() if key in accepts}
        return getattr(nn, f"{kind}{self.dims}d")(self.window, **options, **extra)

    def pooled_shape(self) -> tuple[int, ...]:
        return tuple(self.pool()(torch.empty(self.batched, device="meta")).shape)

    def nbytes(self, shape: Sequence[int]) -> int:
        return math.prod(shape) * DTYPES[self.dtype].itemsize

    def laid_out(self, x: Tensor, layout: str | None = None) -> Tensor:
        last = torch.channels_last_3d if self.dims == 3 else torch.channels_last
        memory = last if (layout or self.layout) == "channels-last" else torch.contiguous_format
        return x.detach().to(DTYPES[self.dtype]).contiguous(memory_format=memory)

    def activations(self) -> Tensor:
        """Rectified and smooth like a network's; unequally on each axis, so no eigenvalues tie."""
        batch, channels, *sizes = self.batched
        coarse = [2 + size // (2 * axis + 3) for axis, size in enumerate(sizes)]
        noise = torch.randn(batch, channels, *coarse, device=self.device)
        smooth = F.interpolate(noise, sizes, mode="trilinear" if self.dims == 3 else "bilinear")
        return self.laid_out(F.leaky_relu_(smooth))

    def gradient(self, shape: Sequence[int]) -> Tensor:
        return self.laid_out(torch.randn(shape, device=self.device))


def comparisons(problem: Problem, mode: str, reference: bool = True) -> Iterator[Comparison]:
    """Forward, and forward + backward, in one of `MODES`."""
    _require_one_of("mode", mode, MODES)
    needed = _BYTES_PER_VALUE * math.prod(problem.shape)
    if needed > (present := meters.total_memory(torch.device(problem.device))):
        raise ValueError(
            f"checking a shape of {problem.shape} takes about {needed / 2**30:.0f} GiB, "
            f"and the device has {present / 2**30:.0f}"
        )
    if mode == "passes":
        yield _each_pass(problem)
        return
    if mode == "running":
        yield _pooling(problem, reference, running=True, training=False)
    for backward in (False, True):
        if mode == "unpool":
            yield _unpooling(problem, reference, backward)
        else:
            yield _pooling(problem, reference, running=mode == "running", backward=backward)


def _pooling(
    problem: Problem, reference: bool, running: bool, backward: bool = False, training: bool = True
) -> Comparison:
    pooled, rank = problem.pooled_shape(), problem.options.get("n_components", 1)
    x_bytes, y_bytes = problem.nbytes(problem.batched), problem.nbytes(pooled)
    directions, name = 1 + backward, f"BPCAPool{problem.dims}d"
    one_pass = directions * (x_bytes + y_bytes)
    two_passes = 2 * x_bytes + y_bytes + backward * (3 * x_bytes + 2 * y_bytes)
    timed = functools.partial(_passes, backward=backward)

    def layer() -> nn.Module:
        return problem.pool(track_running_stats=running).train(training)

    def inputs() -> list[Tensor]:
        return [problem.activations().requires_grad_(backward), problem.gradient(pooled)]

    def outcome(x: Tensor, upstream: Tensor) -> Sequence[Tensor]:
        fresh = layer()
        if running:
            fresh.train()(x.detach())  # so that the basis is the data's
        return timed(fresh.train(training))(x, upstream)

    def peer(kind: str, moved: int, layout: str = problem.layout) -> Contender:
        def prepare(x: Tensor, upstream: Tensor) -> list[Tensor]:
            x = problem.laid_out(x, layout).requires_grad_(backward)
            return [x, problem.laid_out(upstream[:, ::rank], layout)]

        label = f"{kind}{problem.dims}d" + f", {layout}" * (layout != problem.layout)
        return Contender(label, timed(problem.peer(kind)), directions * moved, prepare)

    ours = one_pass if running else two_passes
    contenders = on_each_backend(KERNELS, name, timed(layer()), problem.device, ours)
    if running and training:
        contenders.append(Contender(f"{name}, exact", timed(problem.pool()), two_passes))
    if not training:
        contenders.append(Contender("one read (sum)", lambda x, _: x.sum(), x_bytes))
    with_indices = x_bytes + (y_bytes + 8 * math.prod(pooled)) // rank
    contenders.append(peer("MaxPool", with_indices))
    if running and problem.layout == "contiguous":
        contenders.append(peer("MaxPool", with_indices, "channels-last"))
    if _can_average(problem):
        contenders.append(peer("AvgPool", x_bytes + y_bytes // rank))
    if reference:
        contenders.append(Contender("plain-PyTorch BPCA", timed(layer()), backend="reference"))

    mode = f"Running statistics ({'train' if training else 'eval'})" if running else "Pooling"
    return Comparison(
        _title(mode, backward, problem), inputs, _check(outcome, backward), contenders
    )


def _unpooling(problem: Problem, reference: bool, backward: bool) -> Comparison:
    shape, pooled = problem.batched, problem.pooled_shape()
    x_bytes, y_bytes = problem.nbytes(shape), problem.nbytes(pooled)
    rank, name = problem.options.get("n_components", 1), f"BPCAUnpool{problem.dims}d"
    window = {key: problem.options[key] for key in _WINDOW_OPTIONS[:3] if key in problem.options}
    unpool = getattr(hpkern, name)(problem.window, **window)
    max_unpool = problem.peer("MaxUnpool", accepts=("stride", "padding"))
    ours = _passes(lambda y, *basis: unpool(y, basis, shape), backward)
    theirs = _passes(lambda y, indices: max_unpool(y, indices, shape), backward)

    def inputs() -> list[Tensor]:
        y, basis = problem.pool(return_basis=True)(problem.activations())
        return [*(each.requires_grad_(backward) for each in (y, *basis)), problem.gradient(shape)]

    def with_indices(*inputs: Tensor) -> list[Tensor]:
        y, indices = problem.peer("MaxPool", return_indices=True)(problem.activations())
        return [y.requires_grad_(backward), indices, problem.laid_out(inputs[-1])]

    moved = x_bytes + y_bytes + backward * (x_bytes + 2 * y_bytes)
    contenders = on_each_backend(KERNELS, name, ours, problem.device, moved)
    if "dilation" not in problem.options:  # MaxUnpool has none
        moved = (1 + backward) * (x_bytes + (y_bytes + 8 * math.prod(pooled)) // rank)
        contenders.append(Contender(f"MaxUnpool{problem.dims}d", theirs, moved, with_indices))
    if reference:
        contenders.append(Contender("plain-PyTorch BPCA", ours, backend="reference"))
    title = _title("Unpooling", backward, problem)
    return Comparison(title, inputs, _check(ours, backward), contenders)


def _each_pass(problem: Problem) -> Comparison:
    if problem.dims != 3 or problem.options:
        raise ValueError(f"passes are timed for a 3D window with no other option, got {problem}")
    whole = _pooling(problem, reference=False, running=False, backward=True)
    sizes = problem.nbytes(problem.batched), problem.nbytes(problem.pooled_shape())
    contenders = pool_passes.contenders(problem.window, problem.device, *sizes)
    return dataclasses.replace(whole, name=f"Each pass: {problem}", contenders=contenders)


def _passes(function: Callable[..., Tensor], backward: bool) -> Callable[..., Sequence[Tensor]]:
    """The result takes the function's arguments, then the gradient of its output."""
    if not backward:
        return lambda *inputs: [function(*inputs[:-1])]
    return lambda *inputs: torch.autograd.grad(
        function(*inputs[:-1]), [each for each in inputs if each.requires_grad], inputs[-1]
    )


def _check(outcome: Callable[..., Sequence[Tensor]], backward: bool) -> Callable[..., None]:
    def check(*inputs: Tensor) -> None:
        tolerance = max(1e-4 if backward else 1e-5, torch.finfo(inputs[0].dtype).eps)
        with hpkern.use_backend("reference"):
            exact = outcome(*(x.detach().double().requires_grad_(x.requires_grad) for x in inputs))
        for pair in zip(outcome(*inputs), exact, strict=True):
            require_close(*pair, tolerance)

    return check


def _can_average(problem: Problem) -> bool:
    """AvgPool has no dilation, and AvgPool3d no CPU kernel for the half types."""
    half_on_cpu = problem.device == "cpu" and DTYPES[problem.dtype].itemsize == 2
    return "dilation" not in problem.options and not (half_on_cpu and problem.dims == 3)


def _title(mode: str, backward: bool, problem: Problem) -> str:
    return f"{mode}, {'forward + backward' if backward else 'forward'}: {problem}"


def _require_one_of(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"the {name} must be one of {choices}, got {value!r}")
