"""Reinhard et al. 2001, in CIELAB and over tissue only."""

import numpy as np
import torch
from torch import Tensor

from hpkern.ops.color.functional import lab_affine, rgb_to_lab
from hpkern.stain.blocks import LARGE_BLOCK, map_blocks
from hpkern.stain.levels import affine, for_each_pixel, moments, sums, to_levels
from hpkern.stain.staining import Staining
from hpkern.stain.table import TableNormalizer
from hpkern.stain.tissue import Sample

# Subtracted before the moments are summed, so that float32 variances keep their digits.
_TYPICAL_LAB = np.array([50.0, 25, -15])

# Eosin's red density is under half its mean density, and haematoxylin's is over.
_WHITE, _RED_EXCESS = 240, np.array([[5 / 6], [-1 / 6], [-1 / 6]])
_MIN_RED_EXCESS, _MIN_NUCLEAR_SHARE = 0.03, 0.01
_EOSIN_PIXELS = 1024  # Enough to measure an image's eosin.


class Reinhard(TableNormalizer):
    """Match the mean and the standard deviation of the tissue's L*, a* and b* to the template's.

    Glass is neither measured nor changed. An image of eosin alone is matched to the template's
    eosin, which is its tissue with more red than the mean. `template` and `source` have four rows:
    the tissue's means and deviations, then the eosin's.

    Args:
        max_gain: The most that a deviation is multiplied by.
    """

    statistics_shape = (4, 3)
    measured_pixels = 96 * 96

    def measure(self, sample: Sample, staining: Staining) -> np.ndarray:
        levels, tissue = to_levels(sample.images), sample.tissue
        lab = rgb_to_lab(sample.images).flatten(2).float()
        lab -= for_each_pixel(_TYPICAL_LAB, lab)
        step = max(levels.shape[2] // _EOSIN_PIXELS, 1)
        few_levels, few_lab, few_tissue = (
            x[..., ::step].contiguous() for x in (levels, lab, tissue)
        )
        is_redder, lacks_nuclei = _find_eosin(few_levels, few_tissue)
        whole, eosin = _statistics(lab, tissue), _statistics(few_lab, is_redder)
        return np.concatenate([whole, np.where(lacks_nuclei[:, None, None], whole, eosin)], 1)

    def check_template(self, statistics: np.ndarray, staining: Staining) -> None:
        if statistics[1, 0] < 0.1:
            raise ValueError("the template is one flat colour, with no tissue structure to match")

    def match(self, images: Tensor, source: np.ndarray, template: np.ndarray) -> Tensor:
        source = np.broadcast_to(source, (len(images), *self.statistics_shape))
        all_eosin = (source[:, :2] == source[:, 2:]).all((1, 2), keepdims=True)
        target = np.where(all_eosin, template[2:], template[:2])
        gain = np.minimum(target[:, 1] / np.maximum(source[:, 1], 1e-6), self.max_gain)
        shift = target[:, 0] - gain * source[:, 0]
        gains, shifts = torch.from_numpy(np.array([gain, shift], np.float32))
        gamuts = self.staining.recoloured(self.has_dim_glass(images))

        def recolour(block: Tensor, part: slice) -> Tensor:
            return lab_affine(block, gains[part], shifts[part], gamuts[part])

        return map_blocks(recolour, images, LARGE_BLOCK)


def _statistics(lab: Tensor, weights: Tensor) -> np.ndarray:
    _, mean, covariance = moments(lab, weights)
    deviation = np.sqrt(covariance.diagonal(0, 1, 2).clip(0))
    return np.stack([mean + _TYPICAL_LAB, deviation], 1)


def _find_eosin(levels: Tensor, tissue: Tensor) -> tuple[Tensor, np.ndarray]:
    """The tissue with more red than its mean, and the images where hardly any has haematoxylin."""
    red = levels[:, :1]
    excess = affine((levels + 1).div_(_WHITE).log_(), -_RED_EXCESS)
    terms = torch.cat([tissue, red, excess.gt_(_MIN_RED_EXCESS)], 1).mul_(tissue)
    count, total_red, nuclear = sums(terms).T
    mean_red = for_each_pixel((total_red / count.clip(1))[:, None], red)
    return tissue * (red >= mean_red), nuclear < _MIN_NUCLEAR_SHARE * count
