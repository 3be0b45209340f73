"""`hpkern nnunet`."""

from pathlib import Path
from typing import Annotated

import typer

from hpkern.cli import batch
from hpkern.cli.errors import resumable
from hpkern.cli.options import Cpu, Overwrite, Resume, Shard, chosen_device

app = typer.Typer(no_args_is_help=True, help="Train and predict with nnU-Net, sooner.")


@app.command()
def trainers() -> None:
    """Print the folder of hpkern's trainers, to set as nnUNet_extTrainer."""
    from hpkern.integrations.nnunet import TRAINER_FOLDER

    typer.echo(TRAINER_FOLDER)


@app.command()
@resumable()
def predict(
    model_folder: Annotated[
        Path, typer.Argument(help="An nnU-Net model: the folder with plans.json and fold_0.")
    ],
    images: Annotated[
        list[Path], typer.Argument(help="Scans or folders. Channels are NAME_0000, NAME_0001, etc.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for the label maps.")],
    fold: Annotated[
        list[str] | None,
        typer.Option(
            help="A fold to use: a number, or all. Repeat it to average several.",
            show_default="every numbered one",
        ),
    ] = None,
    checkpoint: Annotated[
        str, typer.Option(help="The weights' file in each fold.")
    ] = "checkpoint_final.pth",
    mirroring: Annotated[
        bool, typer.Option(help="Average over the mirror images that training allowed.")
    ] = True,
    step_size: Annotated[
        float, typer.Option(help="The step between windows, as a fraction of their size.")
    ] = 0.5,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Also write what nnUNetv2_ensemble reads.")
    ] = False,
    previous_stage: Annotated[
        Path | None, typer.Option(help="For a cascade, the folder of the earlier stage's labels.")
    ] = None,
    workers: Annotated[
        int, typer.Option(min=1, help="How many scans are read or written beside the prediction.")
    ] = 3,
    cpu: Cpu = False,
    shard: Shard = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Label scans with an nnU-Net model, as nnUNetv2_predict does."""
    if not 0 < step_size <= 1:
        raise ValueError(f"--step-size must be above 0 and at most 1, got {step_size}")
    share = batch.Batch(shard, resume, overwrite)

    import nnunetv2  # noqa: F401  # first, so that its absence names the right extra

    from hpkern.cli import nnunet_files
    from hpkern.integrations.nnunet.model import Model

    folds = nnunet_files.choose_folds(model_folder, checkpoint, fold)
    model = Model(model_folder, folds, checkpoint, chosen_device(cpu), step_size, mirroring)
    jobs = nnunet_files.plan_jobs(model, images, out, probabilities, previous_stage)
    jobs, outputs = nnunet_files.open_outputs(model, jobs, out, share)
    typer.echo(f"Labelling {len(jobs)} scans with fold {', '.join(folds)}")
    written = nnunet_files.label_scans(model, jobs, outputs, workers)
    typer.echo(f"Wrote {written} of {len(jobs)} label maps to {out}")
    if written < len(jobs):
        raise typer.Exit(1)
