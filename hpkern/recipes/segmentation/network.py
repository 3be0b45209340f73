"""MONAI's BasicUNet with a choice of pooling, and labelling a whole volume with it."""

import math
from collections.abc import Sequence

import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import BasicUNet
from torch import Tensor, nn

from hpkern.nn.swap import swap_pooling

PATCH_STEP, MIN_PATCH = 16, 32  # after four poolings, a norm still needs more than one voxel
_BATCH_VOXELS = 2**18


def unet(classes: int, width: int, norm: str, pool: str) -> nn.Module:
    """`pool` is max, avg, bpca or bpca-running. A seed gives all four the same initial weights."""
    features = [width * factor for factor in (1, 1, 2, 4, 8, 1)]
    options = {"num_groups": math.gcd(width, 4)} if norm == "group" else {"affine": True}
    network = BasicUNet(3, 1, classes, features, norm=(norm, options))
    if pool == "avg":
        for level in (network.down_1, network.down_2, network.down_3, network.down_4):
            level.max_pooling = nn.AvgPool3d(2)
    elif pool != "max":
        running = pool == "bpca-running"
        swap_pooling(network, track_running_stats=running, sync=running)
    return network.to(memory_format=torch.channels_last_3d)


def class_scores(network: nn.Module, image: Tensor, patch: Sequence[int]) -> Tensor:
    """(K, D, H, W) logits of a (D, H, W) image from overlapping windows, on the image's device."""
    logits = sliding_window_inference(
        image[None, None],
        patch,
        sw_batch_size=max(1, _BATCH_VOXELS // math.prod(patch)),
        predictor=lambda windows: network(windows).float(),
        mode="gaussian",
        sw_device=next(network.parameters()).device,
    )
    assert isinstance(logits, Tensor)
    return logits[0]
