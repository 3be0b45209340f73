"""The CAM operation's stages as the explainer needs them, for signals as well as images.

A signal is an image of one row. The reference resizes it, since a long row would overflow the
kernels' 32-bit coordinates.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern import reference
from hpkern.explain.margins import Margins
from hpkern.ops.cam.functional import cam, cam_overlay


def weighted_sum(features: Tensor, weights: Tensor) -> Tensor:
    """One class's raw map (N, 1, *positions), from weights (N, C) or (N, C, *positions)."""
    if features.dim() == 3:
        per_row = weights[:, :, None] if weights.dim() == 3 else weights
        return weighted_sum(features[:, :, None], per_row)[:, :, 0]
    return cam(features, weights[:, None], relu=False, normalize=False)


def normalized(raw: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Maps (N, K, *size) from 0 to 1, and which of them are blank."""
    features, one = raw.flatten(0, 1)[:, None], raw.new_ones(1, 1)
    if raw.dim() == 3:
        maps, blank = reference.cam(features[:, :, None], one, (1, *size), return_blank=True)
    else:
        maps, blank = cam(features, one, size, return_blank=True)
    return maps.view(*raw.shape[:2], *size), blank.view(raw.shape[:2])


def over_input(raw: Tensor, size: Sequence[int], margins: Margins) -> Tensor:
    """Maps that span an input of this size exactly: 0 in a cropped margin, and without padding."""
    if not margins:
        return raw
    covered = [length - sum(ends) for length, ends in zip(size, margins, strict=True)]
    return F.pad(normalized(raw, covered)[0], [end for ends in margins[::-1] for end in ends])


def overlays(images: Tensor, raw: Tensor, colormap: str, alpha: float) -> Tensor:
    """RGB uint8 (N, K, 3, *size), from images (N, C, *size) of any type."""
    images = _as_bytes(images if images.shape[1] == 3 else images[:, :1])
    one = raw.new_ones(1, 1)

    def overlay(features: Tensor) -> Tensor:
        if raw.dim() > 3:
            return cam_overlay(images, features, one, colormap, alpha)
        rows = images[:, :, None], features[:, :, None]
        return reference.cam_overlay(*rows, one, colormap, alpha)[:, :, :, 0]

    # One class at a time: selecting it with weights of zero would spread another's NaN.
    return torch.cat([overlay(each) for each in raw.split(1, 1)], 1)


def _as_bytes(images: Tensor) -> Tensor:
    if images.dtype == torch.uint8:
        return images
    values = images.float().flatten(1)
    finite = values.isfinite()
    low = values.where(finite, torch.inf).amin(1, keepdim=True)
    high = values.where(finite, -torch.inf).amax(1, keepdim=True)
    levels = (255 * ((values - low) / (high - low))).nan_to_num(0).clamp(0, 255).round()
    return levels.to(torch.uint8).reshape(images.shape)
