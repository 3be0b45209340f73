"""What the commands that work through many files share: naming results, and listing skipped files.

A file in an input folder that the command does not take is listed by `list_unused`. A file that
it takes and fails on is listed by `list_skipped`, and makes the exit status 1.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import typer

from hpkern.cli.errors import describe
from hpkern.data.folders import is_hidden, unused_files

_MAX_JOINED_NAME = 200  # file systems allow 255 bytes


def list_unused(named: Iterable[Path], used: Iterable[Path], reason: str) -> None:
    """List the files in the `named` folders that are not `used`, each with the `reason`."""
    for path in unused_files(named, used):
        list_skipped(path, "it is hidden" if is_hidden(path) else reason)


def list_skipped(path: Path, cause: Exception | str) -> None:
    reason = cause if isinstance(cause, str) else describe(cause)
    line = reason if str(path) in reason else f"{path}: {reason}"
    typer.echo(f"Skipped: {typer.format_filename(line)}", err=True)


def flat_targets(
    inputs: Iterable[Path],
    out: Path,
    suffix: str | Callable[[Path], str],
    stem: Callable[[Path], str] = lambda path: path.stem,
) -> dict[Path, Path]:
    """A file directly in `out` for each input. An input that is repeated counts once.

    It is named after the input, and where names are equal also after the folders and suffixes that
    tell them apart: a/x.jpg and b/x.jpg give a_x and b_x. Functions of an input may give its
    result's `suffix`, and its own `stem`.
    """
    given = {_absolute(path): path for path in inputs}
    namesakes = defaultdict(list)
    for path in given:
        namesakes[stem(given[path]).casefold()].append(path)
    stems, taken = {}, set[str]()
    for same in sorted(namesakes.values(), key=len):  # a name that is unique stays as it is
        common = Path(os.path.commonpath([path.parent for path in same]))
        suffixes_differ = len({path.suffix for path in same}) > 1
        for path in same:
            parts = [*path.parent.relative_to(common).parts, stem(given[path])]
            if suffixes_differ:
                parts.append(path.suffix[1:])
            stems[path] = _take_name(taken, "_".join(parts)[-_MAX_JOINED_NAME:])
    suffix_of = suffix if callable(suffix) else lambda _: suffix
    return {path: out / (stems[absolute] + suffix_of(path)) for absolute, path in given.items()}


def nested_targets(
    named: Sequence[Path], inputs: Sequence[Path], out: Path, suffix: str, reserved: str
) -> dict[Path, Path]:
    """A file below `out` for each input, which keeps its place below the `named` folder it is in.

    Args:
        named: The files and folders on the command line.
        inputs: The files that were found in them.
        reserved: A stem that no result gets, because the command uses it for another file.
    """
    roots = list(dict.fromkeys(map(_absolute, named)))
    ends = dict(zip(roots, _distinct_ends(roots), strict=True))
    labels = {path: ends[_absolute(path)] for path in named}
    places: dict[Path, tuple[Path, Path]] = {}
    for path in inputs:
        if (absolute := _absolute(path)) not in places:
            root = next(each for each in (path, *path.parents) if each in labels)
            places[absolute] = path, labels[root] / path.relative_to(root)

    taken, targets = {reserved}, {}
    # Inputs that have the suffix already choose first, so that they keep their names.
    for path, place in sorted(places.values(), key=lambda pair: pair[1].suffix != suffix):
        targets[path] = out / (_take_name(taken, str(place.with_suffix("")), str(place)) + suffix)
    return {path: targets[path] for path, _ in places.values()}


def _distinct_ends(paths: Sequence[Path]) -> list[Path]:
    """The shortest ends that tell distinct absolute paths apart. A lone folder needs none."""
    if len(paths) == 1 and paths[0].is_dir():
        return [Path()]
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        ends = [Path(*path.parts[1:][-depth:]) for path in paths]
        if len(set(ends)) == len(paths):
            break
    return ends


def _absolute(path: Path) -> Path:
    """Links are resolved, except that a link to a file keeps its own name."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _take_name(taken: set[str], *wishes: str) -> str:
    """The first free wish, or else the last with a number. Some file systems ignore letter case."""
    numbered = (f"{wishes[-1]}-{number}" for number in itertools.count(2))
    name = next(each for each in itertools.chain(wishes, numbered) if each.casefold() not in taken)
    taken.add(name.casefold())
    return name
