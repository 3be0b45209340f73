"""`hpkern explain`."""

import functools
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpkern.cli import batch
from hpkern.cli.errors import resumable
from hpkern.cli.options import Cpu, Force, Overwrite, Resume, Shard, chosen_device

if TYPE_CHECKING:
    from hpkern._files import Outputs
    from hpkern.data.slides.finding import Found
    from hpkern.recipes.classification.predictor import Predictor

_SLIDE_ENDINGS = (".png", ".csv", ".maps.ome.tiff")


@resumable()
def explain(
    run: Annotated[
        Path,
        typer.Argument(
            help="A finished run of the cam-audit, transfer, mvt-ofml or segmentation recipe."
        ),
    ],
    images: Annotated[
        list[Path], typer.Argument(help="Images, slides or volumes, or folders of them.")
    ],
    out: Annotated[
        Path,
        typer.Option(
            help="The folder that gets a PNG for each image; a PNG, a table and a pyramid for each "
            "slide; or a NIfTI for each volume."
        ),
    ],
    model: Annotated[
        str | None,
        typer.Option(help="Which of the run's models to use.", show_default="the recipe's choice"),
    ] = None,
    top: Annotated[
        int, typer.Option(min=1, max=16, help="For an image, draw this many likeliest classes.")
    ] = 2,
    tile: Annotated[
        int | None,
        typer.Option(
            min=16,
            max=8192,
            help="The side of a slide's tiles, in pixels. Give that of the training images.",
            show_default="the network's input",
        ),
    ] = None,
    pixel_size: Annotated[
        float | None,
        typer.Option(
            help="The side of those pixels, in micrometres. Give that of the training images.",
            show_default="the slide's finest",
        ),
    ] = None,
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
    """Show a trained model's class activation maps for new images, slides or volumes."""
    job = batch.Batch(shard, resume, overwrite)

    from hpkern.recipes.runner.folder import recipe_of

    if recipe_of(run) == "segmentation":
        if tile or pixel_size is not None:
            raise ValueError(f"--tile and --pixel-size are for classifiers, and {run} is not one")
        from hpkern.cli.scans import explain_scans
        from hpkern.recipes.segmentation.predict import TrainedUNet

        network = TrainedUNet(run, model, chosen_device(cpu))
        return explain_scans(network, images, out, label, force, job)
    if label is not None:
        raise ValueError(f"--label is for segmentation runs, and {run} is not one")

    from hpkern.data.slides.finding import find_images_and_slides

    found = find_images_and_slides(images)
    if (tile or pixel_size is not None) and not found.slides:
        raise ValueError("--tile and --pixel-size are for whole slides, and no input is one")
    results, inputs = _results(found, out), [*itertools.chain(*found)]
    paths, outputs = job.plan(results, inputs)
    batch.list_unused(images, inputs, "it is not an image or a slide")

    from hpkern.recipes.classification.predictor import load_predictor

    predictor, device = load_predictor(run, model), chosen_device(cpu)
    typer.echo(f"Model: {predictor}", err=True)
    slides = {path: results[path] for path in paths if path in found.slides}
    pngs = {path: results[path][0] for path in paths if path not in slides}
    failures = _explain_images(predictor, pngs, outputs, top, device)
    if slides:
        from hpkern.cli.explain_slides import explain_slides

        failures += explain_slides(predictor, slides, outputs, tile, pixel_size, device)
    if failures:
        raise ValueError(f"{failures} of {len(paths)} images were skipped")


def _results(found: "Found", out: Path) -> dict[Path, list[Path]]:
    from hpkern.data.slides.finding import stem_of

    def stem(path: Path) -> str:
        return stem_of(path) if path in found.slides else path.stem

    stems = batch.flat_targets([*found.images, *found.slides], out, "", stem)
    results = {path: [each.with_name(f"{each.name}.png")] for path, each in stems.items()}
    if found.slides:
        from hpkern.cli.slides import results_of

        for path in stems.keys() & found.slides:
            results[path] = results_of(path, stems[path], _SLIDE_ENDINGS)
    return results


def _explain_images(
    predictor: "Predictor", targets: dict[Path, Path], outputs: "Outputs", top: int, device: str
) -> int:
    """Return how many failed."""
    from hpkern.recipes.classification.sheets import explain_file

    failures = 0
    for path, target in targets.items():
        try:
            name, probability, sheet = explain_file(predictor, path, top, device)
        except (ValueError, OSError) as error:
            batch.list_skipped(path, error)
            failures += 1
            continue
        outputs.write(target, functools.partial(sheet.save, compress_level=1))
        shown, written = map(typer.format_filename, (path, target))
        typer.echo(f"{shown}\t{name}\t{probability:.3f}\t{written}")
    return failures
