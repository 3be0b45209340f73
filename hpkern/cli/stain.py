"""`hpkern stain`."""

import functools
import itertools
from pathlib import Path
from typing import Annotated, Literal

import typer

from hpkern.cli import batch
from hpkern.cli.errors import resumable
from hpkern.cli.options import Overwrite, Resume, Shard, chosen_device

app = typer.Typer(no_args_is_help=True, help="Work with stained histology images.")

_MAX_SHEET_ROWS = 200
_NORMALIZERS = {
    "macenko": "Macenko",
    "vahadane": "Vahadane",
    "reinhard": "Reinhard",
    "lut": "LUT",
    "network": "Network",
    "grayscale": "Grayscale",
}


@app.command()
def jitter(
    images: Annotated[
        list[Path],
        typer.Argument(help=f"Image files, or folders of them: up to {_MAX_SHEET_ROWS} images."),
    ],
    out: Annotated[Path, typer.Option(help="The folder that gets jitter.png.")],
    light: Annotated[float, typer.Option(help="The strength (sigma) of the light jitter.")] = 0.05,
    strong: Annotated[float, typer.Option(help="The strength of the strong jitter.")] = 0.2,
    density: Annotated[
        Literal["tellez", "beer-lambert"],
        typer.Option(
            help="How optical density is defined. For the same effect, beer-lambert needs about "
            "five times the strength."
        ),
    ] = "tellez",
    draws: Annotated[
        int, typer.Option(min=1, max=8, help="How many jittered copies to show at each strength.")
    ] = 3,
    size: Annotated[
        int, typer.Option(min=128, max=512, help="The longest side of each picture, in pixels.")
    ] = 192,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="The seed of the jitter.")] = 0,
    overwrite: Overwrite = False,
) -> None:
    """Write a contact sheet of images under light and strong HED jitter."""
    from hpkern._files import Outputs
    from hpkern.data.images import find_images, read_image

    paths, target = find_images(images), out / "jitter.png"
    if len(paths) > _MAX_SHEET_ROWS:
        raise ValueError(
            f"a sheet holds {_MAX_SHEET_ROWS} images at most, got {len(paths)}; name fewer"
        )
    outputs = Outputs([target], inputs=paths, overwrite=overwrite)
    batch.list_unused(images, paths, "it is not an image")

    import torch

    from hpkern.stain.sheet import contact_sheet

    torch.manual_seed(seed)
    named = ((path.name, read_image(path)) for path in paths)
    sheet = contact_sheet(named, {"light": light, "strong": strong}, density, draws, size)
    outputs.write(target, sheet.save)
    typer.echo(f"Wrote {target}")


@app.command()
@resumable()
def normalize(
    images: Annotated[list[Path], typer.Argument(help="Images or slides, or folders of them.")],
    out: Annotated[
        Path,
        typer.Option(
            help="The folder that gets a PNG for each image, an OME-TIFF for each slide, and "
            "pictures of them before and after."
        ),
    ],
    method: Annotated[
        Literal["macenko", "vahadane", "reinhard", "lut", "network", "grayscale"] | None,
        typer.Option(help="The kind of normaliser to fit.", show_default="macenko"),
    ] = None,
    template: Annotated[
        list[Path] | None,
        typer.Option(
            help="An image or a slide, or a folder of them, with the colours that you want. "
            "Without one, macenko and vahadane use the standard H&E stains."
        ),
    ] = None,
    one_slide: Annotated[
        bool | None,
        typer.Option(
            "--one-slide/--each-image",
            help="Measure all the inputs together, so that tiles of one slide show no seams, or "
            "measure each on its own. The default is each on its own, but images take the map "
            "from --load if that has measured a slide.",
        ),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(help="Also save the fitted normaliser in this file.")
    ] = None,
    load: Annotated[
        Path | None,
        typer.Option(help="Use a normaliser from --save, in place of --method and --template."),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, help="Training steps for --method network.", show_default=False),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32, help="The seed for training the network.")
    ] = 0,
    compression: Annotated[
        Literal["jpeg", "deflate"] | None,
        typer.Option(
            help="How to store a slide. deflate loses nothing, and is several times as large.",
            show_default="deflate if the slide was stored without loss, else jpeg",
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="Where to compute: cpu, cuda or cuda:N.")] = "cpu",
    shard: Shard = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Give images or whole slides the staining of a template."""
    job = batch.Batch(shard, resume, overwrite)
    _check_choice(method, template, load, steps)
    if save and save.suffix.lower() == ".png":
        raise ValueError(f"--save writes a state_dict, such as fitted.pt, got the name {save}")

    import torch
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from hpkern import stain
    from hpkern.bench.report import usable_device
    from hpkern.cli import stain_files
    from hpkern.data.slides.finding import find_images_and_slides
    from hpkern.data.tensor_files import save_tensors

    where = usable_device(device)
    if device == "cuda":
        where = torch.device(chosen_device(cpu=False))
    if save and (job.rank > 0 or (resume and save.exists())):
        save = None
    found, templates = find_images_and_slides(images), find_images_and_slides(template or [])
    results = stain_files.plan(images, found, out)
    sheet = job.summary(out / stain_files.SHEET_NAME)
    inputs = [*itertools.chain(*found, *templates), *filter(None, [load])]
    summaries = filter(None, [sheet if found.images else None, save])
    paths, outputs = job.plan(results, inputs, summaries)
    batch.list_unused([*images, *(template or [])], inputs, "it is not an image or a slide")
    slides = {path: results[path] for path in paths if path in found.slides}
    pngs = {path: results[path][0] for path in paths if path not in slides}

    console = Console(stderr=True)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as bar:
        if load:
            normalizer = stain_files.load_normalizer(load)
        else:
            torch.manual_seed(seed)
            options = {} if steps is None else {"steps": steps}
            normalizer = getattr(stain, _NORMALIZERS[method or "macenko"])(**options)
            fitting = bar.add_task("Fitting", total=None)
            tiles = stain_files.tiles_of([*templates.images, *templates.slides], templates, where)
            normalizer.fit(tiles if template else None)
            bar.remove_task(fitting)
        if one_slide is not None:
            measured = bar.track(results, description="Measuring")
            tiles = stain_files.tiles_of(measured, found, where, skip_bad=True)
            normalizer.fit_source(tiles if one_slide else None)
        if save:
            outputs.write(save, functools.partial(save_tensors, normalizer.state_dict()))
        outcomes = stain_files.normalize_files(normalizer, pngs, where, outputs)
        done = list(bar.track(outcomes, len(pngs), description="Normalising")) if pngs else []

    if pngs:
        typer.echo(f"{type(normalizer).__name__}({normalizer.extra_repr()})")
    if save:
        typer.echo(f"Wrote {save}")
    failures = stain_files.report(done, pngs, sheet, outputs) if pngs else 0
    if slides:
        from hpkern.cli.stain_slides import normalize_slides

        failed = normalize_slides(normalizer, bool(one_slide), slides, outputs, compression, where)
        typer.echo(f"Wrote {len(slides) - failed} of {len(slides)} slides to {out}")
        failures += failed
    if failures:
        raise typer.Exit(1)


def _check_choice(
    method: str | None, template: list[Path] | None, load: Path | None, steps: int | None
) -> None:
    if load and (method or template):
        raise ValueError("--load gives a fitted normaliser; leave out --method and --template")
    if method in ("reinhard", "lut", "network") and not template:
        raise ValueError(f"--method {method} needs --template, an image with the wanted colours")
    if method == "grayscale" and template:
        raise ValueError("--method grayscale takes no --template")
    if steps is not None and method != "network":
        raise ValueError("--steps is for --method network only")
