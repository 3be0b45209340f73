"""Values on a grid."""

from dataclasses import dataclass, field

import numpy as np
import torch
from nibabel import Nifti1Header
from torch import Tensor

from hpkern.data.volumes.grid import Grid

_CLIPPED_PERCENT = 0.5


@dataclass(frozen=True, eq=False)
class Volume:
    """Values of shape (D, H, W) or (C, D, H, W), and the affine from indices to RAS millimetres.

    Images are floating point, and label maps are integers.
    """

    values: Tensor
    affine: np.ndarray
    header: Nifti1Header | None = field(default=None, repr=False)

    @property
    def grid(self) -> Grid:
        return Grid(tuple(self.values.shape[-3:]), self.affine, self.header)

    def with_values(self, values: Tensor) -> "Volume":
        """Other values on the same grid."""
        return Volume(values, self.affine, self.header)

    to = with_values  # its first released name


def label_ids_in(labels: Volume) -> list[int]:
    """The ids that a label map holds, sorted and without the background's 0."""
    values = labels.values.flatten()
    ids = values.bincount().nonzero()[:, 0] if values.dtype == torch.uint8 else values.unique()
    return ids[ids != 0].tolist()


def normalize(image: Volume) -> Volume:
    """Scale to [0, 1], clipping the darkest and the brightest 0.5%. A constant image becomes 0.

    The brightest are counted among the voxels above the dark level, so that the empty margin
    around a brain does not change its contrast.
    """
    values = image.values.float()
    flat = values.numpy(force=True).ravel("K")
    low = np.percentile(flat, _CLIPPED_PERCENT, method="lower")
    if low == flat.max():
        low = flat.min()
    foreground = flat[flat > low]
    if not foreground.size:
        return image.with_values(torch.zeros_like(values))
    high = np.percentile(foreground, 100 - _CLIPPED_PERCENT, method="higher", overwrite_input=True)
    return image.with_values((values - float(low)).div_(float(high - low)).clamp_(0, 1))
