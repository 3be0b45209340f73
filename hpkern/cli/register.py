"""`hpkern register`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from hpkern.cli.options import Cpu, Overwrite, chosen_device


def register(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="[RUN] MOVING FIXED",
            help="The 3D image to warp, and the one to match, whose grid the results get. Before "
            "them may stand a run of `hpkern train registration`, whose network gives the start.",
        ),
    ],
    out: Annotated[Path, Option(help="The folder for the warped image, the fields and a picture.")],
    labels: Annotated[
        Path | None,
        Option(help="The moving image's labels, which are warped into warped_labels.nii.gz."),
    ] = None,
    fixed_labels: Annotated[
        Path | None, Option(help="The fixed image's labels, which are used only to print Dice.")
    ] = None,
    moving_mask: Annotated[
        Path | None, Option(help="On the moving image's grid. Where it is 0, that is ignored.")
    ] = None,
    fixed_mask: Annotated[Path | None, Option(help="The same for the fixed image.")] = None,
    transform: Annotated[
        Literal["rigid", "affine", "deformable"], Option(help="The last stage.")
    ] = "deformable",
    align: Annotated[
        Literal["affine", "headers", "centres"],
        Option(
            help="What the deformation starts from: a fitted affine map, the positions in the "
            "headers, or the centres of the volumes on one another."
        ),
    ] = "affine",
    mirror: Annotated[
        Literal["auto", "never", "always"],
        Option(help="Whether the affine map mirrors. auto does where that fits clearly better."),
    ] = "auto",
    similarity: Annotated[
        Literal["auto", "ncc", "mi"],
        Option(
            help="What the deformation maximises: local correlation or mutual information. auto "
            "takes the latter where the intensities are far from a linear relation."
        ),
    ] = "auto",
    refine: Annotated[
        bool, Option(help="With a run: optimise the network's field, or take it as it is.")
    ] = True,
    model: Annotated[
        str | None,
        Option(
            help="Which of the run's variants to use, such as bpca.",
            show_default="the best on validation",
        ),
    ] = None,
    any_size: Annotated[
        bool, Option("--any-size", help="Use the network on images far from its data's size.")
    ] = False,
    cpu: Cpu = False,
    overwrite: Overwrite = False,
) -> None:
    """Warp one volume onto another, and write the transforms for ITK and ANTs."""
    if len(paths) not in (2, 3):
        raise ValueError(f"expected MOVING FIXED or RUN MOVING FIXED, got {len(paths)} paths")
    run, moving, fixed = paths[0] if len(paths) == 3 else None, *paths[-2:]
    if fixed_labels and not labels:
        raise ValueError("--fixed-labels needs --labels, the moving image's, to compare with")
    if not run and (model or any_size or not refine):
        raise ValueError("--model, --any-size and --no-refine need a run before the two images")
    if run and transform != "deformable":
        raise ValueError(f"--transform {transform} uses no network; leave out the run")
    from hpkern.cli import register_files as files

    inputs = files.Files(moving, labels, moving_mask), files.Files(fixed, fixed_labels, fixed_mask)
    outputs = files.declare_outputs(out, inputs, overwrite)
    pair, device = (inputs[0].read(), inputs[1].read()), chosen_device(cpu)
    options = {"align": align, "mirror": mirror, "similarity": similarity}
    if run:
        options |= files.network_options(run, model, pair, device, align, refine, any_size)
    result = files.register_pair(pair, device, transform, options)
    files.report(result, pair)
    files.write_results(result, pair, outputs, out)
