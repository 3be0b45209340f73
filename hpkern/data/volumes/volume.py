"""Values on a grid."""

from dataclasses import dataclass, field

import numpy as np
import torch
from nibabel import Nifti1Header
from torch import Tensor

from hpkern.data.volumes.grid import Grid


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

    @property
    def channels(self) -> Tensor:
        """The values as (C, D, H, W), also if there is one channel."""
        return self.values if self.values.ndim > 3 else self.values[None]

    def with_values(self, values: Tensor) -> "Volume":
        """Other values on the same grid."""
        return Volume(values, self.affine, self.header)

    to = with_values  # its first released name


def label_ids_in(labels: Volume) -> list[int]:
    """The ids that a label map holds, sorted and without the background's 0."""
    values = labels.values.flatten()
    ids = values.bincount().nonzero()[:, 0] if values.dtype == torch.uint8 else values.unique()
    return ids[ids != 0].tolist()
