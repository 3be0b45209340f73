"""The operations as functions. `hpkern.reference` has the same ones in plain PyTorch."""

from hpkern.ops.bpca.functional import bpca_pool2d, bpca_pool3d, bpca_unpool2d, bpca_unpool3d
from hpkern.ops.cam.functional import cam, cam_overlay
from hpkern.ops.color.functional import combine_stains, hed_jitter, hsv_jitter, separate_stains
from hpkern.ops.conv.functional import conv2d, conv3d
from hpkern.ops.loss.functional import dice_ce_loss
from hpkern.ops.norm.functional import group_norm_act
from hpkern.ops.resize.functional import resize_argmax, resize_argmax_slabs
from hpkern.ops.spatial.functional import (
    compose_fields,
    gaussian_smooth,
    integrate_velocity,
    local_ncc,
    mutual_information,
    warp,
)

__all__ = [
    "bpca_pool2d",
    "bpca_pool3d",
    "bpca_unpool2d",
    "bpca_unpool3d",
    "cam",
    "cam_overlay",
    "combine_stains",
    "compose_fields",
    "conv2d",
    "conv3d",
    "dice_ce_loss",
    "gaussian_smooth",
    "group_norm_act",
    "hed_jitter",
    "hsv_jitter",
    "integrate_velocity",
    "local_ncc",
    "mutual_information",
    "resize_argmax",
    "resize_argmax_slabs",
    "separate_stains",
    "warp",
]
