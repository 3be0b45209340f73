"""The map that a registration finds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hpkern.ops.spatial.functional import warp
from hpkern.registration.fields import invert_field, resample_field, resample_vectors
from hpkern.registration.images import Image, Placed, as_image
from hpkern.registration.intensities import background


@dataclass(frozen=True, eq=False)
class Transform:
    """From a point x of the fixed image to its match in the moving one: matrix · (x + field(x)).

    Attributes:
        matrix: 4×4, in millimetres.
        field: (3, d, h, w) on a grid of its own, in that grid's voxels; or None. Beyond that grid
            its border repeats.
    """

    matrix: np.ndarray
    field: Image | None = None

    def inverse(self) -> "Transform":
        """From the moving image to the fixed one."""
        matrix = np.linalg.inv(self.matrix)
        if self.field is None:
            return Transform(matrix)
        inverse = invert_field(self.field)
        return Transform(matrix, Image(inverse.values, self.matrix @ inverse.affine))

    def warp(self, moving: Placed | Tensor, like: Placed | Tensor, labels: bool = False) -> Tensor:
        """An image, or with `labels` a label map, as seen on the grid of `like`.

        Where it has no data an image gets its `background`, and a label map 0.
        """
        source, target = as_image(moving, "the image"), as_image(like, "the grid's image")
        return warp(
            source.batch,
            self.field_on(target),
            0 if labels else background(source.values),
            affine=source.indices_of(self.matrix @ target.affine),
            size=target.shape,
            mode="nearest" if labels else "linear",
        )[0, 0]

    def field_on(self, grid: Image) -> Tensor | None:
        """The field on an image's grid and in its voxels, as (1, 3, D, H, W)."""
        if self.field is None:
            return None
        return resample_field(self.field, grid.shape, grid.affine).batch

    def between(self, fixed_space: np.ndarray, moving_space: np.ndarray) -> "Transform":
        """The same map in other coordinates, which these 4×4 matrices lead to."""
        field = self.field and Image(self.field.values, fixed_space @ self.field.affine)
        return Transform(moving_space @ self.matrix @ np.linalg.inv(fixed_space), field)

    def displacements(self, shape: Sequence[int], affine: np.ndarray) -> Tensor:
        """From each voxel of a grid to its match, in millimetres, as (3, *shape)."""
        if self.field is None:
            vectors = torch.zeros(3, *shape)
        else:
            to_millimetres = self.matrix @ self.field.affine
            vectors = resample_vectors(self.field, shape, affine, to_millimetres).values
        linear = (self.matrix @ affine - affine)[:3]
        d, h, w = (linear[:, axis, None] * np.arange(size) for axis, size in enumerate(shape))
        plane = h[:, :, None] + w[:, None, :] + linear[:, 3, None, None]
        vectors += vectors.new_tensor(plane[:, None])
        return vectors.add_(vectors.new_tensor(d[:, :, None, None]))
