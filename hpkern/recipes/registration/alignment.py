"""Bringing a pair close enough for the network, which only makes small, local changes.

An alignment is a 4×4 matrix from the fixed image's millimetres to the moving image's.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from nibabel import affines
from scipy import optimize
from scipy.spatial.transform import Rotation
from torch import Tensor

from hpkern.data.volumes import Volume

# docs/benchmarks.md has the real pairs that these two were chosen on.
LEAST_AGREEMENT = 0.12
LEAST_OVERLAP = 0.4

_COARSE_VOXELS, _FINE_VOXELS = 16**3, 40**3
_MOST_STEPS = 40
_TURNS_TRIED = 3
_TURN_MUST_GAIN = 0.1  # in agreement, to overrule the orientation in the headers
_THIN = 4  # voxels; too few to tell a tilt or a shift along that axis


class Alignment(NamedTuple):
    matrix: np.ndarray
    agreement: float
    """The correlation of the images' detail. In their outlines, any two blobs correlate."""
    overlap: float
    """The share of the fixed image's intensity that the moving image's field of view covers."""

    @property
    def is_convincing(self) -> bool:
        return self.agreement >= LEAST_AGREEMENT and self.overlap >= LEAST_OVERLAP


def assess(moving: Volume, fixed: Volume, matrix: np.ndarray) -> Alignment:
    return _Comparison(moving, fixed, _FINE_VOXELS).assess(matrix)


