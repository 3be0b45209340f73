"""Macenko et al. 2009: the stains are the extreme directions of an image's optical densities."""

import numpy as np
from torch import Tensor

from hpkern.stain.levels import affine, moments, order_statistics
from hpkern.stain.separation import SeparatingNormalizer, directions, main_plane, tail_ranks

_MIN_DENSITY = 0.15


class Macenko(SeparatingNormalizer):
    """Replace an image's two stains with the template's, in colour and in strength.

    With densities −ln((v + 1) / 240), the stains are the 1st and 99th percentile directions in the
    main plane of the pixels that reach 0.15 in all channels. Each stain's amount is scaled so that
    its 99th percentile is the template's. The fused colour kernel applies the result. Glass is not
    changed, except for the small gaps in an image of ordinary tissue that is measured on its own.

    The template may be H&E or H-DAB. DAB gets the template's colour, and keeps its amount. `fit()`
    without a template takes the customary H&E stains. `template` and `source` have a row for each
    stain: its RGB density, then that percentile, which is 0 if the stain is absent.

    Args:
        max_gain: The most that a stain's amount is multiplied by.
    """

    measured_pixels = 512 * 512

    def find_stains(self, density: Tensor, is_tissue: Tensor) -> tuple[np.ndarray, np.ndarray]:
        stained = density.amin(1, keepdim=True).ge_(_MIN_DENSITY)
        count, mean, covariance = moments(density, stained)
        plane = main_plane(mean, covariance)

        # Tangents sort as angles do. The pixels that do not count are put at the mean's angle of 0,
        # where they move neither tail.
        along, across = affine(density, plane).split(1, 1)
        tangents = across.mul_(stained).div_(along.clamp_(min=1e-6))
        ranks = tail_ranks(count)
        ranks = np.stack([ranks, density.shape[2] - 1 - ranks], 1)
        angles = np.arctan(order_statistics(tangents, ranks[:, None])[:, 0])
        return directions(plane, angles), count
