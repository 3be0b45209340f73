"""`hpkern explain`."""

from pathlib import Path
from typing import Annotated

import typer

from hpkern.cli.devices import Cpu, chosen_device


def explain(
    run: Annotated[Path, typer.Argument(help="A run of cam-audit, transfer or mvt-ofml.")],
    images: Annotated[list[Path], typer.Argument(help="Files, or folders of them.")],
    out: Annotated[Path, typer.Option(help="The folder for the pictures, one PNG an image.")],
    model: Annotated[
        str | None,
        typer.Option(help="One of the run's models.", show_default="the recipe's choice"),
    ] = None,
    top: Annotated[int, typer.Option(min=1, max=16, help="Maps of the likeliest classes.")] = 2,
    cpu: Cpu = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace old pictures.")] = False,
) -> None:
    """Classify new images with a trained model, and draw its class activation maps."""
    from hpkern import _files
    from hpkern.data.images import find_images

    targets = _files.png_for_each(find_images(images), out, overwrite)

    from hpkern.recipes.classification.predictor import load_predictor
    from hpkern.recipes.classification.sheets import explain_file

    predictor, device, failures = load_predictor(run, model), chosen_device(cpu), 0
    typer.echo(f"Model: {predictor}", err=True)
    for path, target in targets.items():
        try:
            name, probability, sheet = explain_file(predictor, path, top, device)
            with _files.writing(target, overwrite) as draft:
                sheet.save(draft, compress_level=1)
        except (ValueError, OSError) as error:
            typer.echo(f"Skipped: {error}", err=True)
            failures += 1
        else:
            shown, written = map(typer.format_filename, (path, target))
            typer.echo(f"{shown}\t{name}\t{probability:.3f}\t{written}")
    if failures:
        raise ValueError(f"{failures} of {len(targets)} images were skipped")
