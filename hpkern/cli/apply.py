"""`hpkern apply`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpkern.cli.options import Overwrite

if TYPE_CHECKING:
    from torch import Tensor

FIELD, INVERSE_FIELD = "field.nii.gz", "inverse_field.nii.gz"


def apply(
    folder: Annotated[Path, typer.Argument(help="The --out folder of `hpkern register`.")],
    image: Annotated[
        Path, typer.Argument(help="A 3D image that lies as the moving one does, on any grid.")
    ],
    out: Annotated[Path, typer.Option(help="The file to write, such as a .nii.gz.")],
    labels: Annotated[
        bool | None,
        typer.Option(
            help="Whether it is a label map, which takes the nearest voxel.",
            show_default="if it holds whole numbers in patches",
        ),
    ] = None,
    inverse: Annotated[
        bool,
        typer.Option("--inverse", help="It lies as the fixed image does: move it the other way."),
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Move a further image or label map by a registration's result."""
    from hpkern._files import Outputs, check_suffix
    from hpkern.data.volumes import itk_fields, read_labels, read_volume, write_volume
    from hpkern.data.volumes.formats import WRITTEN_SUFFIXES

    forward, backward = folder / FIELD, folder / INVERSE_FIELD
    used, other = (backward, forward) if inverse else (forward, backward)
    if not used.is_file():
        raise ValueError(f"{folder} has no {used.name}; is it a result of `hpkern register`?")
    check_suffix(out, WRITTEN_SUFFIXES)
    outputs = Outputs([out], inputs=[image, used, other], overwrite=overwrite)
    volume = read_labels(image) if labels else read_volume(image)
    if labels is None and _looks_like_labels(volume.values):
        typer.echo(f"{image} is taken for a label map. If it is none, pass --no-labels.")
        volume = read_labels(image)
    # The other field lies on the grid that this one leads to. Version 0.3.0 wrote no inverse.
    source = itk_fields.read_field_grid(other) if other.is_file() else None
    field = itk_fields.read_field(used)
    side, remedy = ("fixed", "leave out") if inverse else ("moving", "pass")
    if source and volume.grid.matches(field.grid) and not volume.grid.matches(source):
        raise ValueError(
            f"{image} is not on the {side} image's grid, but on the other one's already. To move "
            f"it from there, {remedy} --inverse"
        )
    warped = itk_fields.apply_field(field, volume, source)
    if _is_blank(warped.values) and not _is_blank(volume.values):
        raise ValueError(
            f"nothing of {image} lies where the {side} image did. If it lies as the other one did, "
            f"{remedy} --inverse"
        )
    outputs.write(out, lambda draft: write_volume(draft, warped))
    typer.echo(f"Wrote {out}")


def _is_blank(values: "Tensor") -> bool:
    low, high = values.aminmax()
    return bool(low == high)


def _looks_like_labels(values: "Tensor") -> bool:
    """Whether it holds whole numbers, in patches of one value. A CT's air is negative."""
    flat = values.flatten()
    if flat.min() < 0:
        return False
    marked = flat[1:] != flat.min()
    repeated = (marked & (flat[1:] == flat[:-1])).count_nonzero()
    return bool(repeated > marked.count_nonzero() / 2 and flat.frac().count_nonzero() == 0)
