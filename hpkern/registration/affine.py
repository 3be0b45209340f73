"""Finding the rigid or affine alignment of two scans, from small copies of them.

Many starts are scored on the smallest copies. The best few are optimised there, and fewer still on
each finer pair. Headers can be wrong about which way is up, so turned and mirrored starts compete
with the upright ones, but must beat them clearly. So must a search at another scale.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern.registration import starts
from hpkern.registration.contrast import is_nearly_linear
from hpkern.registration.images import homogeneous, voxel_size_for
from hpkern.registration.intensities import Scan
from hpkern.registration.minimize import minimize
from hpkern.registration.similarity import Comparison

Mirror = Literal["auto", "never", "always"]


class _Level(NamedTuple):
    voxels: int
    source_voxels: int  # a limit, for a small crop of a large image
    starts_kept: int  # of each orientation
    steps: int


_LEVELS = _Level(16**3, 48**3, 4, 20), _Level(26**3, 96**3, 2, 20), _Level(44**3, 512**3, 1, 30)
_PRECISE_LEVEL = _Level(96**3, 512**3, 1, 15)  # where no field follows to mend what is left
_FIRST_STEP, _LAST_STEP = 0.5, 0.02  # voxels
_STIFFNESS = 0.3  # settles what the images leave open, such as the thickness of a slab
_ENOUGH_OVERLAP = 0.5  # a sliver can correlate perfectly, so less than this lowers the score
_UPRIGHT, _TURNED, _MIRRORED = "upright", "turned", "mirrored"
_ELSEWHERE = 3  # voxels of the smallest copies
_UPRIGHT_DEGREES = 45
_FAR_SCALE = 1.5  # the search finds lesser changes of size by itself
_CHANCE_SCALE = 3
_SURE_SCORE = 0.6  # below this, mutual information gets a try as well
_NOISE_SCORE = 0.15  # white noise scores under 0.1, and real pairs of two contrasts over 0.35

CLEAR_LEAD = 1.1
"""Mirroring one of two people's brains changes their score by under 4%."""


class Alignment(NamedTuple):
    matrix: np.ndarray
    """From the fixed scan's millimetres to the moving scan's."""
    score: float
    """From 0 to 1: the best at any resolution, so that noise does not hide a good alignment."""
    mirror_ratio: float
    """The best score of the other handedness, over this one's; or 0 if it fell far behind."""
    elsewhere_ratio: float
    """The same for the best map to another place, on the smallest copies."""

    @property
    def is_noise(self) -> bool:
        """Whether unrelated images score as well."""
        return self.score < _NOISE_SCORE

    @property
    def is_ambiguous(self) -> bool:
        return self.elsewhere_ratio > 1 / CLEAR_LEAD

    @property
    def is_mirrored(self) -> bool:
        return _orientation(self.matrix) == _MIRRORED

    @property
    def is_upright(self) -> bool:
        return _orientation(self.matrix) == _UPRIGHT


def _orientation(matrix: np.ndarray) -> str:
    if np.linalg.det(matrix) < 0:
        return _MIRRORED
    return _UPRIGHT if turn_degrees(matrix) < _UPRIGHT_DEGREES else _TURNED


def turn_degrees(matrix: np.ndarray) -> float:
    """The angle of the nearest rotation, after the reflection of a map that mirrors."""
    left, _, right = np.linalg.svd(matrix[:3, :3])
    cosine = (np.trace(left @ right) - np.linalg.det(left @ right)) / 2
    return float(np.degrees(np.arccos(np.clip(cosine, -1, 1))))


def scale_of(matrix: np.ndarray) -> float:
    """By how much a map lengthens things, on average over the directions."""
    return float(np.cbrt(abs(np.linalg.det(matrix))))


