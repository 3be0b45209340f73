"""The networks that `hpkern bench unet` knows by name, and finding a user's own."""

import functools
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

_CLASSES = 14


class Network(NamedTuple):
    name: str
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]


def _monai(name: str, **options: Any) -> nn.Module:
    from monai.networks import nets

    return getattr(nets, name)(
        **{"spatial_dims": 3, "in_channels": 1, "out_channels": _CLASSES} | options
    )


def _nnunet(name: str) -> nn.Module:
    """Four stages, with the layers that nnU-Net's planner chooses."""
    from dynamic_network_architectures.architectures import unet

    stages = 1, 4, (32, 64, 128, 256), nn.Conv3d, 3, (1, 2, 2, 2), 2, _CLASSES, 2
    return getattr(unet, name)(
        *stages,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
    )


def _cubes(side: int) -> tuple[int, ...]:
    return 2, 1, side, side, side


_from_monai = functools.partial(functools.partial, _monai)

NETWORKS = {
    network.name.lower(): network
    for network in (
        Network("BasicUNet", _from_monai("BasicUNet"), _cubes(64)),
        Network(
            "BasicUNet-16", _from_monai("BasicUNet", features=(16, 16, 32, 64, 128, 16)), _cubes(64)
        ),
        Network("BasicUNet-2D", _from_monai("BasicUNet", spatial_dims=2), (8, 1, 192, 192)),
        Network(
            "DynUNet",
            _from_monai(
                "DynUNet", kernel_size=[3] * 4, strides=[1, 2, 2, 2], upsample_kernel_size=[2] * 3
            ),
            _cubes(48),
        ),
        Network("PlainConvUNet", functools.partial(_nnunet, "PlainConvUNet"), _cubes(48)),
        Network(
            "ResidualEncoderUNet", functools.partial(_nnunet, "ResidualEncoderUNet"), _cubes(48)
        ),
        Network("SegResNet", _from_monai("SegResNet", init_filters=16), _cubes(64)),
        Network("SwinUNETR", _from_monai("SwinUNETR"), (1, 1, 64, 64, 64)),
        Network(
            "UNet",
            _from_monai("UNet", channels=(16, 32, 64, 128, 256), strides=(2,) * 4, num_res_units=2),
            _cubes(96),
        ),
        Network("VNet", _from_monai("VNet"), _cubes(32)),
    )
}


def find(name: str, shape: tuple[int, ...] | None) -> Network:
    """A network by its name, or from `package.module:function`, which must return it."""
    if name.lower() in NETWORKS:
        network = NETWORKS[name.lower()]
        return network._replace(shape=shape or network.shape)
    if ":" not in name:
        known = ", ".join(network.name for network in NETWORKS.values())
        raise ValueError(
            f"the network must be package.module:function or one of {known}; got {name!r}"
        )
    if shape is None:
        raise ValueError(f"pass the shape of {name}'s input, such as --shape 2x1x64x64x64")
    sys.path.append(str(Path.cwd()))  # A command, unlike `python`, does not look there by itself.
    try:
        return Network(name, pkgutil.resolve_name(name), shape)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot find {name}: {error}") from error