def find_alignment(moving: Volume, fixed: Volume, centred: np.ndarray) -> Alignment:
    """The best affine alignment of two images in [0, 1]: rigid on small copies, then in full.

    It starts from the headers, from `centred` and from the centres of mass. Since headers can be
    wrong about which way is up, the likeliest turns by right angles are tried as well.
    """
    coarse, fine = (_Comparison(moving, fixed, size) for size in (_COARSE_VOXELS, _FINE_VOXELS))
    turns = sorted(Rotation.create_group("O"), key=Rotation.magnitude)
    upright, *turned = (coarse.mass_on_mass(centred[:3, :3] @ each.as_matrix()) for each in turns)
    turned = sorted(turned, key=coarse.merit, reverse=True)[:_TURNS_TRIED]

    def best_from(starts: list[np.ndarray]) -> Alignment:
        rigid = max((coarse.refine(start, rigid=True) for start in starts), key=coarse.merit)
        return fine.assess(fine.refine(rigid, rigid=False))

    with _one_thread():
        best, other = best_from([np.eye(4), centred, upright]), best_from(turned)
    lead = other.agreement - best.agreement * (best.overlap >= LEAST_OVERLAP)
    return other if other.is_convincing and lead > _TURN_MUST_GAIN else best


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Between such small steps, torch's threads and those of SciPy's BLAS fight for cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class _Comparison:
    """Small copies of two images in [0, 1], which can be compared under any alignment."""

    def __init__(self, moving: Volume, fixed: Volume, voxels: int) -> None:
        extent = np.multiply(fixed.grid.shape, fixed.grid.spacing)
        size = (extent.prod() / voxels) ** (1 / 3)
        self.moving, self.fixed = _shrink(moving, size), _shrink(fixed, size)
        # Around this centre and in this unit, all twelve parameters move the image about as far.
        axes = fixed.affine[:3, :3] / fixed.grid.spacing * np.linalg.norm(extent) / 6
        self.frame = affines.from_matvec(axes, _centre_of_mass(self.fixed))
        indices = np.moveaxis(np.indices(self.fixed.grid.shape), 0, -1)
        points = affines.apply_affine(np.linalg.solve(self.frame, self.fixed.affine), indices)
        self.points = torch.tensor(points, dtype=torch.float32)
        is_thick = np.array(fixed.grid.shape) >= _THIN
        self.is_free = np.outer(is_thick, [*is_thick, True]).ravel()
        sizes = np.array(self.moving.grid.shape)
        to_unit = affines.from_matvec(np.diag(2 / sizes), 1 / sizes - 1)
        self.to_unit = to_unit @ np.linalg.inv(self.moving.affine)
        self.half_sizes = torch.tensor(sizes / 2, dtype=torch.float32)

    def mass_on_mass(self, rotation: np.ndarray) -> np.ndarray:
        shift = _centre_of_mass(self.moving) - rotation @ self.frame[:3, 3]
        return affines.from_matvec(rotation, shift)

    def merit(self, alignment: np.ndarray) -> tuple[bool, float]:
        """A sliver of overlap can correlate perfectly, so enough of it comes first."""
        seen, inside = self._seen(alignment, torch.eye(4))
        correlation = _correlation(seen, inside, self.fixed.values)
        return self._overlap(inside) >= LEAST_OVERLAP, float(correlation)

    def assess(self, alignment: np.ndarray) -> Alignment:
        seen, inside = self._seen(alignment, torch.eye(4))
        weight = _blur(inside) + 1e-6
        moving, fixed = (each - _blur(each * inside) / weight for each in (seen, self.fixed.values))
        return Alignment(
            alignment, float(_correlation(moving, inside, fixed)), self._overlap(inside)
        )

    def refine(self, alignment: np.ndarray, rigid: bool) -> np.ndarray:
        """The nearby alignment that correlates best."""

        def change(parameters: Tensor) -> Tensor:
            linear, shift = parameters.view(3, 4).split([3, 1], dim=1)
            linear = (linear - linear.T) / 2 if rigid else linear
            # An exponential can neither flatten nor mirror the image.
            return torch.linalg.matrix_exp(F.pad(torch.cat([linear, shift], 1), (0, 0, 0, 1)))

        def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
            with torch.enable_grad():
                parameters = torch.tensor(values, dtype=torch.float32, requires_grad=True)
                loss = -_correlation(*self._seen(alignment, change(parameters)), self.fixed.values)
                (gradient,) = torch.autograd.grad(loss, parameters)
            return loss.item(), gradient.double().numpy()

        reach = np.tile([1.5 if rigid else 0.4] * 3 + [1.0], 3) * self.is_free
        options = {"maxfun": _MOST_STEPS, "ftol": 1e-6}
        bounds = optimize.Bounds(-reach, reach)
        best = optimize.minimize(cost, np.zeros(12), jac=True, bounds=bounds, options=options).x
        return (
            alignment @ self.frame @ change(torch.tensor(best)).numpy() @ np.linalg.inv(self.frame)
        )

    def _overlap(self, inside: Tensor) -> float:
        return float((inside * self.fixed.values).sum() / self.fixed.values.sum())

    def _seen(self, alignment: np.ndarray, change: Tensor) -> tuple[Tensor, Tensor]:
        """The moving image at the fixed voxels, and how far each is inside its field of view."""
        mapping = change.new_tensor(self.to_unit @ alignment @ self.frame) @ change
        unit = self.points @ mapping[:3, :3].T + mapping[:3, 3]
        values = self.moving.values[None, None]
        seen = F.grid_sample(values, unit.flip(-1)[None], "bilinear", "border", False)[0, 0]
        x, y, z = ((1 - unit.abs()) * self.half_sizes + 0.5).clamp(0, 1).unbind(-1)
        return seen, x * y * z


def _centre_of_mass(image: Volume) -> np.ndarray:
    profiles = (image.values.sum(others).numpy() for others in ((1, 2), (0, 2), (0, 1)))
    index = [np.average(np.arange(len(each)), weights=each) for each in profiles]
    return affines.apply_affine(image.affine, index)


def _shrink(image: Volume, size: float) -> Volume:
    """Average over boxes of about `size` millimetres."""
    grid = image.grid
    factors = [
        min(n, max(1, round(size / mm))) for n, mm in zip(grid.shape, grid.spacing, strict=True)
    ]
    values = F.avg_pool3d(image.values[None].cpu(), factors, ceil_mode=True)[0]
    scaling = affines.from_matvec(np.diag(factors).astype(float), (np.array(factors) - 1) / 2)
    return Volume(values, image.affine @ scaling)


def _blur(values: Tensor) -> Tensor:
    return F.avg_pool3d(F.pad(values, [2] * 6)[None], 5, stride=1)[0]


def _correlation(moving: Tensor, weight: Tensor, fixed: Tensor) -> Tensor:
    total = weight.sum() + 1e-6
    moving, fixed = (each - (weight * each).sum() / total for each in (moving, fixed))
    spread = (weight * moving**2).sum() * (weight * fixed**2).sum()
    return (weight * moving * fixed).sum() / (spread + 1e-6).sqrt()
