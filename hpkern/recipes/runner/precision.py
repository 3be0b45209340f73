"""Mixed precision."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_CONVOLUTIONS = {torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d}


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextlib.contextmanager
def autocast(precision: str, device: torch.device) -> Iterator[None]:
    """Compute in "fp32", "bf16" or "fp16"."""
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    mixed = precision != "fp32"
    needs_workaround = mixed and device.type == "cpu"
    workaround = _SmallMapsInFloat32() if needs_workaround else contextlib.nullcontext()
    with torch.autocast(device.type, dtype, enabled=mixed), workaround:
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
