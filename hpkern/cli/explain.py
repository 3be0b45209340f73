"""`hpkern explain`."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from hpkern.cli import batch
from hpkern.cli.options import Cpu, Force, Overwrite, Resume, Shard, chosen_device


@batch.resumable()
def explain(
    run: Annotated[
        Path,
        typer.Argument(
            help="A finished run of the cam-audit, transfer, mvt-ofml or segmentation recipe."
        ),
    ],
    images: Annotated[list[Path], typer.Argument(help="Images or volumes, or folders of them.")],
    out: Annotated[
        Path,
        typer.Option(help="The folder that gets a PNG for each image, or a NIfTI for each volume."),
    ],
    model: Annotated[
        str | None,
        typer.Option(help="Which of the run's models to use.", show_default="the recipe's choice"),
    ] = None,
    top: Annotated[
        int, typer.Option(min=1, max=16, help="Draw the maps of this many likeliest classes.")
    ] = 2,
    label: Annotated[
        str | None,
        typer.Option(
            help="For a segmentation run, the name or id of the label to explain.",
            show_default="all",
        ),
    ] = None,
    force: Force = False,
    cpu: Cpu = False,
    shard: Shard = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Show a trained model's class activation maps for new images or volumes."""
    job = batch.Batch(shard, resume, overwrite)

    from hpkern.recipes.runner.folder import recipe_of

    if recipe_of(run) == "segmentation":
        from hpkern.cli.scans import explain_scans
        from hpkern.recipes.segmentation.predict import TrainedUNet

        network = TrainedUNet(run, model, chosen_device(cpu))
        return explain_scans(network, images, out, label, force, job)
    if label is not None:
        raise ValueError(f"--label is for segmentation runs, and {run} is not one")

    from hpkern.data.images import find_images

    targets = batch.flat_targets(find_images(images), out, ".png")
    paths, outputs = job.plan({path: [target] for path, target in targets.items()}, targets)
    batch.list_unused(images, targets, "it is not an image")

    from hpkern.recipes.classification.predictor import load_predictor
    from hpkern.recipes.classification.sheets import explain_file

    predictor, device, failures = load_predictor(run, model), chosen_device(cpu), 0
    typer.echo(f"Model: {predictor}", err=True)
    for path in paths:
        target = targets[path]
        try:
            name, probability, sheet = explain_file(predictor, path, top, device)
        except (ValueError, OSError) as error:
            batch.list_skipped(path, error)
            failures += 1
            continue
        outputs.write(target, functools.partial(sheet.save, compress_level=1))
        shown, written = map(typer.format_filename, (path, target))
        typer.echo(f"{shown}\t{name}\t{probability:.3f}\t{written}")
    if failures:
        raise ValueError(f"{failures} of {len(paths)} images were skipped")
