"""The U-Net inside the network normaliser."""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval

LEVELS = 5
STRIDE = 2**LEVELS  # Shifting the input by a multiple of this shifts the output alike.
REACH = 2 * STRIDE  # A block of whole strides depends on no input further outside it than this.

_SLOPE = 0.2


class UNet(nn.Module):
    """Five strided convolutions down and five nearest upsamplings with a convolution up.

    Maps (N, 3, H, W) in [−1, 1] to the same, for any H and W. Borders repeat their last pixel:
    zeros would leave a frame on each tile, and make small training patches unlike large images.

    Args:
        width: The channels of the first level, which double with each further one.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        channels = [3, *(width * 2**level for level in range(LEVELS))]
        steps = list(itertools.pairwise(channels))
        self.down = nn.ModuleList(
            nn.Sequential(_convolution(fine, coarse, stride=2), *_activation(coarse))
            for fine, coarse in steps
        )
        self.up = nn.ModuleList(
            UpConvolution(coarse, fine, bias=fine == 3) for fine, coarse in reversed(steps)
        )
        self.after = nn.ModuleList(nn.Sequential(*_activation(n)) for n in channels[-2:0:-1])
        self.after.append(nn.Tanh())
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(pad(x).contiguous(memory_format=torch.channels_last))
            x = down(skips[-1])
        for up, after in zip(self.up, self.after, strict=True):
            x = after(up(x, skips.pop()))
        return x

    def frozen(self, device: torch.device) -> "UNet":
        """A float32 copy for inference, with the batch norms folded in. Its output is in [0, 1]."""
        unet: Any = copy.deepcopy(self).to(device, torch.float32).requires_grad_(False).eval()
        for down in unet.down:
            down[0] = fuse_conv_bn_eval(down[0], down.pop(1))
        for up, after in zip(unet.up[:-1], unet.after, strict=False):
            norm = after.pop(0)
            up.coarse, up.skip = (fuse_conv_bn_eval(each, norm) for each in (up.coarse, up.skip))
        # (tanh(x) + 1) / 2 = sigmoid(2x)
        for parameter in unet.up[-1].parameters():
            parameter *= 2
        unet.after[-1] = nn.Sigmoid()
        for up in unet.up:
            up.frozen_kernel = up.kernel()
        return unet


class UpConvolution(nn.Module):
    """A 3×3 convolution over the doubled coarse map and the skip connection.

    Nearest doubling followed by a 3×3 kernel is a transposed convolution whose 4×4 kernel holds
    that kernel's 2×2 sums. It takes 4/9 of the products and never stores the doubled map.
    """

    def __init__(self, coarse: int, fine: int, bias: bool) -> None:
        super().__init__()
        self.coarse = _convolution(coarse, fine)
        self.skip = _convolution(fine, fine, bias=bias)
        self.frozen_kernel: Tensor | None = None

    def kernel(self) -> Tensor:
        """The transposed convolution's. Only `skip` adds a bias."""
        weight = self.coarse.weight.transpose(0, 1).contiguous(memory_format=torch.channels_last)
        return F.avg_pool2d(weight, 2, stride=1, padding=1, divisor_override=1).flip(2, 3)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        """`skip` is padded already."""
        kernel = self.kernel() if self.frozen_kernel is None else self.frozen_kernel
        x = F.conv_transpose2d(pad(x), kernel, stride=2, padding=3)
        fine = self.skip(skip)
        return fine.add_(x[..., : fine.shape[2], : fine.shape[3]])


def pad(x: Tensor) -> Tensor:
    return F.pad(x, [1] * 4, mode="replicate")


def _convolution(inputs: int, outputs: int, stride: int = 1, bias: bool = False) -> nn.Conv2d:
    """For a padded input."""
    return nn.Conv2d(inputs, outputs, 3, stride, bias=bias)


def _activation(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.LeakyReLU(_SLOPE, inplace=True)]
