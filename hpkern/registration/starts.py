"""Where the affine search starts: 4×4 matrices from the target's millimetres to the source's."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hpkern.registration.images import Image, homogeneous
from hpkern.registration.intensities import Scan
from hpkern.registration.similarity import local_variance

_SHIFTS_KEPT = 8
_SAME_PROPORTIONS = 1.35  # between the most and the least that an axis is longer by
_MIN_SHARED = 0.3  # of the target's voxels, below which anything can correlate


def every_start(source: Scan, target: Scan, size: float) -> np.ndarray:
    """Rigid maps, some of which mirror. `size` is the side of a voxel of the two scans."""
    swaps_sides = np.diag([-1.0, 1, 1])
    return np.concatenate(
        [
            [np.eye(4), centre_on_centre(source.image, target.image)],
            _right_angle_turns(source, target),
            _best_shifts(source, target, np.eye(3), size),
            _best_shifts(source, target, swaps_sides, size),
        ]
    )


def centre_on_centre(source: Image, target: Image) -> np.ndarray:
    """Puts the fields of view on one another, and each axis on the most nearly parallel one."""
    rotations = _axes(source) @ _signed_permutations() @ _axes(target).T
    rotation = rotations[np.trace(rotations, axis1=1, axis2=2).argmax()]
    return homogeneous(rotation, source.centre - rotation @ target.centre)


def _right_angle_turns(source: Scan, target: Scan) -> np.ndarray:
    """The 48 ways to turn and mirror the target's axes, each with the centres of mass matched."""
    axes = _axes(target.image)
    rotations = axes @ _signed_permutations() @ axes.T
    shifts = centre_of_mass(source) - rotations @ centre_of_mass(target)
    return np.stack(list(map(homogeneous, rotations, shifts)))


def centre_of_mass(scan: Scan) -> np.ndarray:
    indices = scan.foreground().nonzero()
    if not len(indices):
        return scan.image.centre
    return scan.image.affine[:3] @ [*indices.float().mean(0).tolist(), 1]


def size_ratio(first: Scan, second: Scan) -> float:
    """How many times longer the first's foreground is; 1 if it has other proportions, as a slab."""
    radii = _radii(first), _radii(second)
    if len(radii[0]) != len(radii[1]) or not len(radii[0]):
        return 1
    ratios = radii[0] / radii[1]
    return float(np.median(ratios)) if ratios.max() < _SAME_PROPORTIONS * ratios.min() else 1


def _radii(scan: Scan) -> np.ndarray:
    """The foreground's standard deviations along its principal axes, of which a slice has two."""
    shown = scan.coarse_foreground()
    points = shown.values.nonzero().numpy(force=True) @ shown.affine[:3, :3].T
    if len(points) < 2:
        return np.empty(0)
    variances = np.linalg.eigvalsh(np.cov(points.T))
    return np.sqrt(variances[variances > 1e-6 * variances.max()])


def _best_shifts(source: Scan, target: Scan, rotation: np.ndarray, size: float) -> np.ndarray:
    """With this rotation, the shifts under which the images' edges correlate best.

    This finds a slab or a crop wherever it lies. All shifts are tried at once, by masked
    correlation in the Fourier domain (Padfield 2012).
    """
    image = target.image
    steps = np.where(np.equal(image.shape, 1), np.maximum(size / 2 / image.spacing, 1), 1)
    lattice = homogeneous(rotation) @ image.affine @ homogeneous(np.diag(steps))
    shape, affine = _covering(source.image, lattice)
    edges, mask = (each.resampled(shape, affine, 0.0).values for each in _edges_and_mask(source))
    target_edges, target_mask = (each.values for each in _edges_and_mask(target))
    scores = _masked_correlation(edges, mask, target_edges, target_mask)
    is_peak = scores == F.max_pool3d(scores[None], 3, 1, 1)[0]
    _, peaks = scores.where(is_peak, -1).flatten().topk(min(_SHIFTS_KEPT, scores.numel()))
    offsets = np.transpose(np.unravel_index(peaks.numpy(), scores.shape)) + 1 - image.shape
    origins = offsets @ affine[:3, :3].T + affine[:3, 3]
    return np.stack(
        [homogeneous(rotation, each - rotation @ image.affine[:3, 3]) for each in origins]
    )


def _axes(image: Image) -> np.ndarray:
    """The directions of its axes, made orthonormal if the grid is sheared."""
    return np.linalg.qr(image.affine[:3, :3]).Q


def _signed_permutations() -> np.ndarray:
    orders, signs = itertools.permutations(np.eye(3)), itertools.product((1, -1), repeat=3)
    return np.array([np.multiply(*each) for each in itertools.product(orders, signs)])


def _covering(image: Image, lattice: np.ndarray) -> tuple[list[int], np.ndarray]:
    """The shape and affine of a grid with the lattice's axes and voxels, around the image."""
    to_lattice = np.linalg.solve(lattice, image.affine)[:3, :3]
    shape = np.rint(np.abs(to_lattice) @ image.shape).clip(min=1)
    origin = image.centre - lattice[:3, :3] @ (shape - 1) / 2
    return shape.astype(int).tolist(), homogeneous(lattice[:3, :3], origin)


def _edges_and_mask(scan: Scan) -> tuple[Image, Image]:
    """The local standard deviation shows edges in any contrast."""
    edges = scan.image.with_values(local_variance(scan.image.batch, 0.7).relu().sqrt()[0, 0])
    return edges, scan.mask or edges.with_values(torch.ones_like(edges.values))


def _masked_correlation(a: Tensor, a_mask: Tensor, b: Tensor, b_mask: Tensor) -> Tensor:
    """Element t compares a[x + t + 1 - b.shape] with b[x], where both masks allow."""
    shape = [m + n - 1 for m, n in zip(a.shape, b.shape, strict=True)]

    def spectra(values: Tensor, mask: Tensor) -> Tensor:
        return torch.fft.rfftn(torch.stack([mask, mask * values, mask * values**2]), shape)

    first, second = spectra(a, a_mask), spectra(b.flip(0, 1, 2), b_mask.flip(0, 1, 2))
    products = first[[0, 1, 0, 2, 0, 1]] * second[[0, 0, 1, 0, 2, 1]]
    count, sum_a, sum_b, sum_aa, sum_bb, sum_ab = torch.fft.irfftn(products, shape)
    share = count / count.max().clamp(min=1e-6)
    count = count.clamp(min=1)
    spread = (sum_aa - sum_a**2 / count).relu() * (sum_bb - sum_b**2 / count).relu()
    correlation = (sum_ab - sum_a * sum_b / count) / (spread + 1e-2 * spread.max() + 1e-12).sqrt()
    return correlation.where(share >= _MIN_SHARED, -1)