def find_alignment(
    moving: Scan, fixed: Scan, rigid: bool = False, mirror: Mirror = "auto", precise: bool = False
) -> Alignment:
    """At the headers' scale, or at that of the foregrounds where that does clearly better."""
    levels = (*_LEVELS, _PRECISE_LEVEL) if precise else _LEVELS
    found, information = _align(moving, fixed, levels, rigid, mirror)
    ratio = 1 if rigid else starts.size_ratio(moving, fixed)
    if max(ratio, 1 / ratio) < _FAR_SCALE:
        return found
    other, its_information = _align(moving.scaled(1 / ratio), fixed, levels, rigid, mirror)
    # A far smaller image can match a patch of the other by chance, but then it matches several.
    is_chance = found.is_ambiguous and max(ratio, 1 / ratio) > _CHANCE_SCALE
    is_surer = is_chance and other.score >= _SURE_SCORE
    if not is_surer and its_information <= CLEAR_LEAD * information:
        return found
    return other._replace(matrix=homogeneous(ratio * np.eye(3)) @ other.matrix)


def _align(
    moving: Scan, fixed: Scan, levels: Sequence[_Level], rigid: bool, mirror: Mirror
) -> tuple[Alignment, float]:
    """By local correlation, or by mutual information where that does clearly better.

    The scans are compared on the grid of the one that shows less, which the other can cover. The
    number is the score by mutual information on the largest copies, whichever measure was used.
    """
    moving_part, fixed_part = moving.around_foreground(), fixed.around_foreground()
    is_reversed = moving_part.image.extent.prod() < 0.6 * fixed_part.image.extent.prod()
    source, target = (fixed, moving_part) if is_reversed else (moving, fixed_part)
    comparisons = _comparisons(source, target, levels)
    found = _search(comparisons, levels, rigid, mirror)
    comparisons = [
        Comparison(c.source, c.target, c.size, by_correlation=False) for c in comparisons
    ]
    information = float(_scores(comparisons[-1], found.matrix[None])[0])
    is_plain = found.is_upright and found.score >= _SURE_SCORE
    if not (is_plain and is_nearly_linear(source, target, found.matrix)):
        other = _search(comparisons, levels, rigid, mirror)
        its_information = float(_scores(comparisons[-1], other.matrix[None])[0])
        if its_information > CLEAR_LEAD * information:
            found, information = other, its_information
    matrix = np.linalg.inv(found.matrix) if is_reversed else found.matrix
    return found._replace(matrix=matrix), information


def _scores(comparison: Comparison, alignments: np.ndarray) -> np.ndarray:
    mappings = comparison.mappings(alignments)
    weights = comparison.weights(mappings)
    enough = np.minimum(comparison.overlap(weights) / _ENOUGH_OVERLAP, 1)
    return comparison.similarity(mappings, weights).numpy() * enough


def _comparisons(source: Scan, target: Scan, levels: Sequence[_Level]) -> list[Comparison]:
    """From coarse to fine. They are small, so even with a GPU they are on the CPU."""
    comparisons: list[Comparison] = []
    for level in reversed(levels):
        budgets = (target, level.voxels), (source, level.source_voxels)
        size = max(voxel_size_for(scan.image, voxels) for scan, voxels in budgets)
        source, target = source.shrunk(size).to("cpu"), target.shrunk(size).to("cpu")
        comparisons.insert(0, Comparison(source, target, size))
    return comparisons


def _search(
    comparisons: Sequence[Comparison], levels: Sequence[_Level], rigid: bool, mirror: Mirror
) -> Alignment:
    candidates = _Candidates.around(comparisons[0], rigid, mirror)
    scores, best_score = candidates.scores(comparisons[0]), 0.0
    for comparison, level in zip(comparisons, levels, strict=True):
        order = np.argsort(-scores, kind="stable")
        if comparison is not comparisons[0]:
            order = order[CLEAR_LEAD * scores[order] >= scores.max()]
        kinds = candidates.orientations()[order]
        kept = np.concatenate(
            [order[kinds == kind][: level.starts_kept] for kind in np.unique(kinds)]
        )
        candidates = candidates[kept].optimised(comparison, level.steps)
        scores = candidates.scores(comparison)
        best_score = max(best_score, float(scores.max()))
        if comparison is comparisons[0]:
            elsewhere_ratio = _elsewhere_ratio(candidates, scores, comparison.size)

    kinds = candidates.orientations()
    best = int(np.where(kinds == _UPRIGHT, CLEAR_LEAD * scores, scores).argmax())
    is_rival = (kinds == _MIRRORED) != (kinds[best] == _MIRRORED)
    mirror_ratio = float(scores[is_rival].max(initial=0) / (scores[best] + 1e-9))
    return Alignment(candidates.matrices()[best], best_score, mirror_ratio, elsewhere_ratio)


