"""`hpkern apply`."""

import warnings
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
        bool, typer.Option("--labels", help="It is a label map: take the nearest voxel.")
    ] = False,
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
    if not labels and _looks_like_labels(volume.values):
        warnings.warn(f"{image} looks like a label map, which needs --labels", stacklevel=1)
    # The other field lies on the grid that this one leads to. Version 0.3.0 wrote no inverse.
    source = itk_fields.read_field_grid(other) if other.is_file() else None
    warped = itk_fields.apply_field(itk_fields.read_field(used), volume, source)
    if _is_blank(warped.values) and not _is_blank(volume.values):
        side, remedy = ("fixed", "leave out") if inverse else ("moving", "pass")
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
    """Whether it holds whole numbers, in patches of one value."""
    flat = values.flatten()
    marked = flat[1:] != flat.min()
    repeated = (marked & (flat[1:] == flat[:-1])).count_nonzero()
    return bool(repeated > marked.count_nonzero() / 2 and flat.frac().count_nonzero() == 0)
