"""The networks that people use, at tiny sizes."""

import pytest
import timm
import torch
from dynamic_network_architectures.architectures import unet as nnunet
from monai.networks import nets
from torch import nn

from hpkern.bench.meters import saved_bytes
from hpkern.check.case import error
from tests.nn.acceleration.networks import output_and_gradients, with_accelerated_copy


def nnunet_network(kind):
    kernels, strides = [(1, 3, 3), 3, 3], [1, (1, 2, 2), 2]
    norm = {"norm_op": nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}}
    nonlin = {"nonlin": nn.LeakyReLU, "nonlin_kwargs": {"inplace": True}}
    return kind(1, 3, [8, 16, 32], nn.Conv3d, kernels, strides, 2, 3, 2, True, **norm, **nonlin)


VOLUME = (1, 1, 16, 16, 16)
# Each with its input, and the most that it may save for backward, as a share of what it did.
NETWORKS = {
    "BasicUNet": (lambda: nets.BasicUNet(3, 1, 3, (4, 4, 8, 8, 8, 4)), (1, 1, 32, 16, 16), 0.5),
    "BasicUNet, odd": (lambda: nets.BasicUNet(2, 1, 3, (4, 4, 8, 8, 8, 4)), (2, 1, 37, 50), 0.8),
    "UNet": (lambda: nets.UNet(3, 1, 3, (4, 8, 8), (2, 2), num_res_units=2), VOLUME, 0.8),
    "DynUNet": (lambda: nets.DynUNet(3, 1, 3, [3] * 3, [1, 2, 2], [2, 2], [4, 8, 8]), VOLUME, 0.5),
    "SegResNet": (
        lambda: nets.SegResNet(3, 8, 1, 3, blocks_down=(1, 1), blocks_up=(1,)),
        VOLUME,
        0.6,
    ),
    "PlainConvUNet": (lambda: nnunet_network(nnunet.PlainConvUNet), VOLUME, 0.5),
    "ResidualEncoderUNet": (lambda: nnunet_network(nnunet.ResidualEncoderUNet), VOLUME, 0.8),
    "resnet10t": (lambda: timm.create_model("resnet10t"), (4, 3, 48, 48), 1),
    "VNet": (lambda: nets.VNet(2, 1, 3).eval(), (1, 1, 32, 32), 1),
    "SwinUNETR": (lambda: nets.SwinUNETR(1, 3, feature_size=12, spatial_dims=2), (1, 1, 64, 64), 1),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", NETWORKS)
def test_same_results_in_less_memory(name):
    make, shape, share = NETWORKS[name]
    (stock, fast), x = with_accelerated_copy(make()), torch.randn(shape)
    assert saved_bytes(lambda: fast(x)) <= share * saved_bytes(lambda: stock(x))
    results = []
    for model, each in (fast, x), (stock, x):
        torch.manual_seed(0)  # VNet drops out even in eval mode.
        results.append(output_and_gradients(model, each))
    (y, gradients), (expected_y, expected_gradients) = results
    assert y.stride() == expected_y.stride() and error(y, expected_y) < 1e-4
    torch.manual_seed(0)
    with torch.no_grad():
        assert error(fast(x), expected_y) < 1e-4
    # Where rounding moves a value across a ReLU's kink, its share of the gradient changes.
    assert error(gradients, expected_gradients) < 1e-2
