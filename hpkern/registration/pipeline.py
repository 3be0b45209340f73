"""`register`: the checks, and the order of the stages."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from hpkern.registration.affine import (
    CLEAR_LEAD,
    Alignment,
    Mirror,
    find_alignment,
    scale_of,
    turn_degrees,
)
from hpkern.registration.contrast import is_nearly_linear
from hpkern.registration.deformable import Pyramid
from hpkern.registration.fields import folds, unfold
from hpkern.registration.images import Image, Placed, as_image, check_affine, voxel_size_for
from hpkern.registration.intensities import Scan, prepare
from hpkern.registration.similarity import Comparison
from hpkern.registration.starts import centre_on_centre
from hpkern.registration.stripping import mask_if_stripped
from hpkern.registration.transform import Transform

Kind = Literal["rigid", "affine", "deformable"]
Align = Literal["affine", "headers", "centres"]
Similarity = Literal["auto", "ncc", "mi"]

_DOUBTFUL_SCORE = 0.3  # smooth noise can reach 0.2
_MIRROR_SUSPECTED = 1.003  # 1 of 27 pairs of brains reached this, and 24 would when mirrored
_USUAL_SCALE = 1.4  # adults differ by less
_MIN_OVERLAP = 0.01
_SCORED_VOXELS = 64**3


class RegistrationWarning(UserWarning):
    """The result overrules the headers, or should be looked at."""


class Stage(NamedTuple):
    """Where a registration stood after one of its stages.

    Attributes:
        name: "headers", "centres" or "given" for the start; then "rigid", "affine", "network" or
            "deformable".
        transform: All that has been found so far.
        similarity: The mean squared local correlation of the foreground, from 0 to 1.
        overlap: The share of the fixed image's foreground that the moving image covers.
        is_dropped: Whether the next stage started from the one before instead.
    """

    name: str
    transform: Transform
    similarity: float
    overlap: float
    is_dropped: bool = False


@dataclass(frozen=True, eq=False)
class Registration:
    """What `register` returns.

    Attributes:
        moving, fixed: The two images.
        stages: In order. The last one is the result.
        folding: The percentage of the field's voxels at which its Jacobian is not positive.
    """

    moving: Image
    fixed: Image
    stages: tuple[Stage, ...]
    folding: float

    @property
    def transform(self) -> Transform:
        """From points of the fixed image to their matches in the moving one."""
        return self.stages[-1].transform

    @functools.cached_property
    def inverse(self) -> Transform:
        """From points of the moving image to their matches in the fixed one."""
        return self.transform.inverse()

    def warp(self, image: Placed | Tensor | None = None, labels: bool = False) -> Tensor:
        """The moving image on the fixed grid; or another image, or `labels`, that lies as it does.

        A bare tensor is on the moving image's grid.
        """
        source = self.moving if image is None else _on_grid(image, self.moving)
        return self.transform.warp(source, self.fixed, labels)

    def warp_back(self, image: Placed | Tensor | None = None, labels: bool = False) -> Tensor:
        """The same the other way: from the fixed image's place to the moving grid."""
        source = self.fixed if image is None else _on_grid(image, self.fixed)
        return self.inverse.warp(source, self.moving, labels)


