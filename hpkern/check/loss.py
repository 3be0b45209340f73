"""The loss's cases: few and many classes, each layout and element type, and each option."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpkern import functional as HF
from hpkern.check.case import Case
from hpkern.check.norm import features
from hpkern.ops.loss.primitives import KERNELS

# Of the loss, which is float32 for the half types too, and of the gradient, which is rounded once.
TOLERANCES = {
    torch.float64: (1e-13, 1e-12),
    torch.float32: (1e-6, 2e-6),
    torch.float16: (1e-6, 2**-11),
    torch.bfloat16: (1e-6, 2**-8),
}


def _scaled_loss(logits: Tensor, labels: Tensor, **options: Any) -> Tensor:
    """Scaled as in mixed-precision training, so that float16 can hold the gradient."""
    return HF.dice_ce_loss(logits, labels, **options) * 1024


def _case(
    name: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    label_dtype: torch.dtype,
    channels_last: bool,
    tuned: bool = False,
    **options: Any,
) -> Case:
    def make_inputs() -> list[Tensor]:
        labels = torch.randint(max(shape[1], 2), (shape[0], 1, *shape[2:]))
        if "ignore_index" in options:
            labels[torch.rand(labels.shape) < 0.2] = options["ignore_index"]
        return [features(*shape, dtype=dtype, channels_last=channels_last), labels.to(label_dtype)]

    name = f"loss/{name} {str(dtype).removeprefix('torch.')}"
    if channels_last:
        name += " channels-last"
    function = partial(_scaled_loss, **options)
    return Case(name, make_inputs, function, *TOLERANCES[dtype], tuned, kernels=KERNELS)


_NNUNET: dict[str, Any] = {"include_background": False, "batch": True, "ignore_index": -1}
_SQUARED: dict[str, Any] = {"squared_pred": True, "jaccard": True, "ignore_index": 255}

CASES = [
    case
    for last in (False, True)
    for case in (
        _case("3 classes", (2, 3, 4, 8, 16), torch.float32, torch.int64, last, tuned=True),
        _case("14, batch", (2, 14, 16, 16), torch.bfloat16, torch.int16, last, True, **_NNUNET),
        _case("118 classes", (1, 118, 3, 5, 7), torch.float16, torch.float32, last),
        _case("squared Jaccard", (2, 9, 37), torch.float64, torch.uint8, last, **_SQUARED),
        _case("several chunks", (1, 17, 43, 59), torch.float32, torch.int32, last),
    )
] + [_case("one logit", (2, 1, 9, 11), torch.float32, torch.bool, False)]
