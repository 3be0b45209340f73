"""The functions of `hpkern.functional` in plain PyTorch: what the kernels are checked against."""

import functools
from collections.abc import Callable
from typing import Any

from hpkern import functional
from hpkern.ops.cam.reference import cam as cam
from hpkern.ops.cam.reference import cam_overlay as cam_overlay
from hpkern.ops.color.reference import combine_stains as combine_stains
from hpkern.ops.color.reference import hed_jitter as hed_jitter
from hpkern.ops.color.reference import hsv_jitter as hsv_jitter
from hpkern.ops.color.reference import separate_stains as separate_stains


def _in_plain_pytorch(function: Callable[..., Any]) -> Callable[..., Any]:
    plain = functools.partial(function, backend="reference")
    plain.__doc__ = function.__doc__
    return plain


bpca_pool2d = _in_plain_pytorch(functional.bpca_pool2d)
"""See `hpkern.functional.bpca_pool2d`."""
bpca_pool3d = _in_plain_pytorch(functional.bpca_pool3d)
"""See `hpkern.functional.bpca_pool3d`."""
bpca_unpool2d = _in_plain_pytorch(functional.bpca_unpool2d)
"""See `hpkern.functional.bpca_unpool2d`."""
bpca_unpool3d = _in_plain_pytorch(functional.bpca_unpool3d)
"""See `hpkern.functional.bpca_unpool3d`."""
dice_ce_loss = _in_plain_pytorch(functional.dice_ce_loss)
"""See `hpkern.functional.dice_ce_loss`."""
group_norm_act = _in_plain_pytorch(functional.group_norm_act)
"""See `hpkern.functional.group_norm_act`."""
resize_argmax = _in_plain_pytorch(functional.resize_argmax)
"""See `hpkern.functional.resize_argmax`."""
resize_argmax_slabs = _in_plain_pytorch(functional.resize_argmax_slabs)
"""See `hpkern.functional.resize_argmax_slabs`."""
compose_fields = _in_plain_pytorch(functional.compose_fields)
"""See `hpkern.functional.compose_fields`."""
gaussian_smooth = _in_plain_pytorch(functional.gaussian_smooth)
"""See `hpkern.functional.gaussian_smooth`."""
integrate_velocity = _in_plain_pytorch(functional.integrate_velocity)
"""See `hpkern.functional.integrate_velocity`."""
local_ncc = _in_plain_pytorch(functional.local_ncc)
"""See `hpkern.functional.local_ncc`."""
mutual_information = _in_plain_pytorch(functional.mutual_information)
"""See `hpkern.functional.mutual_information`."""
warp = _in_plain_pytorch(functional.warp)
"""See `hpkern.functional.warp`."""
conv2d = _in_plain_pytorch(functional.conv2d)
"""See `hpkern.functional.conv2d`."""
conv3d = _in_plain_pytorch(functional.conv3d)
"""See `hpkern.functional.conv3d`."""
