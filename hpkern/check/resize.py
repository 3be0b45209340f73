"""The cases of `resize_argmax`: each layout and element type, growing and shrinking, and slabs."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern import functional as HF
from hpkern.check.case import Case
from hpkern.ops.resize.primitives import KERNELS


def smooth_scores(*shape: int, blob: int = 8, channels_last: bool = False) -> Tensor:
    """(N, K, ...) scores whose best class changes about every `blob` voxels, as in an organ map."""
    coarse = torch.randn(*shape[:2], *(size // blob + 2 for size in shape[2:]))
    scores = F.interpolate(coarse, shape[2:], mode="bilinear" if len(shape) == 4 else "trilinear")
    return scores.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else scores


def _in_slabs(scores: Tensor, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    slabs = scores.split(3, 2)
    return torch.cat(list(HF.resize_argmax_slabs(slabs, scores.shape[2], size, dtype)), 1)


def _case(
    name: str,
    shape: tuple[int, ...],
    size: tuple[int, ...],
    dtype: torch.dtype,
    label_dtype: torch.dtype,
    channels_last: bool,
    tuned: bool = False,
) -> Case:
    def make_inputs() -> list[Tensor]:
        return [smooth_scores(*shape, channels_last=channels_last).to(dtype)]

    function = partial(
        _in_slabs if name == "slabs" else HF.resize_argmax, size=size, dtype=label_dtype
    )
    name = f"resize/{name} {str(dtype).removeprefix('torch.')}"
    if channels_last:
        name += " channels-last"
    return Case(name, make_inputs, function, 0, tuned=tuned, kernels=KERNELS)


CASES = [
    case
    for last in (False, True)
    for case in (
        _case("grow", (1, 3, 2, 3, 32), (3, 5, 47), torch.float32, torch.int64, last, tuned=True),
        _case("shrink", (2, 9, 7, 9, 41), (3, 4, 11), torch.float16, torch.uint8, last, tuned=True),
        _case("narrow, 19 classes", (1, 19, 5, 3), (11, 7), torch.bfloat16, torch.int16, last),
        _case("slabs", (2, 2, 5, 19), (7, 13), torch.float64, torch.int32, last),
    )
]
