"""`hpkern register`: a trained network applied to two images in their own grids."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from hpkern._files import Outputs, Save
from hpkern.data.volumes import Grid, Volume, label_ids_in, normalize, resample
from hpkern.data.volumes.files import (
    check_not_blank,
    errors_naming,
    read_labels,
    read_volume,
    write_volume,
)
from hpkern.data.volumes.itk_fields import apply_field, itk_affine, itk_field, write_field
from hpkern.metrics import jacobian, overlap
from hpkern.recipes.registration.alignment import (
    MIN_AGREEMENT,
    MIN_OVERLAP,
    Alignment,
    assess,
    find_alignment,
)
from hpkern.recipes.registration.placement import Placement
from hpkern.recipes.registration.trained import Registrar, load_registrar

_OUTPUTS = ("warped.nii.gz", "field.nii.gz", "warped_labels.nii.gz")
# The public sets of whole brains are 192 to 256 mm long, and hippocampus crops 40 to 58 mm.
_MAX_LENGTH_RATIO = 2

Align = Literal["affine", "headers", "centres"]


def register_files(
    run: Path,
    moving_path: Path,
    fixed_path: Path,
    out: Path,
    labels_path: Path | None = None,
    fixed_labels_path: Path | None = None,
    align: Align = "affine",
    model: str | None = None,
    overwrite: bool = False,
    device: str = "cpu",
    any_size: bool = False,
) -> Iterator[str]:
    """Write all results or none, and yield what there is to tell the user along the way."""
    warped_target, field_target, labels_target = targets = [out / name for name in _OUTPUTS]
    inputs = filter(None, [moving_path, fixed_path, labels_path, fixed_labels_path])
    outputs = Outputs(targets, inputs=inputs, overwrite=overwrite)
    moving, labels = _read(moving_path, labels_path)
    fixed, fixed_labels = _read(fixed_path, fixed_labels_path)
    registrar = load_registrar(run, model, device)
    if not any_size:
        _check_size(registrar, moving.grid, fixed.grid)
    if registrar.synthetic:
        yield "This run was trained on synthetic deformations of one brain, as a demonstration."
    alignment = align_pair(registrar.placement, moving, fixed, align)
    yield _describe(alignment, align)
    field, folding = register(registrar, moving, fixed, alignment.matrix)
    saves: dict[Path, Save] = {
        warped_target: lambda draft: write_volume(draft, apply_field(field, moving)),
        field_target: lambda draft: write_field(draft, field),
    }
    if labels:
        warped_labels = apply_field(field, labels)
        saves[labels_target] = lambda draft: write_volume(draft, warped_labels)
    outputs.write_together(saves)
    if not labels:
        outputs.remove(labels_target)  # it would pass for a result of this field
    yield f"Registered with {registrar.name}; {folding:.2g}% of the voxels fold."
    if labels and fixed_labels:
        yield f"Mean Dice: {mean_dice(warped_labels, fixed_labels, labels):.3f}"
    yield f"Wrote {', '.join(map(str, saves))}"


def align_pair(placement: Placement, moving: Volume, fixed: Volume, align: Align) -> Alignment:
    """Where the network is to start from. Raises if that is no place to start."""
    shape = placement.shape_for(fixed.grid)
    moving_seen, fixed_seen = (placement.grid_for(each.grid, shape) for each in (moving, fixed))
    centred = moving_seen.affine @ np.linalg.inv(fixed_seen.affine)
    images = normalize(moving), normalize(fixed)
    if align != "affine":
        alignment = assess(*images, centred if align == "centres" else np.eye(4))
        if alignment.overlap < 0.01:
            raise ValueError(
                f"the pair is not roughly aligned: by their {align} the images do not overlap. "
                f"The moving one has {moving.grid}, and the fixed one {fixed.grid}. "
                "Use --align affine"
            )
        return alignment
    alignment = find_alignment(*images, centred)
    if not alignment.is_convincing:
        raise ValueError(
            "the pair is not roughly aligned, and no affine map was found that aligns it: at best "
            f"{_measures(alignment)} ({MIN_AGREEMENT} and {MIN_OVERLAP:.0%} are needed). "
            "Do both images show the same region in the same contrast? If you know that they are "
            "aligned, use --align headers or --align centres"
        )
    return alignment


def register(
    registrar: Registrar, moving: Volume, fixed: Volume, alignment: np.ndarray
) -> tuple[Volume, float]:
    """The ITK field, alignment included, and the percentage of voxels at which it folds."""
    placement = registrar.placement
    fixed_seen = placement.grid_for(fixed.grid, placement.shape_for(fixed.grid))
    moving_seen = Grid(fixed_seen.shape, alignment @ fixed_seen.affine)
    inputs = placement.place_on(moving, moving_seen), placement.place_on(fixed, fixed_seen)
    displacement = registrar.displacement(*(each.values[None, None] for each in inputs))[0]
    if not displacement.isfinite().all():
        raise ValueError(f"the network {registrar.name} gave a field that is not finite")
    # Nothing lies beside a single slice.
    has_depth = torch.tensor(fixed.grid.canonical().shape).view(3, 1, 1, 1) > 1
    displacement = displacement.cpu() * has_depth
    seen = Volume(displacement, fixed_seen.affine)
    unpadded = resample(seen, fixed.grid.canonical().with_spacing(placement.spacing))
    folding = jacobian.folding(jacobian.determinant(unpadded.values))
    return itk_field(seen, moving_seen, moving.grid, fixed.grid), folding


def _read(path: Path, labels_path: Path | None) -> tuple[Volume, Volume | None]:
    image = read_volume(path)
    with errors_naming(path):
        itk_affine(image.grid)  # refuses what ITK could not place
    check_not_blank(path, image)
    return image, read_labels(labels_path, image=(path, image.grid)) if labels_path else None


def _check_size(registrar: Registrar, moving: Grid, fixed: Grid) -> None:
    """Notice other anatomy by its size. One image may cover only a part of the other.

    Similarity cannot tell: a network raises it on other anatomy too, while it moves labels apart.
    """
    least, most = registrar.lengths
    lengths = moving.extent.max(), fixed.extent.max()
    if all(not least / _MAX_LENGTH_RATIO <= each <= most * _MAX_LENGTH_RATIO for each in lengths):
        trained = " to ".join(dict.fromkeys(f"{each:.3g}" for each in registrar.lengths))
        raise ValueError(
            f"the network was trained on images {trained} mm long, but these are {lengths[0]:.3g} "
            f"and {lengths[1]:.3g} mm long. On other anatomy it does worse than no network. Use a "
            "run that was trained on images like these, or pass --any-size if this one was"
        )


def _describe(alignment: Alignment, align: Align) -> str:
    if align == "affine":
        left, (most, _, least), right = np.linalg.svd(alignment.matrix[:3, :3])
        degrees = np.degrees(np.arccos(np.clip((np.trace(left @ right) - 1) / 2, -1, 1)))
        return (
            f"Aligned by an affine map, which turns by {degrees:.0f}° from the headers and scales "
            f"by {least:.2f} to {most:.2f}: {_measures(alignment)}."
        )
    doubt = "" if alignment.is_convincing else " The pair may not be roughly aligned."
    return f"Placed by their {align}: {_measures(alignment)}.{doubt}"


def _measures(alignment: Alignment) -> str:
    return f"details correlate by {alignment.agreement:.2f}, with {alignment.overlap:.0%} overlap"


def mean_dice(warped: Volume, fixed: Volume, moving: Volume) -> float:
    """Over the labels that both images had, as Learn2Reg does."""
    shared = sorted(set(label_ids_in(moving)) & set(label_ids_in(fixed)))
    return float(torch.tensor(overlap.dice(warped.values, fixed.values, shared)).mean())