def register(
    moving: Placed | Tensor,
    fixed: Placed | Tensor,
    transform: Kind = "deformable",
    *,
    align: Align | np.ndarray = "affine",
    mirror: Mirror = "auto",
    similarity: Similarity = "auto",
    moving_mask: Tensor | None = None,
    fixed_mask: Tensor | None = None,
    network: Callable[[np.ndarray], Image] | None = None,
    refine: bool = True,
) -> Registration:
    """Find the map that lays one 3D image on another. They may differ in grid and in contrast.

    Raises a ValueError if nothing aligns them, and gives a `RegistrationWarning` if the result is
    doubtful or overrules the headers.

    Args:
        moving, fixed: Each has `values` (D, H, W) and a 4×4 `affine` to millimetres, as an `Image`
            has. A bare tensor has voxels of 1 mm. The work is done on the fixed image's device.
        transform: The last stage.
        align: What the field starts from. "affine" searches for a map. "headers" trusts the
            affines, "centres" matches the fields of view, and a 4×4 matrix is taken as it is.
        mirror: Whether the affine map mirrors. With "auto" it does where that fits clearly better.
        similarity: What the field maximises: local correlation, or mutual information. "auto" takes
            the latter where the intensities are far from a linear relation.
        moving_mask, fixed_mask: On the images' grids. Where one is 0, that image is ignored.
        network: From the alignment's matrix to a field to start from, as in `Transform`. It is
            dropped if it is a worse start than the alignment.
        refine: If False, the network's field is the result.
    """
    _check_options(transform, align, mirror, similarity)
    if not refine and network is None:
        raise ValueError("without a network there is nothing to leave unrefined")
    if transform != "deformable" and network is not None:
        raise ValueError(f"a network gives a field, so the transform cannot be {transform}")
    images = as_image(moving, "the moving image"), as_image(fixed, "the fixed image")
    device = images[1].values.device
    # The optimisation needs gradients, wherever it is called from.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        pair, stages = _aligned(
            _scan(images[0], moving_mask, "moving", device),
            _scan(images[1], fixed_mask, "fixed", device),
            transform,
            align,
            mirror,
        )
        if transform != "deformable":
            return Registration(*images, tuple(stages), 0.0)
        matrix = stages[-1].transform.matrix
        if network is not None:
            field = network(matrix)
            stages.append(pair.stage("network", Transform(matrix, field)))
        if refine:
            field, folded = pair.deform(stages, similarity)
            stages.append(pair.stage("deformable", Transform(matrix, field)))
        else:
            folded = folds(field)
    return Registration(*images, tuple(stages), 100 * int(folded.count_nonzero()) / folded.numel())


class _Pair:
    def __init__(self, moving: Scan, fixed: Scan) -> None:
        self.moving, self.fixed = moving, fixed
        shown = fixed.around_foreground()
        self.comparison = Comparison(moving, shown, voxel_size_for(shown.image, _SCORED_VOXELS))

    def stage(self, name: str, transform: Transform) -> Stage:
        comparison, grid = self.comparison, self.comparison.target.image
        field = transform.field_on(grid)
        mappings = comparison.mappings(transform.matrix[None])
        weights = comparison.weights(mappings, field)
        similarity = comparison.similarity(mappings, weights, field)
        return Stage(name, transform, abs(float(similarity)), float(comparison.overlap(weights)[0]))

    def deform(self, stages: list[Stage], similarity: Similarity) -> tuple[Image, Tensor]:
        matrix, start = stages[-1].transform.matrix, stages[-1].transform.field
        by_correlation = similarity == "ncc" or (
            similarity == "auto" and is_nearly_linear(self.moving, self.fixed, matrix)
        )
        pyramid = Pyramid(self.moving, self.fixed, matrix, by_correlation)
        field = pyramid.coarse()
        if start is not None:
            # A wrong network can raise the similarity, and yet lead to a worse end.
            rival = pyramid.coarse(start)
            without, with_it = (self.stage("", Transform(matrix, each)) for each in (field, rival))
            if (
                stages[-1].similarity < stages[-2].similarity
                or with_it.similarity < without.similarity
            ):
                stages[-1] = stages[-1]._replace(is_dropped=True)
            else:
                field = rival
        return unfold(pyramid.fine(field))


def _aligned(
    moving: Scan, fixed: Scan, kind: Kind, align: Align | np.ndarray, mirror: Mirror
) -> tuple[_Pair, list[Stage]]:
    """The scans as they are compared from here on, and the stages before the field."""
    if not isinstance(align, str):
        name, start = "given", np.asarray(align, np.float64)
    elif align == "centres":
        name, start = align, centre_on_centre(moving.image, fixed.image)
    else:
        name, start = "headers", np.eye(4)
    if not isinstance(align, str) or align != "affine":
        pair = _Pair(*(mask_if_stripped(moving, fixed, start) or (moving, fixed)))
        stage = pair.stage(name, Transform(start))
        if stage.overlap < _MIN_OVERLAP and pair.comparison.weight.any():
            raise ValueError(
                "the pair is not roughly aligned: as they are placed, the images do not overlap. "
                "Let the affine search align them"
            )
        return pair, [stage]

    options = kind == "rigid", mirror, kind != "deformable"
    found = find_alignment(moving, fixed, *options)
    if masked := mask_if_stripped(moving, fixed, found.matrix):
        moving, fixed = masked
        found = find_alignment(moving, fixed, *options)
    _judge(found, mirror)
    pair, steps = _Pair(moving, fixed), {name: start}
    steps["rigid" if kind == "rigid" else "affine"] = found.matrix
    return pair, [pair.stage(name, Transform(matrix)) for name, matrix in steps.items()]


