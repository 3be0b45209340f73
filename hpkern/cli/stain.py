"""`hpkern stain`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from hpkern import _files

app = typer.Typer(no_args_is_help=True, help="Work with stained histology images.")

_MOST_ROWS = 200
_KINDS = {
    "macenko": "Macenko",
    "reinhard": "Reinhard",
    "lut": "LUT",
    "network": "Network",
    "grayscale": "Grayscale",
}


@app.command()
def jitter(
    images: Annotated[
        list[Path], typer.Argument(help=f"Files or folders; {_MOST_ROWS} images at most.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for jitter.png.")],
    light: Annotated[float, typer.Option(help="The first sigma.")] = 0.05,
    strong: Annotated[float, typer.Option(help="The second sigma.")] = 0.2,
    density: Annotated[
        Literal["tellez", "beer-lambert"],
        typer.Option(help="beer-lambert needs about 5× the sigma."),
    ] = "tellez",
    draws: Annotated[int, typer.Option(min=1, max=8, help="Copies at each strength.")] = 3,
    size: Annotated[int, typer.Option(min=128, max=512, help="The longest side of a copy.")] = 192,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Repeats the draws.")] = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace jitter.png.")] = False,
) -> None:
    """Write a contact sheet of images under light and strong HED jitter."""
    from hpkern.data.images import find_images, read_image

    paths, target = find_images(images), out / "jitter.png"
    if len(paths) > _MOST_ROWS:
        raise ValueError(f"a sheet holds {_MOST_ROWS} images at most, got {len(paths)}; name fewer")
    _files.require_folder(out)
    with _files.writing(target, overwrite) as draft:
        import torch

        from hpkern.stain.sheet import contact_sheet

        torch.manual_seed(seed)
        named = ((path.name, read_image(path)) for path in paths)
        contact_sheet(named, {"light": light, "strong": strong}, density, draws, size).save(draft)
    typer.echo(f"Wrote {target}")


@app.command()
def normalize(
    images: Annotated[list[Path], typer.Argument(help="Files or folders.")],
    out: Annotated[Path, typer.Option(help="The folder for the PNGs and before-after.png.")],
    method: Annotated[
        Literal["macenko", "reinhard", "lut", "network", "grayscale"] | None,
        typer.Option(help="macenko, unless you --load one.", show_default=False),
    ] = None,
    template: Annotated[
        list[Path] | None,
        typer.Option(help="A file or folder with the wanted colours. Macenko can do without."),
    ] = None,
    one_slide: Annotated[
        bool | None,
        typer.Option(
            "--one-slide/--each-image",
            help="Measure the images together, so that tiles show no seams, or each on its own "
            "(the default, unless a loaded normaliser has measured a slide).",
        ),
    ] = None,
    save: Annotated[Path | None, typer.Option(help="A file for the fitted normaliser.")] = None,
    load: Annotated[
        Path | None, typer.Option(help="Such a file, in place of --method and --template.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="The network's training steps.", show_default=False)
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Repeats that training.")] = 0,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace earlier results; never inputs.")
    ] = False,
) -> None:
    """Give images the staining of a template, and write a before-and-after sheet."""
    _files.require_folder(out)
    _check_choice(method, template, load, steps)
    if save and save.suffix.lower() == ".png":
        raise ValueError(f"--save writes a state_dict, such as fitted.pt, got the name {save}")

    import torch
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from hpkern import stain
    from hpkern.bench.report import usable_device
    from hpkern.cli import stain_files as job
    from hpkern.data.images import find_images

    where, templates = usable_device(device), find_images(template or [])
    targets, sheet = job.plan(images, out), out / job.SHEET_NAME
    results = [*targets.values(), sheet, *filter(None, [save])]
    _files.check_targets(results, [*targets, *templates, *filter(None, [load])], overwrite)
    if save:
        _files.prepare_output(save, overwrite)

    console = Console(stderr=True)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as bar:
        if load:
            normalizer = job.load_normalizer(load)
        else:
            torch.manual_seed(seed)
            options = {} if steps is None else {"steps": steps}
            normalizer = getattr(stain, _KINDS[method or "macenko"])(**options)
            fitting = bar.add_task("Fitting", total=None)
            normalizer.fit((job.load_image(x, where) for x in templates) if templates else None)
            bar.remove_task(fitting)
        if one_slide is not None:
            tiles = job.readable_images(bar.track(targets, description="Measuring"), where)
            normalizer.fit_source(tiles if one_slide else None)
        if save:
            with _files.writing(save, overwrite) as draft:
                torch.save(normalizer.state_dict(), draft)
        out.mkdir(parents=True, exist_ok=True)
        outcomes = job.normalize_files(normalizer, targets, where, overwrite)
        done = list(bar.track(outcomes, len(targets), description="Normalising"))

    typer.echo(f"{type(normalizer).__name__}({normalizer.extra_repr()})")
    if save:
        typer.echo(f"Wrote {save}")
    job.report(done, targets, sheet, overwrite)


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
