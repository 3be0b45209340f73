"""`resize_argmax`, beside `interpolate` and `argmax` in their usual and their fastest forms."""

import math
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern import functional as HF
from hpkern.bench.harness import Comparison, Contender, on_each_backend
from hpkern.check.resize import smooth_scores
from hpkern.ops.resize.primitives import KERNELS

Resize = Callable[[Tensor, tuple[int, ...]], object]


def interpolate(scores: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(scores, size, mode="bilinear" if len(size) == 2 else "trilinear")


def comparison(
    shape: tuple[int, ...],
    size: tuple[int, ...],
    blob: int = 16,
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
    device: str = "cpu",
    peers: Mapping[str, Resize] | None = None,
) -> Comparison:
    """`shape` is that of the scores, and `blob` is as in `smooth_scores`: 1 gives noise."""

    def make_inputs() -> list[object]:
        scores = smooth_scores(*shape, blob=blob, channels_last=channels_last)
        return [scores.to(device, dtype), size]

    def check(scores: Tensor, size: tuple[int, ...]) -> None:
        resized = interpolate(scores.float(), size)
        chosen = resized.gather(1, HF.resize_argmax(scores, size).unsqueeze(1))
        if (shortfall := (resized.amax(1, keepdim=True) - chosen).max()) > 1e-3:
            raise AssertionError(f"a label's score is {shortfall:.1e} below the best")

    def to_channels_last(scores: Tensor, size: tuple[int, ...]) -> list[object]:
        return [scores.movedim(1, -1).contiguous().movedim(-1, 1), size]

    def usual(scores: Tensor, size: tuple[int, ...]) -> Tensor:
        return interpolate(scores, size).argmax(1)

    def with_max(scores: Tensor, size: tuple[int, ...]) -> Tensor:
        return interpolate(scores, size).max(1).indices

    least_bytes = math.prod(shape) * dtype.itemsize + shape[0] * math.prod(size) * 8
    name = f"{'×'.join(map(str, shape))} → {'×'.join(map(str, size))}, blobs of {blob}"
    name += f", {str(dtype).removeprefix('torch.')}" + (", channels-last" if channels_last else "")
    return Comparison(
        f"resize + argmax: {name}",
        make_inputs,
        check,
        [
            *on_each_backend(KERNELS, "resize_argmax", HF.resize_argmax, device, least_bytes),
            Contender("interpolate, argmax", usual),
            Contender("channels-last interpolate, max", with_max, prepare=to_channels_last),
            Contender("compiled", torch.compile(usual, dynamic=False)),
            *(Contender(key, each) for key, each in (peers or {}).items()),
        ],
    )
