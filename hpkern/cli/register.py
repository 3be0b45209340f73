"""`hpkern register`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from hpkern.cli.options import Cpu, Overwrite, chosen_device


def register(
    run: Annotated[Path, typer.Argument(help="A finished run of `hpkern train registration`.")],
    moving: Annotated[Path, typer.Argument(help="The 3D image to warp.")],
    fixed: Annotated[Path, typer.Argument(help="The 3D image to match. Results get its grid.")],
    out: Annotated[Path, typer.Option(help="The folder for warped.nii.gz and field.nii.gz.")],
    labels: Annotated[
        Path | None,
        typer.Option(help="The moving image's labels, which are warped into warped_labels.nii.gz."),
    ] = None,
    fixed_labels: Annotated[
        Path | None,
        typer.Option(help="The fixed image's labels, which are used only to print Dice."),
    ] = None,
    align: Annotated[
        Literal["affine", "headers", "centres"],
        typer.Option(
            help="How to place the pair before the network sees it: fit an affine map, trust the "
            "positions in the headers, or put the centres of the volumes on one another."
        ),
    ] = "affine",
    model: Annotated[
        str | None,
        typer.Option(
            help="Which of the run's variants to use, such as bpca.",
            show_default="the best on validation",
        ),
    ] = None,
    any_size: Annotated[
        bool, typer.Option("--any-size", help="Accept images far from the training data's size.")
    ] = False,
    cpu: Cpu = False,
    overwrite: Overwrite = False,
) -> None:
    """Warp one volume onto another, and write the field for ITK and ANTs."""
    if fixed_labels and not labels:
        raise ValueError("--fixed-labels needs --labels, the moving image's, to compare with")
    from hpkern.recipes.registration.predict import register_files

    device = chosen_device(cpu)
    for line in register_files(
        run, moving, fixed, out, labels, fixed_labels, align, model, overwrite, device, any_size
    ):
        typer.echo(line)
