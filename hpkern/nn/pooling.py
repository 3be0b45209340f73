"""Block PCA pooling and unpooling layers."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from hpkern._runtime.dtypes import widest_dtype
from hpkern.ops.bpca.checkpointing import empty_history
from hpkern.ops.bpca.checks import Scope, check_options
from hpkern.ops.bpca.functional import (
    Basis,
    RunningStatistics,
    bpca_pool2d,
    bpca_pool3d,
    bpca_pool_running,
    bpca_unpool2d,
    bpca_unpool3d,
)
from hpkern.ops.bpca.window import Size, Window, parse_window

_FLOAT_BUFFERS = ("running_mean", "running_components", "running_cov")


class _WindowLayer(nn.Module):
    dims: ClassVar[int]

    def __init__(
        self,
        kernel_size: Size = 2,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.dilation = dilation
        self._window()

    def _window(self) -> Window:
        return parse_window(self.dims, self.kernel_size, self.stride, self.padding, self.dilation)

    def extra_repr(self) -> str:
        return (
            f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}, "
            f"dilation={self.dilation}"
        )


class _BPCAPool(_WindowLayer):
    running_mean: Tensor
    running_components: Tensor
    running_cov: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        kernel_size: Size = 2,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_basis: bool = False,
        ceil_mode: bool = False,
        *,
        scope: Scope = "sample",
        n_components: int = 1,
        basis_grad: bool = True,
        track_running_stats: bool = False,
        momentum: float = 0.1,
        sync: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation)
        check_options(self._window(), scope, n_components)
        if not isinstance(momentum, int | float) or not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be a number from 0 to 1, got {momentum!r}")
        if track_running_stats and scope == "channel":
            raise ValueError("running statistics keep one basis per layer, got scope='channel'")
        if sync and not track_running_stats:
            raise ValueError(
                "sync=True shares running statistics; it needs track_running_stats=True"
            )
        self.return_basis = return_basis
        self.ceil_mode = ceil_mode
        self.scope = scope
        self.n_components = n_components
        self.basis_grad = basis_grad
        self.track_running_stats = track_running_stats
        self.momentum = momentum
        self.sync = sync
        # Without a key of its own, this layer's checkpoint would load into a model that still
        # max-pools, which would then give nonsense and no error.
        self.register_buffer("uses_bpca", torch.ones((), dtype=torch.int64))
        if track_running_stats:
            taps, dtype = self._window().taps, widest_dtype(torch.get_default_device())
            shapes = (taps,), (n_components, taps), (taps, taps)
            for name, shape in zip(_FLOAT_BUFFERS, shapes, strict=True):
                self.register_buffer(name, torch.empty(shape, dtype=dtype))
            self.register_buffer("num_batches_tracked", torch.empty((), dtype=torch.int64))
            self.reset_running_stats()

    def reset_running_stats(self) -> None:
        """Forget every step: the mean becomes 0 and the components uniform."""
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_components.fill_(len(self.running_mean) ** -0.5)
            self.running_cov.zero_()
            self.num_batches_tracked.zero_()
            # This is no buffer, since DDP would replace it with the first process's.
            self._history = empty_history(self.running_components)

    def reset_parameters(self) -> None:
        """`reset_running_stats`, under the name that initialisers look for."""
        self.reset_running_stats()

    def forward(self, input: Tensor) -> Tensor | tuple[Tensor, Basis]:
        """The pooled input, and with `return_basis` its `Basis`."""
        window = self.kernel_size, self.stride, self.padding, self.dilation
        if self.track_running_stats:
            self._restore_state()
            return bpca_pool_running(
                input,
                RunningStatistics(
                    self.running_mean,
                    self.running_components,
                    self.running_cov,
                    self.num_batches_tracked,
                    self._history,
                ),
                self.dims,
                window,
                ceil_mode=self.ceil_mode,
                training=self.training,
                momentum=self.momentum,
                sync=self.sync,
                return_basis=self.return_basis,
            )
        pool = bpca_pool3d if self.dims == 3 else bpca_pool2d
        return pool(
            input,
            *window,
            self.return_basis,
            self.ceil_mode,
            scope=self.scope,
            n_components=self.n_components,
            basis_grad=self.basis_grad,
        )

    def _restore_state(self) -> None:
        """Catch up with buffers that were cast or moved behind our back, as FSDP does."""
        for name in _FLOAT_BUFFERS:
            buffer = getattr(self, name)
            if buffer.dtype != (dtype := widest_dtype(buffer.device)):
                setattr(self, name, buffer.to(dtype))
                # If a half type overflowed, the next step starts the statistics afresh.
                self.num_batches_tracked = self.num_batches_tracked * buffer.isfinite().all()
        if self._history.device != self.running_mean.device:
            self._history = empty_history(self.running_components)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # The weights of a model that max-pools are a fine starting point.
        state_dict.setdefault(prefix + "uses_bpca", torch.ones((), dtype=torch.int64))
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if self.track_running_stats:
            self._restore_state()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model to another device, but not to another precision."""

        def keeping_dtype(buffer: Tensor) -> Tensor:
            if buffer.dtype == torch.float64:
                destination = fn(buffer.new_empty(0, dtype=torch.float32)).device
                buffer = buffer.to(widest_dtype(destination))
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(moved.device)

        super()._apply(keeping_dtype, recurse)
        if self.track_running_stats:
            self._restore_state()
        return self

    def extra_repr(self) -> str:
        names = ["return_basis", "ceil_mode", "n_components"]
        names += ["momentum", "sync"] if self.track_running_stats else ["scope", "basis_grad"]
        options = (f"{name}={getattr(self, name)!r}" for name in [*names, "track_running_stats"])
        return ", ".join([super().extra_repr(), *options])


class BPCAPool3d(_BPCAPool):
    """Block PCA pooling, in place of `torch.nn.MaxPool3d`. See `hpkern.functional.bpca_pool3d`.

    It maps (N, C, D, H, W) to (N, C·n_components, *MaxPool3d's output size). By default it finds
    each sample's basis on every call, and has no parameters or state. The arguments that are not
    listed here are the function's.

    Args:
        track_running_stats: Keep one basis for the layer, from a running mean and covariance.
            Training projects on the basis from before the step, as a constant, and `eval()` freezes
            it. The input is read once and not saved. `scope` and `basis_grad` do not apply.
        momentum: How far each step after the first moves the running statistics.
        sync: Merge each step's statistics over the default process group.
    """

    dims = 3


class BPCAPool2d(_BPCAPool):
    """`BPCAPool3d` for images, in place of `torch.nn.MaxPool2d`."""

    dims = 2


class _BPCAUnpool(_WindowLayer):
    def forward(
        self, input: Tensor, basis: Basis, output_size: Sequence[int] | None = None
    ) -> Tensor:
        """The blocks y·v + mean. `output_size` is the size before pooling."""
        unpool = bpca_unpool3d if self.dims == 3 else bpca_unpool2d
        window = self.kernel_size, self.stride, self.padding
        return unpool(input, basis, *window, output_size, dilation=self.dilation)


class BPCAUnpool3d(_BPCAUnpool):
    """In place of `torch.nn.MaxUnpool3d`: takes the decoder's tensor and the encoder's basis.

    See `hpkern.functional.bpca_unpool3d`.
    """

    dims = 3


class BPCAUnpool2d(_BPCAUnpool):
    """`BPCAUnpool3d` for images, in place of `torch.nn.MaxUnpool2d`."""

    dims = 2
