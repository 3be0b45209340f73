"""The files of `hpkern stain normalize`: where results go, and working through the images."""

import dataclasses
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import typer
from PIL import Image
from torch import Tensor

from hpkern import _files
from hpkern.data.images import find_images, read_image
from hpkern.stain.normalizer import Normalizer
from hpkern.stain.sheet import before_and_after, thumbnail

SHEET_NAME = "before-after.png"

_SHEET_PAIRS, _SHEET_SIZE = 24, 192
_MOST_THREADS = 8  # each holds an image and its result
_FILES_IN_FLIGHT = 256


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What became of one file. Those chosen for the sheet have `thumbnails`."""

    source: Path
    error: str | None = None
    blank: bool = False
    thumbnails: tuple[Image.Image, ...] = ()


def plan(named: Sequence[Path], out: Path) -> dict[Path, Path]:
    """Each image's PNG in `out`. The tree below a folder is kept."""
    given = {_files.absolute(path): path for path in named}
    places: dict[Path, tuple[Path, Path]] = {}
    for (whole, path), label in zip(given.items(), _labels(list(given)), strict=True):
        if out.is_dir() and out.resolve().is_relative_to(whole):
            _refuse_images_in(out, path)
        for image in find_images([path]):
            places.setdefault(_files.absolute(image), (image, label / image.relative_to(path)))

    taken, targets = {Path(SHEET_NAME).stem}, {}
    # PNGs choose first, so that they keep their names.
    for image, place in sorted(places.values(), key=lambda pair: pair[1].suffix != ".png"):
        stem = _files.take_name(taken, str(place.parent / place.stem), str(place))
        targets[image] = out / f"{stem}.png"
    return {image: targets[image] for image, _ in places.values()}


def _labels(paths: Sequence[Path]) -> list[Path]:
    """The shortest ends that tell distinct absolute paths apart. A lone folder needs none."""
    if len(paths) == 1 and paths[0].is_dir():
        return [Path()]
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        labels = [Path(*path.parts[1:][-depth:]) for path in paths]
        if len(set(labels)) == len(paths):
            break
    return labels


def _refuse_images_in(out: Path, folder: Path) -> None:
    if any(path.resolve().is_relative_to(out.resolve()) for path in find_images([folder])):
        raise ValueError(
            f"--out {out} holds images that are inputs too, as part of {folder}; "
            "choose a folder outside it"
        )


def load_image(path: Path, device: torch.device) -> Tensor:
    return torch.from_numpy(read_image(path)).to(device).movedim(-1, 0)


def readable_images(paths: Iterable[Path], device: torch.device) -> Iterator[Tensor]:
    """The others are left out here, and reported by `normalize_files`."""
    for path in paths:
        try:
            image = load_image(path, device)
        except Exception:
            continue
        yield image


def load_normalizer(path: Path) -> Normalizer:
    with path.open("rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise ValueError(f"cannot load {path}: it is damaged, or no state_dict") from error
    try:
        normalizer = Normalizer.from_state_dict(state)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    if not normalizer.is_fitted:
        raise ValueError(f"cannot use {path}: it was saved before it was fitted")
    return normalizer


def normalize_files(
    normalizer: Normalizer, targets: dict[Path, Path], device: torch.device, overwrite: bool
) -> Iterator[Outcome]:
    """In order. Decoding and encoding take most of the time, so threads share the files."""
    sources, turn = list(targets), threading.Lock()
    shown = {sources[index * len(sources) // _SHEET_PAIRS] for index in range(_SHEET_PAIRS)}

    def process(source: Path) -> Outcome:
        try:
            image = load_image(source, device)
            with turn:
                result, blank = normalizer(image, return_blank=True)
            before, after = (each.movedim(0, -1).cpu().numpy() for each in (image, result))
            with _files.writing(targets[source], overwrite) as draft:
                # Tissue hardly compresses, and the default level takes several times as long.
                Image.fromarray(after).save(draft, compress_level=1)
        except Exception as error:  # a decoder can raise anything, and one image can exhaust memory
            return Outcome(
                source, str(error) if str(source) in str(error) else f"{source}: {error}"
            )
        pair = (before, after) if source in shown else ()
        return Outcome(source, None, bool(blank), tuple(thumbnail(x, _SHEET_SIZE) for x in pair))

    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as threads:
        for first in range(0, len(sources), _FILES_IN_FLIGHT):
            yield from threads.map(process, sources[first : first + _FILES_IN_FLIGHT])


def report(
    outcomes: Sequence[Outcome], targets: dict[Path, Path], sheet: Path, overwrite: bool
) -> None:
    """Print what happened and write the sheet. Any failed file fails the command."""
    pairs = []
    for each in outcomes:
        if each.error:
            typer.echo(f"Error: {each.error}", err=True)
        elif each.blank:
            typer.echo(f"Blank, so left unchanged: {typer.format_filename(each.source)}")
        if each.thumbnails:
            name = typer.format_filename(targets[each.source].relative_to(sheet.parent))
            pairs.append((name + " (blank)" * each.blank, each.thumbnails))
    written = sum(each.error is None for each in outcomes)
    typer.echo(f"Wrote {written} of {len(outcomes)} images to {sheet.parent}")
    if pairs:
        with _files.writing(sheet, overwrite) as draft:
            before_and_after(pairs, _SHEET_SIZE).save(draft)
        typer.echo(f"Wrote {sheet}")
    if written < len(outcomes):
        raise typer.Exit(1)