def _elsewhere_ratio(candidates: "_Candidates", scores: np.ndarray, size: float) -> float:
    matrices, best = candidates.matrices(), scores.argmax()
    centres, hands = matrices @ candidates.frame[:, 3], np.sign(np.linalg.det(matrices))
    is_far = np.linalg.norm(centres - centres[best], axis=1) > _ELSEWHERE * size
    return float(scores[is_far & (hands == hands[best])].max(initial=0) / (scores[best] + 1e-9))


@dataclasses.dataclass(frozen=True)
class _Candidates:
    """Alignments of the form start · frame · exp(parameters) · frame⁻¹.

    An exponential can neither flatten nor mirror. In the frame's centre and unit, all parameters
    move the image about as far.
    """

    starts: np.ndarray  # (K, 4, 4)
    parameters: np.ndarray  # (K, 6 or 12)
    motions: Tensor  # a flattened 3×4 matrix for each parameter
    frame: np.ndarray

    @classmethod
    def around(cls, comparison: Comparison, rigid: bool, mirror: Mirror) -> "_Candidates":
        matrices = starts.every_start(comparison.source, comparison.target, comparison.size)
        if mirror != "auto":
            matrices = matrices[(np.linalg.det(matrices) < 0) == (mirror == "always")]
        every = torch.eye(12, dtype=torch.float64)
        motions = torch.cat([every[[1, 2, 6]] - every[[4, 8, 9]], every[3::4]]) if rigid else every
        image = comparison.target.image
        axes = np.linalg.qr(image.affine[:3, :3]).Q * np.linalg.norm(image.extent) / 6
        frame = homogeneous(axes, starts.centre_of_mass(comparison.target))
        return cls(matrices, np.zeros((len(matrices), len(motions))), motions, frame)

    def __getitem__(self, which: np.ndarray) -> "_Candidates":
        return _Candidates(self.starts[which], self.parameters[which], self.motions, self.frame)

    def matrices(self) -> np.ndarray:
        change = self._changes(torch.from_numpy(self.parameters)).numpy()
        return self.starts @ self.frame @ change @ np.linalg.inv(self.frame)

    def orientations(self) -> np.ndarray:
        return np.array([_orientation(matrix) for matrix in self.matrices()])

    def scores(self, comparison: Comparison) -> np.ndarray:
        strain = self._strain(torch.from_numpy(self.parameters)).numpy()
        return _scores(comparison, self.matrices()) * np.exp(-strain)

    def optimised(self, comparison: Comparison, steps: int) -> "_Candidates":
        """The weights stay as they are, or it would pay to slide out of a poor overlap."""
        weights = comparison.weights(comparison.mappings(self.matrices()))
        after = np.linalg.solve(comparison.source.image.affine, self.starts @ self.frame)
        before = torch.from_numpy(np.linalg.solve(self.frame, comparison.target.image.affine))

        def objective(points: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            parameters = torch.from_numpy(points).requires_grad_()
            mappings = torch.from_numpy(after[which]) @ self._changes(parameters) @ before
            similarity = comparison.similarity(mappings, weights[which])
            losses = self._strain(parameters) - (similarity + 1e-3).log()
            return losses.detach().numpy(), torch.autograd.grad(losses.sum(), parameters)[0].numpy()

        voxel = comparison.size / float(np.linalg.norm(self.frame[:3, 0]))
        found = minimize(objective, self.parameters, _FIRST_STEP * voxel, _LAST_STEP * voxel, steps)
        return dataclasses.replace(self, parameters=found)

    def _changes(self, parameters: Tensor) -> Tensor:
        return F.pad((parameters @ self.motions).view(-1, 3, 4), (0, 0, 0, 1)).matrix_exp()

    def _strain(self, parameters: Tensor) -> Tensor:
        linear = (parameters @ self.motions).view(-1, 3, 4)[:, :, :3]
        return _STIFFNESS * ((linear + linear.mT) / 2).square().sum((1, 2))
