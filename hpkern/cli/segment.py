"""`hpkern segment`."""

from pathlib import Path
from typing import Annotated

import typer

from hpkern.cli import batch
from hpkern.cli.errors import resumable
from hpkern.cli.options import Cpu, Force, Overwrite, Resume, Shard, chosen_device


@resumable()
def segment(
    run: Annotated[Path, typer.Argument(help="A finished run of `hpkern train segmentation`.")],
    images: Annotated[
        list[Path],
        typer.Argument(help="Volumes, DICOM series, folders of either, or CSV files of them."),
    ],
    out: Annotated[
        Path,
        typer.Option(
            help="The folder that gets each scan's label map, in the scan's own format. For one "
            "scan it may be a file, such as labels.nii.gz."
        ),
    ],
    labels: Annotated[
        Path | None,
        typer.Option(help="The true label map, or a folder of them, to score the results against."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="Which network to use: a kind of pooling such as bpca, or one training such as "
            "bpca/seed0.",
            show_default="the best on validation",
        ),
    ] = None,
    force: Force = False,
    cpu: Cpu = False,
    shard: Shard = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Label new volumes, each in its own grid, with a trained U-Net."""
    job = batch.Batch(shard, resume, overwrite)

    from hpkern.cli.scans import segment_scans
    from hpkern.recipes.segmentation.predict import TrainedUNet

    network = TrainedUNet(run, model, chosen_device(cpu))
    segment_scans(network, images, out, labels, force, job)
