"""The files that `hpkern register` reads and writes, and what it prints."""

import functools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import typer

from hpkern._files import Outputs, Save
from hpkern.cli.apply import FIELD, INVERSE_FIELD
from hpkern.data.volumes import Volume, label_ids_in, read_labels, read_volume, write_volume
from hpkern.data.volumes import itk_fields as itk
from hpkern.data.volumes.files import check_not_blank, errors_naming
from hpkern.metrics.overlap import dice
from hpkern.registration import Image, Registration, Stage, register
from hpkern.registration.affine import turn_degrees
from hpkern.registration.overlay import overlay
from hpkern.registration.pipeline import Kind

WARPED, WARPED_LABELS = "warped.nii.gz", "warped_labels.nii.gz"
AFFINE, OVERLAY = "affine.txt", "overlay.png"


class Side(NamedTuple):
    """The moving or the fixed image, with what lies on its grid."""

    image: Volume
    labels: Volume | None
    mask: Volume | None


class Files(NamedTuple):
    image: Path
    labels: Path | None
    mask: Path | None

    def read(self) -> Side:
        image = read_volume(self.image)
        with errors_naming(self.image):
            itk.itk_affine(image.grid)  # refuses what ITK could not place
        check_not_blank(self.image, image)
        labels, mask = (
            read_labels(path, image=(self.image, image.grid)) if path else None for path in self[1:]
        )
        return Side(image, labels, mask)


Pair = tuple[Side, Side]


def declare_outputs(out: Path, inputs: tuple[Files, Files], overwrite: bool) -> Outputs:
    names = WARPED, WARPED_LABELS, FIELD, INVERSE_FIELD, AFFINE, OVERLAY
    read = [path for side in inputs for path in side if path]
    return Outputs([out / name for name in names], inputs=read, overwrite=overwrite)


def network_options(
    run: Path, model: str | None, pair: Pair, device: str, align: str, refine: bool, any_size: bool
) -> dict[str, Any]:
    """The arguments of `register` that bring in a run's network."""
    from hpkern.recipes.registration.trained import load_registrar  # slow, and only a run needs it

    registrar, (moving, fixed) = load_registrar(run, model, device), (each.image for each in pair)
    if not any_size and (mismatch := registrar.size_mismatch(moving.grid, fixed.grid)):
        remedy = "Pass --any-size if it was trained on images like these"
        if not refine:
            raise ValueError(f"{mismatch}. On other anatomy it does worse than none. {remedy}")
        warnings.warn(f"{mismatch}, so it is not used. {remedy}.", stacklevel=1)
        return {}
    typer.echo(f"The network is {registrar.name}.")
    if registrar.synthetic:
        typer.echo("It was trained on synthetic deformations of one brain, as a demonstration.")
    options = {"network": functools.partial(registrar.field, moving, fixed), "refine": refine}
    if align == "centres":
        options["align"] = registrar.centring(moving.grid, fixed.grid)
    return options


def register_pair(pair: Pair, device: str, kind: Kind, options: Mapping[str, Any]) -> Registration:
    moving, fixed = (Image(side.image.values.to(device), side.image.affine) for side in pair)
    moving_mask, fixed_mask = (side.mask.values if side.mask else None for side in pair)
    return register(moving, fixed, kind, moving_mask=moving_mask, fixed_mask=fixed_mask, **options)


def report(result: Registration, pair: Pair) -> None:
    """A line for each stage."""
    labels, truth = pair[0].labels, pair[1].labels
    # As in Learn2Reg, only the labels that both maps have are scored.
    shared = sorted({*label_ids_in(labels)} & {*label_ids_in(truth)}) if labels and truth else []
    if labels and truth and not shared:
        warnings.warn(
            "the two label maps have no label in common, so there is no Dice", stacklevel=1
        )
    for stage in result.stages:
        line = f"{stage.name:10}  similarity {stage.similarity:.3f}  overlap {stage.overlap:4.0%}"
        if labels and truth and shared:
            moved = Image(labels.values.to(result.fixed.values.device), labels.affine)
            warped = stage.transform.warp(moved, result.fixed, labels=True).cpu()
            score = np.mean(dice(warped, truth.values, shared))
            line += f"  Dice {score:.3f}"
        typer.echo(f"{line}  {_remark(stage, result)}".rstrip())
    if shared:
        typer.echo(f"Mean Dice: {score:.3f}")


def _remark(stage: Stage, result: Registration) -> str:
    if stage.name in ("rigid", "affine"):
        matrix = stage.transform.matrix
        most, _, least = np.linalg.svd(matrix[:3, :3], compute_uv=False)
        parts = ["mirrors"] if np.linalg.det(matrix) < 0 else []
        parts.append(f"turns by {turn_degrees(matrix):.1f}°")
        if stage.name == "affine":
            parts.append(f"scales by {least:.2f} to {most:.2f}")
        return ", ".join(parts)
    if stage is result.stages[-1]:
        return f"{result.folding:.2g}% of the voxels fold"
    return "dropped, since the alignment is a better start" if stage.is_dropped else ""


def write_results(result: Registration, pair: Pair, outputs: Outputs, out: Path) -> None:
    """All of them or none. Each is made only when its turn comes, which keeps the memory low."""
    (moving, labels, _), (fixed, _, _) = pair
    grids = moving.grid, fixed.grid
    matrix = itk.itk_transform(result.transform, *grids).matrix

    def write_inverse(draft: Path) -> None:
        itk.write_field(draft, itk.itk_field(result.transform.inverse(), *grids[::-1]))

    field = functools.cache(lambda: itk.itk_field(result.transform, *grids))
    saves: dict[str, Save] = {
        INVERSE_FIELD: write_inverse,
        OVERLAY: lambda draft: overlay(result).save(draft, compress_level=1),
        AFFINE: lambda draft: itk.write_affine(draft, matrix),
        FIELD: lambda draft: itk.write_field(draft, field()),
        WARPED: lambda draft: write_volume(draft, itk.apply_field(field(), moving)),
    }
    if labels:
        saves[WARPED_LABELS] = lambda draft: write_volume(draft, itk.apply_field(field(), labels))
    outputs.write_together({out / name: save for name, save in saves.items()})
    if not labels:
        outputs.remove(out / WARPED_LABELS)  # it would pass for a result of this field
    typer.echo(f"Wrote {', '.join(reversed(saves))} in {out}")