def _judge(found: Alignment, mirror: Mirror) -> None:
    if found.is_noise:
        raise ValueError(
            "the pair is not roughly aligned, and no map was found that aligns it: the best has a "
            f"similarity of {found.score:.2f}, as noise has. Do both images show the same region? "
            "If you know that they are aligned, align them by their headers or centres"
        )
    notes = []
    if found.score < _DOUBTFUL_SCORE:
        notes.append(f"The images are little alike ({found.score:.2f} at best); check the result.")
    elif found.is_ambiguous:
        notes.append(
            "One image fits about as well in another place of the other; check the result. If the "
            "headers are right, align by them."
        )
    if found.is_mirrored and mirror == "auto":
        notes.append(
            "The map mirrors, since that fits the images best, so one header may be wrong."
        )
    elif not found.is_upright and not found.is_mirrored:
        degrees = turn_degrees(found.matrix)
        notes.append(
            f"The map turns by {degrees:.0f}° from the headers, so one of them may be wrong."
        )
    if not 1 / _USUAL_SCALE < (scale := scale_of(found.matrix)) < _USUAL_SCALE:
        notes.append(f"The map scales by {scale:.3g}, so one header's voxel size may be wrong.")
    # Where the headers are overruled, they no longer vouch for left and right.
    if found.mirror_ratio > (_MIRROR_SUSPECTED if found.is_upright else 1 / CLEAR_LEAD):
        rival, choice = ("does not mirror", "never") if found.is_mirrored else ("mirrors", "always")
        notes.append(
            f"A map that {rival} scores {found.mirror_ratio:.1%} of this one, so left and right "
            f"may be swapped. If they are, set mirror to '{choice}'."
        )
    for note in notes:
        warnings.warn(note, RegistrationWarning, stacklevel=4)


def _check_options(
    transform: Kind, align: Align | np.ndarray, mirror: Mirror, similarity: Similarity
) -> None:
    _check_choice("transform", transform, Kind)
    _check_choice("mirror", mirror, Mirror)
    _check_choice("similarity", similarity, Similarity)
    if isinstance(align, str):
        _check_choice("align", align, Align)
    else:
        check_affine(align, "the alignment")
    is_searched = isinstance(align, str) and align == "affine"
    if not is_searched and (transform != "deformable" or mirror == "always"):
        wanted = "a mirroring map" if transform == "deformable" else f"the {transform} map"
        raise ValueError(f"{wanted} is found by the search, so align must be 'affine'")


def _check_choice(name: str, value: str, choices: object) -> None:
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {get_args(choices)}, got {value!r}")


def _scan(image: Image, mask: Tensor | None, name: str, device: torch.device) -> Scan:
    values = image.values.to(device, torch.float32)
    low, high = values.aminmax()
    if not (high - low).isfinite():
        raise ValueError(f"the {name} image has values that are not finite")
    if mask is not None:
        if mask.shape != values.shape:
            raise ValueError(
                f"the {name} mask must have the shape {image.shape}, got {tuple(mask.shape)}"
            )
        mask = mask.to(device) != 0
        if not mask.any():
            raise ValueError(f"the {name} mask is empty")
        low, high = values[mask].aminmax()
    if low == high:
        where = "" if mask is None else " in its mask"
        raise ValueError(f"the {name} image is blank: every voxel{where} is {low:g}")
    return prepare(image.with_values(values), mask)


def _on_grid(image: Placed | Tensor, grid: Image) -> Placed:
    if not isinstance(image, Tensor):
        return image
    if image.shape != grid.shape:
        raise ValueError(f"a tensor must have the shape {grid.shape}, got {tuple(image.shape)}")
    return grid.with_values(image)
