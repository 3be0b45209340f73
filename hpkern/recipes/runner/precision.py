"""Mixed precision for Lightning's Trainer."""

import contextlib
from collections.abc import Generator
from typing import Any

import torch
from lightning.pytorch.plugins import MixedPrecision, Precision
from torch.overrides import TorchFunctionMode

_CONVOLUTIONS = {torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d}


def precision_plugin(precision: str, device: torch.device) -> Precision:
    if precision == "fp32":
        return Precision()
    plugin = _CpuMixedPrecision if device.type == "cpu" else MixedPrecision
    return plugin("16-mixed" if precision == "fp16" else "bf16-mixed", device.type)


class _CpuMixedPrecision(MixedPrecision):
    @contextlib.contextmanager
    def forward_context(self) -> Generator[None, None, None]:
        with super().forward_context(), _SmallMapsInFloat32():
            yield


class _SmallMapsInFloat32(TorchFunctionMode):
    """Keeps convolutions of a map that is thinner than their kernel out of half precision.

    oneDNN's bfloat16 weight gradient can read uninitialised memory there (PyTorch 2.14, AVX-512),
    as in a U-Net whose bottleneck is two voxels deep.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _CONVOLUTIONS and len(args) > 1:
            sides = zip(args[0].shape[::-1], args[1].shape[:1:-1], strict=False)
            if any(side < kernel_side for side, kernel_side in sides):
                with torch.autocast("cpu", enabled=False):
                    widened = (each.float() if torch.is_tensor(each) else each for each in args)
                    return func(*widened, **kwargs)
        return func(*args, **kwargs)
