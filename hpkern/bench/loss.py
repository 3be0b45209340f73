"""The Dice + cross-entropy loss, forward + backward, beside the same loss in plain PyTorch."""

import functools
import math
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern import reference
from hpkern.bench.harness import Comparison, Contender, on_each_backend, require_close
from hpkern.check.norm import features
from hpkern.nn.loss import DiceCELoss
from hpkern.ops.loss.primitives import KERNELS

Loss = Callable[[Tensor, Tensor], Tensor]


def plain_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The default loss as it is usually written, with a softmax volume and a one-hot volume."""
    p, voxels = logits.softmax(1), tuple(range(2, logits.ndim))
    y = torch.zeros_like(p).scatter_(1, labels, 1)
    dice = (2 * (p * y).sum(voxels) + 1e-5) / (p.sum(voxels) + y.sum(voxels) + 1e-5)
    return 1 - dice.mean() + F.cross_entropy(logits, labels[:, 0])


def comparison(
    shape: tuple[int, ...],
    dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
    device: str = "cpu",
    peers: Mapping[str, Loss] | None = None,
) -> Comparison:
    """`shape` is that of the logits. `peers` are other libraries' losses, by name."""
    loss = DiceCELoss()

    def make_inputs() -> list[Tensor]:
        logits = features(*shape, dtype=dtype, channels_last=channels_last).detach().to(device)
        labels = torch.randint(shape[1], (shape[0], 1, *shape[2:]), device=device)
        return [logits.requires_grad_(), labels]

    @torch.no_grad()
    def check(logits: Tensor, labels: Tensor) -> None:
        require_close(loss(logits, labels), reference.dice_ce_loss(logits, labels), 1e-5)

    others = {"plain PyTorch": plain_loss, "compiled": torch.compile(plain_loss, dynamic=False)}
    others.update(peers or {})
    least_bytes = 3 * math.prod(shape) * dtype.itemsize
    name = f"Dice + cross-entropy: {'×'.join(map(str, shape))}, {str(dtype).removeprefix('torch.')}"
    ours = functools.partial(_gradient, loss)
    return Comparison(
        name + (", channels-last" if channels_last else ""),
        make_inputs,
        check,
        [
            *on_each_backend(KERNELS, "DiceCELoss", ours, device, least_bytes),
            *(Contender(key, functools.partial(_gradient, each)) for key, each in others.items()),
        ],
    )


def _gradient(loss: Loss, logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    is_half = logits.dtype.itemsize == 2
    with torch.autocast(logits.device.type, logits.dtype if is_half else None, enabled=is_half):
        value = loss(logits, labels)
    return torch.autograd.grad(value, logits)
