"""The U-Net, with a choice of pooling.

It is MONAI's BasicUNet, layer for layer and name for name, so weights load in either direction.
It is written out because importing MONAI takes longer than labelling a small volume.
"""

import math
from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from hpkern.nn.acceleration.accelerate import accelerate
from hpkern.nn.swap import swap_pooling

PATCH_STEP, MIN_PATCH = 16, 32  # after four poolings, a norm still needs more than one voxel
_LEVELS = (1, 2, 3, 4)

Norm = Callable[[int], nn.Module]


class UNet(nn.Module):
    """The sides of its input must be multiples of `PATCH_STEP`."""

    def __init__(self, channels: int, classes: int, width: int, norm: Norm) -> None:
        super().__init__()
        widths = [width * factor for factor in (1, 1, 2, 4, 8)]
        self.conv_0 = _two_convolutions(channels, width, norm)
        for level in _LEVELS:
            convs = _two_convolutions(widths[level - 1], widths[level], norm)
            self.add_module(f"down_{level}", _named(max_pooling=nn.MaxPool3d(2), convs=convs))
        for level in reversed(_LEVELS):
            below, skip = widths[level], widths[level - 1]
            enlarged = below // 2 if level > 1 else below
            self.add_module(f"upcat_{level}", _UpAndJoin(below, enlarged, skip, norm))
        self.final_conv = nn.Conv3d(width, classes, 1)

    def features(self, x: Tensor) -> Tensor:
        """What `final_conv` turns into scores, voxel by voxel."""
        x, skips = self.conv_0(x), []
        for level in _LEVELS:
            skips.append(x)
            x = self.get_submodule(f"down_{level}")(x)
        for level in reversed(_LEVELS):
            x = self.get_submodule(f"upcat_{level}")(x, skips.pop())
        return x

    def forward(self, x: Tensor) -> Tensor:
        return self.final_conv(self.features(x))


def unet(
    classes: int, width: int, norm: str, pool: str, channels: int = 1, accelerated: bool = True
) -> UNet:
    """`pool` is max, avg, bpca or bpca-running. A seed gives all four the same initial weights."""
    norms: dict[str, Norm] = {
        "group": lambda size: nn.GroupNorm(math.gcd(width, 4), size),
        "instance": lambda size: nn.InstanceNorm3d(size, affine=True),
        "batch": nn.BatchNorm3d,
    }
    network = UNet(channels, classes, width, norms[norm])
    if pool == "avg":
        for level in _LEVELS:
            network.set_submodule(f"down_{level}.max_pooling", nn.AvgPool3d(2))
    elif pool != "max":
        running = pool == "bpca-running"
        swap_pooling(network, track_running_stats=running, sync=running)
    if accelerated:
        accelerate(network)
    else:  # the layout in which PyTorch's own layers are fastest
        network.to(memory_format=torch.channels_last_3d)
    return network


class _UpAndJoin(nn.Module):
    def __init__(self, below: int, enlarged: int, skip: int, norm: Norm) -> None:
        super().__init__()
        self.upsample = _named(deconv=nn.ConvTranspose3d(below, enlarged, 2, stride=2))
        self.convs = _two_convolutions(skip + enlarged, skip, norm)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.convs(torch.cat([skip, self.upsample(x)], 1))


def _two_convolutions(inputs: int, outputs: int, norm: Norm) -> nn.Sequential:
    def block(channels: int) -> nn.Sequential:
        conv = nn.Conv3d(channels, outputs, 3, padding=1)
        return _named(conv=conv, adn=_named(N=norm(outputs), A=nn.LeakyReLU(0.1, inplace=True)))

    return _named(conv_0=block(inputs), conv_1=block(outputs))


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))
