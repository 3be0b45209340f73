"""One 3×3×3 or 3×3 convolution beside PyTorch's, which on a CPU is oneDNN."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from hpkern.bench.harness import Comparison, Contender, require_close
from hpkern.ops.conv.functional import conv2d, conv3d


def comparisons(shape: Sequence[int], outputs: int) -> Iterator[Comparison]:
    """The forward pass alone, and with both gradients."""
    is_3d = len(shape) == 5
    ours, theirs = (conv3d, torch.conv3d) if is_3d else (conv2d, torch.conv2d)
    layout = torch.channels_last_3d if is_3d else torch.channels_last

    def make_inputs() -> list[Tensor]:
        weight = torch.randn(outputs, shape[1], *[3] * (len(shape) - 2))
        return [torch.randn(*shape), weight, torch.randn(shape[0], outputs, *shape[2:])]

    def check(x: Tensor, weight: Tensor, _: Tensor) -> None:
        require_close(ours(x, weight, padding=1), theirs(x, weight, padding=1), 1e-5)

    def channels_last(*tensors: Tensor) -> list[Tensor]:
        return [each.contiguous(memory_format=layout) for each in tensors]

    for job, run in ("forward", _forward), ("forward + backward", _forward_and_backward):
        yield Comparison(
            f"convolution, {job}: {'×'.join(map(str, shape))} to {outputs} channels",
            make_inputs,
            check,
            [
                Contender(name + suffix, functools.partial(run, convolve), prepare=prepare)
                for name, convolve in (("hpkern", ours), ("PyTorch", theirs))
                for suffix, prepare in ((", channels-last", channels_last), ("", None))
            ],
        )


def _forward(convolve: Callable[..., Tensor], x: Tensor, weight: Tensor, _: Tensor) -> Tensor:
    return convolve(x, weight, padding=1)


def _forward_and_backward(
    convolve: Callable[..., Tensor], x: Tensor, weight: Tensor, grad: Tensor
) -> tuple[Tensor, ...]:
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    return torch.autograd.grad(convolve(*leaves, padding=1), leaves, grad)
