"""Values on a grid, and smaller copies of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from hpkern.ops.spatial.checks import MAX_SIGMA, Padding
from hpkern.ops.spatial.functional import gaussian_smooth, warp

_BLUR = 0.4  # the σ before shrinking, in the new voxels


class Placed(Protocol):
    """An `Image`, or anything like it, such as what `hpkern.data.volumes.read_volume` returns."""

    @property
    def values(self) -> Tensor: ...
    @property
    def affine(self) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Image:
    """Values of shape (D, H, W) or (C, D, H, W), and the 4×4 affine from indices to millimetres."""

    values: Tensor
    affine: np.ndarray = field(default_factory=lambda: np.eye(4))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape[-3:])

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def extent(self) -> np.ndarray:
        return self.spacing * self.shape

    @property
    def centre(self) -> np.ndarray:
        return self.affine[:3] @ [*np.subtract(self.shape, 1) / 2, 1]

    @property
    def batch(self) -> Tensor:
        """The values as (1, C, D, H, W)."""
        return self.values.reshape(1, -1, *self.shape)

    def with_values(self, values: Tensor) -> "Image":
        return Image(values, self.affine)

    def cropped(self, first: Sequence[int], end: Sequence[int]) -> "Image":
        d, h, w = map(slice, first, end)
        return Image(
            self.values[..., d, h, w].contiguous(), self.affine @ homogeneous(np.eye(3), first)
        )

    def resampled(
        self, shape: Sequence[int], affine: np.ndarray, padding: Padding = "border"
    ) -> "Image":
        """The values as seen on another grid, interpolated linearly."""
        values = warp(self.batch, None, padding, affine=self.indices_of(affine), size=shape)
        return Image(values.view(*self.values.shape[:-3], *shape), affine)

    def indices_of(self, affine: np.ndarray) -> Tensor:
        """The map, or stack of maps, from another grid's indices to this image's."""
        mapping = np.linalg.solve(self.affine, affine)
        return torch.tensor(mapping, dtype=torch.float32, device=self.values.device)

    def regridded(self, size: float) -> tuple[list[int], np.ndarray]:
        """Its field of view in voxels of about `size` mm, none smaller: a shape and an affine."""
        shape = np.rint(self.extent / size).clip(1, self.shape).astype(int)
        factors = self.shape / shape
        return shape.tolist(), self.affine @ homogeneous(np.diag(factors), (factors - 1) / 2)

    def shrunk(self, size: float) -> "Image":
        """Blurred, and resampled to that grid."""
        shape, affine = self.regridded(size)
        if tuple(shape) == self.shape:
            return self
        sigma = _BLUR * np.sqrt(np.divide(self.shape, shape) ** 2 - 1)
        smooth = gaussian_smooth(self.batch, sigma.clip(max=MAX_SIGMA))
        return self.with_values(smooth.view_as(self.values)).resampled(shape, affine)


def voxel_size_for(image: Image, voxels: float) -> float:
    """The size in mm at which `shrunk` leaves about so many voxels, or else the smallest side."""
    sizes = np.geomspace(image.spacing.min(), image.extent.max(), 200)
    counts = (image.extent / sizes[:, None]).clip(1, image.shape).prod(1)
    return float(sizes[np.argmax(counts <= voxels)])


def homogeneous(linear: np.ndarray, shift: Sequence[float] | np.ndarray = (0, 0, 0)) -> np.ndarray:
    """The 4×4 matrix of x ↦ linear · x + shift."""
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = linear, shift
    return matrix


def nonzero_box(mask: Tensor, margin: Sequence[int] | np.ndarray) -> tuple[list[int], list[int]]:
    """The first and the end index of the box around a (D, H, W) mask; of all, if it is empty."""
    rows, columns = mask.amax(2), mask.amax((0, 1))
    first, end = [], []
    for profile, extra in zip((rows.amax(1), rows.amax(0), columns), margin, strict=True):
        found = profile.nonzero()[:, 0].tolist() or [0, len(profile) - 1]
        first.append(max(found[0] - int(extra), 0))
        end.append(min(found[-1] + 1 + int(extra), len(profile)))
    return first, end


def as_image(given: Placed | Tensor, name: str) -> Image:
    """A bare tensor has voxels of 1 mm."""
    image = Image(given) if isinstance(given, Tensor) else Image(given.values, given.affine)
    values, affine = torch.as_tensor(image.values), np.asarray(image.affine, np.float64)
    if values.dim() != 3 or not values.numel():
        raise ValueError(f"{name} must have the shape (D, H, W), got {tuple(values.shape)}")
    check_affine(affine, f"the affine of {name}")
    return Image(values.detach(), affine)


def check_affine(affine: np.ndarray, name: str) -> None:
    is_usable = np.shape(affine) == (4, 4) and np.isfinite(affine).all()
    if not is_usable or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise ValueError(f"{name} does not place voxels in 3D space: {affine}")
