"""What the commands that take whole slides share. Importing this needs the `slides` extra."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hpkern._files import WriteError
from hpkern.cli import batch
from hpkern.data.slides.slide import Slide

_MAY_HAVE_SCENES = (".tif", ".tiff", ".btf", ".tf2", ".tf8")

# It logs a damaged file's details, which would come before our own line with the file's name.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def results_of(path: Path, stem: Path, endings: Sequence[str]) -> list[Path]:
    """A file for each ending and scene. The names tell the scenes apart if there are several."""
    try:
        count = Slide(path).scenes if path.suffix.lower() in _MAY_HAVE_SCENES else 1
    except (ValueError, OSError):  # It is listed when its turn comes.
        count = 1
    scenes = [f".scene{number}" for number in range(count)] if count > 1 else [""]
    return [stem.with_name(stem.name + scene + ending) for scene in scenes for ending in endings]


def scenes_of(path: Path) -> Iterator[Slide]:
    yield (first := Slide(path))
    yield from (Slide(path, scene) for scene in range(1, first.scenes))


def work_on(
    path: Path, results: Sequence[Path], work: Callable[[Slide, tuple[Path, ...]], object]
) -> bool:
    """Give `work` each scene and its share of the `results_of`. Return whether all were done.

    A slide that cannot be read is listed, but a failed write raises.
    """
    try:
        for slide in scenes_of(path):
            each = len(results) // slide.scenes
            work(slide, tuple(results[slide.scene * each :][:each]))
    except WriteError:
        raise
    except (ValueError, OSError) as error:
        batch.list_skipped(path, error)
        return False
    for width, height in slide.reader.unread_pictures:
        batch.list_skipped(path, f"its further picture of {width}×{height} pixels may be a label")
    return True
