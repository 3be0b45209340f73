"""The files of `hpkern stain normalize`: where results go, and working through the images."""

import dataclasses
import functools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import typer
from PIL import Image
from torch import Tensor

from hpkern._files import Outputs
from hpkern.cli import batch
from hpkern.cli.errors import describe
from hpkern.data.images import read_image
from hpkern.data.slides.finding import Found, stem_of
from hpkern.data.tensor_files import load_tensors
from hpkern.stain import tissue
from hpkern.stain.normalizer import Normalizer
from hpkern.stain.sheet import before_and_after, thumbnail

SHEET_NAME = "before-after.png"

_SLIDE_ENDINGS = (".ome.tiff", ".before-after.png")
_SHEET_PAIRS, _SHEET_SIZE = 24, 192
_MAX_THREADS = 8  # each holds an image and its result
_FILES_IN_FLIGHT = 256


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What became of one file. `unchanged` says why, and those on the sheet have `thumbnails`."""

    source: Path
    error: str | None = None
    unchanged: str | None = None
    thumbnails: tuple[Image.Image, ...] = ()


def plan(named: Sequence[Path], found: Found, out: Path) -> dict[Path, list[Path]]:
    """Each image's PNG in `out`, then each slide's files. The tree below a folder is kept."""
    if out.is_dir():
        _refuse_inputs_in(out, named, [*found.images, *found.slides])
    pngs = batch.nested_targets(named, found.images, out, ".png", Path(SHEET_NAME).stem)
    results = {path: [target] for path, target in pngs.items()}
    if found.slides:
        from hpkern.cli.slides import results_of

        stems = batch.nested_targets(named, found.slides, out, "", "", stem_of)
        results |= {path: results_of(path, stem, _SLIDE_ENDINGS) for path, stem in stems.items()}
    return results


def _refuse_inputs_in(out: Path, named: Sequence[Path], inputs: Sequence[Path]) -> None:
    place = out.resolve()
    for folder in filter(Path.is_dir, named):
        own = (path for path in inputs if path.is_relative_to(folder))
        is_inside = place.is_relative_to(folder.resolve())
        if is_inside and any(path.resolve().is_relative_to(place) for path in own):
            raise ValueError(
                f"--out {out} holds images that are inputs too, as part of {folder}; "
                "choose a folder outside it"
            )


def load_image(path: Path, device: torch.device) -> Tensor:
    return torch.from_numpy(read_image(path)).to(device).movedim(-1, 0)


def tiles_of(
    paths: Iterable[Path], found: Found, device: torch.device, skip_bad: bool = False
) -> Iterator[Tensor]:
    """Each image, and a sample of each slide. What `skip_bad` leaves out is listed in its turn."""
    slides = set(found.slides)
    for path in paths:
        try:
            if path in slides:
                from hpkern.cli.stain_slides import tissue_of

                tiles = tissue_of(path, device)
            else:
                tiles = [load_image(path, device)]
        except Exception:
            if skip_bad:
                continue
            raise
        yield from tiles


def load_normalizer(path: Path) -> Normalizer:
    state = load_tensors(path)
    try:
        normalizer = Normalizer.from_state_dict(state)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    if not normalizer.is_fitted:
        raise ValueError(f"cannot use {path}: it was saved before it was fitted")
    return normalizer


def normalize_files(
    normalizer: Normalizer, targets: dict[Path, Path], device: torch.device, outputs: Outputs
) -> Iterator[Outcome]:
    """Yield each file's outcome, in order. A bad image is skipped, but a failed write raises.

    Decoding and encoding take most of the time, so threads share the files.
    """
    sources, normalizer_lock = list(targets), threading.Lock()
    shown = set(sources[:: math.ceil(len(sources) / _SHEET_PAIRS) or 1])

    def process(source: Path) -> Outcome:
        try:
            image = load_image(source, device)
            with normalizer_lock:
                result, is_unchanged = normalizer(image, return_blank=True)
            unchanged = _why_unchanged(normalizer, image) if is_unchanged else None
            before, after = (each.movedim(0, -1).cpu().numpy() for each in (image, result))
        except Exception as error:  # a decoder can raise anything, and one image can exhaust memory
            return Outcome(source, describe(error))
        # Tissue hardly compresses, and the default level takes several times as long.
        save = functools.partial(Image.fromarray(after).save, compress_level=1)
        outputs.write(targets[source], save)
        pair = (before, after) if source in shown else ()
        return Outcome(source, None, unchanged, tuple(thumbnail(x, _SHEET_SIZE) for x in pair))

    with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as threads:
        for first in range(0, len(sources), _FILES_IN_FLIGHT):
            yield from threads.map(process, sources[first : first + _FILES_IN_FLIGHT])


def _why_unchanged(normalizer: Normalizer, image: Tensor) -> str:
    return unchanged_because(normalizer, tissue.judge(image[None], normalizer.staining).foreign[0])


def unchanged_because(normalizer: Normalizer, is_foreign: bool) -> str:
    return f"Mostly blood or not {normalizer.staining.name}" if is_foreign else "Blank"


def report(
    outcomes: Sequence[Outcome], targets: dict[Path, Path], sheet: Path, outputs: Outputs
) -> int:
    """Print what happened and write the sheet. Return how many files failed."""
    pairs = []
    for each in outcomes:
        if each.error:
            batch.list_skipped(each.source, each.error)
        elif each.unchanged:
            typer.echo(f"{each.unchanged}, so left unchanged: {typer.format_filename(each.source)}")
        if each.thumbnails:
            name = typer.format_filename(targets[each.source].relative_to(sheet.parent))
            pairs.append((f"{name} (unchanged)" if each.unchanged else name, each.thumbnails))
    written = sum(each.error is None for each in outcomes)
    typer.echo(f"Wrote {written} of {len(outcomes)} images to {sheet.parent}")
    if pairs:
        outputs.write(sheet, before_and_after(pairs, _SHEET_SIZE).save)
        typer.echo(f"Wrote {sheet}")
    return len(outcomes) - written
