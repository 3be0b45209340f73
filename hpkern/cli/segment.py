"""`hpkern segment`."""

from pathlib import Path
from typing import Annotated

import typer

from hpkern.cli.options import Cpu, Overwrite, chosen_device


def segment(
    run: Annotated[Path, typer.Argument(help="A finished run of `hpkern train segmentation`.")],
    image: Annotated[Path, typer.Argument(help="The 3D image to label, such as a NIfTI file.")],
    out: Annotated[Path, typer.Option(help="The label map to write: .nii.gz, .nii or .mgz.")],
    model: Annotated[
        str | None,
        typer.Option(
            help="Which network to use: a kind of pooling such as bpca, or one training such as "
            "bpca/seed0.",
            show_default="the best on validation",
        ),
    ] = None,
    cpu: Cpu = False,
    overwrite: Overwrite = False,
) -> None:
    """Label a new volume, in its own grid, with a trained U-Net."""
    from hpkern._files import Outputs, check_suffix
    from hpkern.data.volumes import read_volume, write_volume
    from hpkern.data.volumes.formats import WRITTEN_SUFFIXES

    check_suffix(out, WRITTEN_SUFFIXES)
    outputs = Outputs([out], inputs=[image], overwrite=overwrite)
    volume = read_volume(image)

    from hpkern.recipes.segmentation.predict import TrainedUNet

    network = TrainedUNet(run, model, chosen_device(cpu))
    labels = network(volume)
    outputs.write(out, lambda draft: write_volume(draft, labels))
    typer.echo(f"Wrote {out}, labelled by {network.name}")
