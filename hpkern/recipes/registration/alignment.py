"""Bringing a pair close enough for the network, which only makes small, local changes.

An alignment is a 4×4 matrix from the fixed image's millimetres to the moving image's.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from nibabel import affines
from torch import Tensor

from hpkern.data.volumes import Volume

# docs/benchmarks.md has the real pairs that these two were chosen on.
MIN_AGREEMENT = 0.12
MIN_OVERLAP = 0.4

_COARSE_VOXELS, _FINE_VOXELS = 16**3, 40**3
_MAX_STEPS = 40
_LONGEST_STEP, _SHORTEST_STEP = 0.3, 2e-3  # in radians, or shifts that move the image as far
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
        return self.agreement >= MIN_AGREEMENT and self.overlap >= MIN_OVERLAP


def assess(moving: Volume, fixed: Volume, matrix: np.ndarray) -> Alignment:
    return _Comparison(moving, fixed, _FINE_VOXELS).assess(matrix)


def find_alignment(moving: Volume, fixed: Volume, centred: np.ndarray) -> Alignment:
    """The best affine alignment of two images in [0, 1]: of their outlines, then of their detail.

    It starts from the headers, from `centred` and from the centres of mass. Since headers can be
    wrong about which way is up, the likeliest turns by right angles are tried as well.
    """
    outlines, fine = (_Comparison(moving, fixed, size) for size in (_COARSE_VOXELS, _FINE_VOXELS))
    upright, *turned = outlines.mass_on_mass(centred[:3, :3] @ _right_turns())
    likeliest = [turned[each] for each in outlines.ranking(np.stack(turned))[:_TURNS_TRIED]]
    rigid = outlines.refine(np.stack([*likeliest, np.eye(4), centred, upright]), rigid=True)
    order = outlines.ranking(rigid)
    is_turned = order < _TURNS_TRIED

    def finished(places: np.ndarray) -> Alignment:
        (matrix,) = fine.refine(outlines.refine(rigid[places[:1]]), by_detail=True)
        return fine.assess(matrix)

    best = finished(order[~is_turned])
    if best.is_convincing and not is_turned[0]:
        return best
    other = finished(order[is_turned])
    lead = other.agreement - best.agreement * (best.overlap >= MIN_OVERLAP)
    return other if other.is_convincing and lead > _TURN_MUST_GAIN else best


class _Comparison:
    """Small copies of two images, which can be compared under a stack of alignments at once."""

    def __init__(self, moving: Volume, fixed: Volume, voxels: int) -> None:
        self.is_thin = np.array(fixed.grid.shape) < _THIN
        size = (fixed.grid.extent.prod() / voxels) ** (1 / 3)
        moving, fixed = _shrink(moving, size), _shrink(fixed, size)
        self.moving, self.fixed, self.target = moving, fixed, fixed.values.flatten()
        grid = fixed.grid
        # Around this centre and in this unit, all twelve parameters move the image about as far.
        axes = fixed.affine[:3, :3] / grid.spacing * np.linalg.norm(grid.extent) / 6
        self.frame = affines.from_matvec(axes, _centre_of_mass(fixed))
        self.to_frame = self.target.new_tensor(np.linalg.solve(self.frame, fixed.affine))
        indices = torch.from_numpy(np.indices(grid.shape, np.float32)).flatten(1)
        self.points = self.to_frame @ F.pad(indices, (0, 0, 0, 1), value=1)
        sizes = np.array(moving.grid.shape)
        to_unit = affines.from_matvec(np.diag(2 / sizes), 1 / sizes - 1)
        self.to_unit = (to_unit @ np.linalg.inv(moving.affine))[2::-1]  # in grid_sample's order
        self.half_sizes = self.target.new_tensor(sizes[::-1, None] / 2)

    def mass_on_mass(self, rotations: np.ndarray) -> list[np.ndarray]:
        shifts = _centre_of_mass(self.moving) - rotations @ self.frame[:3, 3]
        return list(map(affines.from_matvec, rotations, shifts))

    def ranking(self, alignments: np.ndarray) -> np.ndarray:
        """Indices, best first. A sliver can correlate perfectly, so enough overlap comes first."""
        seen, inside = self._seen(alignments)
        enough = self._overlap(inside) >= MIN_OVERLAP
        return np.lexsort((-_correlation(seen, inside, self.target), ~enough))

    def assess(self, alignment: np.ndarray) -> Alignment:
        seen, inside = self._seen(alignment[None])
        moving, fixed = self._detail(torch.stack([seen, self.target[None]]), inside)
        agreement = _correlation(moving, inside, fixed)
        return Alignment(alignment, float(agreement), float(self._overlap(inside)))

    def refine(
        self, starts: np.ndarray, rigid: bool = False, by_detail: bool = False
    ) -> np.ndarray:
        """From each start, take Gauss-Newton steps for as long as they raise the correlation.

        What is seen is regressed on the fixed image, a constant, and the change in the fixed image
        under each motion. The last coefficients, over the first, say how far it has moved.
        """
        motions = _motions(self.is_thin, rigid)
        slopes = self.to_frame[:3, :3].inverse().T @ _slopes(self.fixed.values)
        changes = motions @ (slopes[:, None] * self.points).flatten(0, 1)
        if by_detail:
            changes = self._detail(changes, self.points[3:])
        terms = torch.cat([self.points[3:], changes])
        reach = torch.tensor([1.5 if rigid else 0.4] * 3 + [1.0]).repeat(3)

        def moved(which: Tensor, parameters: Tensor) -> np.ndarray:
            # An exponential can neither flatten nor mirror the image.
            change = F.pad(parameters.view(-1, 3, 4), (0, 0, 0, 1)).double().matrix_exp().numpy()
            return starts[which.numpy()] @ self.frame @ change @ np.linalg.inv(self.frame)

        best, steps = torch.zeros(2, len(starts), 12)
        scores = torch.full([len(starts)], -torch.inf)
        going = everyone = torch.arange(len(starts))
        for _ in range(_MAX_STEPS):
            tried = (best + steps)[going].clamp(-reach, reach)
            seen, inside = self._seen(moved(going, tried))
            target = self.target.expand_as(seen)
            if by_detail:  # of both alike, or the end of one field of view would pass for detail
                seen, target = self._detail(torch.stack([seen, target]), inside)
            score = _correlation(seen, inside, target)
            better = score > scores[going]
            steps /= 4  # for those that overshot
            gained = going[better]
            best[gained], scores[gained] = tried[better], score[better]
            steps[gained] = _steps(seen[better], inside[better], target[better], terms) @ motions
            going = going[steps[going].norm(dim=1) > _SHORTEST_STEP]
            if not len(going):
                break
        return moved(everyone, best)

    def _detail(self, values: Tensor, weight: Tensor) -> Tensor:
        """Each of (..., voxels) values less the weighted mean of the 5×5×5 around it."""
        shape = self.fixed.grid.shape
        return values - _box_sums(values * weight, shape) / (_box_sums(weight, shape) + 1e-4)

    def _overlap(self, inside: Tensor) -> Tensor:
        return inside @ self.target / self.target.sum()

    def _seen(self, alignments: np.ndarray) -> tuple[Tensor, Tensor]:
        """The moving image at the fixed voxels, and how far each is inside its field of view."""
        unit = self.points.new_tensor(self.to_unit @ alignments @ self.frame) @ self.points
        values = self.moving.values.expand(len(unit), 1, -1, -1, -1)
        seen = F.grid_sample(values, unit.mT[:, None, None], "bilinear", "border", False)
        x, y, z = ((1 - unit.abs()) * self.half_sizes + 0.5).clamp_(0, 1).unbind(1)
        return seen.flatten(1), x * y * z


def _steps(seen: Tensor, weight: Tensor, target: Tensor, others: Tensor) -> Tensor:
    terms = torch.cat([target[:, None], others.expand(len(target), -1, -1)], 1)
    weighted = terms * weight[:, None]
    normal = (weighted @ terms.mT).double() + 1e-6 * torch.eye(terms.shape[1])
    fit = torch.linalg.solve_ex(normal, (weighted @ seen[..., None]).double()).result[..., 0]
    steps = (-fit[:, 2:] / fit[:, :1].abs()).nan_to_num(0, 0, 0).float()
    return steps.renorm(2, 0, _LONGEST_STEP)


def _motions(is_thin: np.ndarray, rigid: bool) -> Tensor:
    """As rows, flattened 3×4 matrices that span the turns and shifts, or all affine changes."""
    every = torch.eye(12)
    motions = torch.cat([every[[1, 2, 6]] - every[[4, 8, 9]], every[3::4]]) if rigid else every
    is_held = np.logical_or.outer(is_thin, [*is_thin, False]).ravel()
    return motions[~motions[:, is_held].any(1)]


def _right_turns() -> np.ndarray:
    """The 24 rotations that map axes onto axes, starting with none."""
    orders, signs = itertools.permutations(np.eye(3)), itertools.product((1, -1), repeat=3)
    turns = np.array([np.multiply(*each) for each in itertools.product(orders, signs)])
    return turns[np.linalg.det(turns) > 0]


def _centre_of_mass(image: Volume) -> np.ndarray:
    profiles = (image.values.sum(others).numpy() for others in ((1, 2), (0, 2), (0, 1)))
    index = [np.average(np.arange(len(each)), weights=each + 1e-12) for each in profiles]
    return affines.apply_affine(image.affine, index)


def _shrink(image: Volume, size: float) -> Volume:
    """Average over boxes of about `size` millimetres."""
    grid = image.grid
    factors = [
        min(n, max(1, round(size / mm))) for n, mm in zip(grid.shape, grid.spacing, strict=True)
    ]
    values = image.values.cpu()
    for axis, factor in enumerate(factors):  # whole slices first, which beats avg_pool3d
        values = torch.stack([part.mean(axis) for part in values.split(factor, axis)], axis)
    scaling = affines.from_matvec(np.diag(factors).astype(float), (np.array(factors) - 1) / 2)
    return Volume(values, image.affine @ scaling)


def _slopes(values: Tensor) -> Tensor:
    """(3, voxels), and 0 along an axis of one voxel."""
    each = [
        torch.gradient(values, dim=axis)[0] if size > 1 else torch.zeros_like(values)
        for axis, size in enumerate(values.shape)
    ]
    return torch.stack(each).flatten(1)


def _box_sums(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Over 5×5×5 voxels, for (..., voxels) values."""
    sums = F.pad(values.unflatten(-1, shape), [2] * 6)
    for axis, size in enumerate(shape, -3):
        sums = functools.reduce(torch.add, (sums.narrow(axis, start, size) for start in range(5)))
    return sums.flatten(-3)


def _correlation(moving: Tensor, weight: Tensor, fixed: Tensor) -> Tensor:
    """Along the last axis."""
    total = weight.sum(-1, True) + 1e-6
    moving, fixed = (each - (weight * each).sum(-1, True) / total for each in (moving, fixed))
    spread = (weight * moving**2).sum(-1) * (weight * fixed**2).sum(-1)
    return (weight * moving * fixed).sum(-1) / (spread + 1e-6).sqrt()
