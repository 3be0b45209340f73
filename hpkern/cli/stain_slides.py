"""The slides of `hpkern stain normalize`."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import typer
from PIL import Image
from torch import Tensor

from hpkern._files import Outputs
from hpkern.cli import batch, slides
from hpkern.cli.stain_files import unchanged_because
from hpkern.data.slides import Slide, normalize_slide, sample_tissue
from hpkern.data.slides.pyramids import Compression
from hpkern.stain.network import Network
from hpkern.stain.normalizer import Normalizer
from hpkern.stain.sheet import slide_before_and_after
from hpkern.stain.survey import Survey
from hpkern.stain.tissue import NoTissueError

_DETAILS = 2  # The tiles that the picture shows at full resolution.


def tissue_of(path: Path, device: torch.device) -> list[Tensor]:
    """A sample of tiles from every scene."""
    return [tile.to(device) for slide in slides.scenes_of(path) for tile in sample_tissue(slide)]


def normalize_slides(
    normalizer: Normalizer,
    is_measured: bool,
    results: Mapping[Path, Sequence[Path]],
    outputs: Outputs,
    compression: Compression | None,
    device: torch.device,
) -> int:
    """Write each slide and its picture, and return how many slides failed.

    Args:
        is_measured: Whether the normaliser has measured the slides already, all together.
    """

    def normalize(slide: Slide, targets: tuple[Path, ...]) -> None:
        with batch.progress(slide.path) as show:
            tiles, fitted, unchanged = sample_tissue(slide), None, None
            try:
                fitted = normalizer if is_measured else _measuring(normalizer, tiles)
            except NoTissueError as error:
                unchanged = unchanged_because(normalizer, error.is_foreign)
            pairs = [_before_and_after(fitted, tile, device) for tile in tiles[:_DETAILS]]

            def save_slide(draft: Path) -> None:
                pairs.insert(0, normalize_slide(slide, fitted, draft, compression, device, show))

            def save_picture(draft: Path) -> None:
                slide_before_and_after(pairs).save(draft, compress_level=1)

            outputs.write_together(dict(zip(targets, (save_slide, save_picture), strict=True)))
        if unchanged:
            typer.echo(f"{unchanged}, so left unchanged: {typer.format_filename(slide.path)}")
        typer.echo(typer.format_filename(f"Wrote {targets[0]} and {targets[1].name}"))

    return sum(not slides.work_on(path, targets, normalize) for path, targets in results.items())


def _before_and_after(
    normalizer: Normalizer | None, tile: Tensor, device: torch.device
) -> tuple[Image.Image, ...]:
    result = normalizer.normalize_part(tile[None].to(device))[0].cpu() if normalizer else tile
    return tuple(Image.fromarray(each.movedim(0, -1).numpy()) for each in (tile, result))


def _measuring(normalizer: Normalizer, tiles: list[Tensor]) -> Normalizer:
    """One that has measured the slide. Raises if that has no tissue of the template's kind."""
    if isinstance(normalizer, Network):  # It measures nothing, but would repaint any stain.
        survey = Survey([normalizer.staining], "source")
        for _ in survey.usable_images(tile[None] for tile in tiles):
            pass
        survey.staining()
    return copy.copy(normalizer).fit_source(tiles)
