"""`hpkern segment`."""

from pathlib import Path
from typing import Annotated

import typer

from hpkern.cli.devices import Cpu, chosen_device


def segment(
    run: Annotated[Path, typer.Argument(help="A folder from `hpkern train segmentation`.")],
    image: Annotated[Path, typer.Argument(help="A 3D image, such as a NIfTI file.")],
    out: Annotated[Path, typer.Option(help="The label map: .nii.gz, .nii or .mgz.")],
    model: Annotated[
        str | None,
        typer.Option(
            help="A pool, or a training such as bpca/seed0.", show_default="best validated"
        ),
    ] = None,
    cpu: Cpu = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the label map.")] = False,
) -> None:
    """Label a new volume, in its own grid, with a trained U-Net."""
    from hpkern import _files
    from hpkern.data.volume_files import check_volume_name, read_volume, write_volume

    check_volume_name(out)
    _files.check_targets([out], [image], overwrite)
    volume = read_volume(image)
    with _files.writing(out, overwrite) as draft:
        from hpkern.recipes.segmentation.predict import TrainedUNet

        network = TrainedUNet(run, model, chosen_device(cpu))
        write_volume(draft, network(volume))
    typer.echo(f"Wrote {out}, labelled by {network.name}")
