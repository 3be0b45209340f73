"""The slides of `hpkern explain`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import typer

from hpkern._files import Outputs
from hpkern.cli import batch, slides
from hpkern.data.slides import Slide, SlideTiles
from hpkern.recipes.classification.predictor import Predictor
from hpkern.recipes.classification.slide_maps import explain_slide

_MIN_TISSUE = 0.1


def explain_slides(
    predictor: Predictor,
    results: Mapping[Path, Sequence[Path]],
    outputs: Outputs,
    tile: int | None,
    pixel_size: float | None,
    device: str,
) -> int:
    """Write each slide's picture, table and pyramid, and return how many slides failed."""

    def explain(slide: Slide, targets: tuple[Path, ...]) -> None:
        with batch.progress(slide.path) as show:
            tiles = SlideTiles(slide, tile or predictor.size, pixel_size, _MIN_TISSUE)
            maps = explain_slide(predictor, tiles, device, show)
        saves = maps.save_picture, maps.save_table, maps.save_pyramid
        outputs.write_together(dict(zip(targets, saves, strict=True)))
        width = tiles.extent[0]
        field = f"{width * slide.pixel_size[0]:.0f} µm" if slide.pixel_size else f"{width} pixels"
        shares = zip(predictor.classes, maps.shares(), strict=True)
        found = ", ".join(f"{share:.0%} {name}" for name, share in shares if share)
        line = f"{slide.path}\t{len(tiles)} tiles of {field}\t{found}\t{targets[0]}"
        typer.echo(typer.format_filename(line))

    return sum(not slides.work_on(path, targets, explain) for path, targets in results.items())
