"""The groups' last steps: brightness, contrast, noise and blur."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hpkern._runtime import eager
from hpkern._runtime.eager import is_traced
from hpkern._runtime.memory import with_huge_pages
from hpkern.ops.color.cpu_only import has_cpu_kernel
from hpkern.stain.geometry import uniform

_BLUR_RADIUS = 3  # 3σ at the strongest


def degrade(x: Tensor, out: Tensor, relight: bool) -> None:
    """Fill `out` from colours, which may be overwritten. `relight` adds the first two steps."""
    count, device = x.shape[0], x.device
    brightness = uniform(count, 0.65, 1.35, device) if relight else None
    contrast = uniform(count, 0.5, 1.5, device) if relight else None
    noise, sigma = uniform(count, 0, 0.1, device), uniform(count, 0.1, 1, device)
    if has_cpu_kernel(x) and has_cpu_kernel(out):
        draws = brightness, contrast, noise, sigma, _seeds(count)
        eager.kernels("cpu", "augment").degrade(x.contiguous(), with_huge_pages(out), *draws)
        return
    if brightness is not None and contrast is not None:
        x = change_contrast(x.mul_(brightness).clamp_(0, 1), contrast)
    x = blur(x.addcmul_(normal_like(x), noise).clamp_(0, 1), sigma).clamp_(0, 1)
    x = x.mul_(255).round_() if out.dtype == torch.uint8 else x
    for channel in range(3):  # twice as fast as at once, if the result is interleaved
        out[:, channel] = x[:, channel]


def normal_like(x: Tensor) -> Tensor:
    """On the CPU it is the kernel's noise, which takes a tenth of the time of torch's."""
    if not x.is_cpu or is_traced():
        return torch.randn_like(x)
    noise = torch.empty(x.shape, dtype=torch.float32, device="cpu")
    eager.kernels("cpu", "augment").normal(noise, _seeds(len(x)))
    return noise


def _seeds(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.int64, device="cpu").random_()


def change_contrast(x: Tensor, factor: Tensor) -> Tensor:
    """About each image's mean Rec. 601 luma, in place."""
    red, green, blue = x.mean((2, 3), keepdim=True).split(1, dim=1)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    return x.mul_(factor).add_(luma * (1 - factor)).clamp_(0, 1)


def blur(x: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian of its own for each image, which torchvision's blur cannot do."""
    offsets = torch.arange(-_BLUR_RADIUS, _BLUR_RADIUS + 1, device=x.device)
    weights = (offsets.square() * (-0.5 / sigma**2)).clamp_(min=-25).softmax(-1).split(1, dim=-1)
    size = x.shape
    x = F.pad(x, [_BLUR_RADIUS] * 4, mode="replicate")
    for axis in (2, 3):
        total = x.narrow(axis, 0, size[axis]) * weights[0]
        for shift in range(1, len(weights)):
            total.addcmul_(x.narrow(axis, shift, size[axis]), weights[shift])
        x = total
    return x
