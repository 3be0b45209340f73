"""What the commands that work through many files share.

`Batch` chooses the files that this process works on. The functions name results and list skipped
files.

A file in an input folder that the command does not take is listed by `list_unused`. A file that
it takes and fails on is listed by `list_skipped`, and makes the exit status 1.
"""

import contextlib
import itertools
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, TypeVar

import typer

from hpkern.cli.errors import describe
from hpkern.data.folders import is_hidden, unused_files

if TYPE_CHECKING:
    from hpkern._files import Outputs

_MAX_JOINED_NAME = 200  # file systems allow 255 bytes

_Item = TypeVar("_Item")


class Batch:
    """A command's --shard, --resume and --overwrite.

    Each process of a job finds the same list of files, and takes those at its own positions,
    whether or not the others are done.
    """

    launched: ClassVar["Batch | None"] = None  # This process's, if a launcher gave it its share.

    def __init__(self, shard: str | None, resume: bool, overwrite: bool) -> None:
        self.rank, self.processes = _launched_rank() if shard is None else _parse_shard(shard)
        self.resume, self.overwrite = resume, overwrite
        Batch.launched = self if shard is None and self.processes > 1 else None

    def share(self, items: Iterable[_Item]) -> list[_Item]:
        """This process's items, done or not."""
        return list(items)[self.rank :: self.processes]

    def plan(
        self,
        results: Mapping[_Item, Sequence[Path]],
        inputs: Iterable[Path],
        others: Iterable[Path] = (),
        shared: Iterable[Path] = (),
    ) -> tuple[list[_Item], "Outputs"]:
        """The items to work on now, and the guard of their results.

        Args:
            results: The files that each item gets, for the items of all processes.
            inputs: The files that any process reads.
            others: Further files that this process may write.
            shared: Files that all processes add to, and that another one may have begun.
        """
        from hpkern._files import Outputs, check_not_inputs

        others = [*others]
        check_not_inputs([*itertools.chain(*results.values()), *others, *shared], inputs)
        items = share = self.share(results)
        if self.processes > 1:
            place = f"{self.rank + 1}/{self.processes}"
            typer.echo(f"Shard {place} takes {len(share)} of {len(results)} inputs.", err=True)
        if self.resume:
            items = [item for item in share if not all(map(Path.is_file, results[item]))]
            typer.echo(f"{len(share) - len(items)} of {len(share)} are done already.", err=True)
        targets = [*(path for item in items for path in results[item]), *others]
        return items, Outputs(targets, overwrite=self.overwrite)

    def summary(self, path: Path) -> Path:
        """Where this process writes a file about all its items, such as a contact sheet.

        Each process has its own, and a resumed one keeps the earlier.
        """
        if self.processes > 1:
            path = path.with_stem(f"{path.stem}-{self.rank + 1}of{self.processes}")
        if not self.resume or self.overwrite:
            return path
        numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
        return next(each for each in itertools.chain([path], numbered) if not each.exists())


def finish_together(has_failed: bool) -> None:
    """torchrun kills a job as soon as one process fails, so that one waits for the others."""
    job = Batch.launched
    if job is None or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    from torch import distributed

    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    keys = [f"hpkern/{attempt}/finished/{rank}" for rank in range(job.processes)]
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    with contextlib.suppress(distributed.DistError):  # The store's machine may have left.
        store = distributed.TCPStore(address, port, timeout=timedelta(seconds=10))
        store.set(keys[job.rank], "")
        while has_failed and not store.check(keys):
            time.sleep(0.1)


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not (match and 1 <= int(match[1]) <= int(match[2])):
        raise ValueError(f"--shard must be I/N with I from 1 to N, such as 2/8, got {text!r}")
    return int(match[1]) - 1, int(match[2])


def _launched_rank() -> tuple[int, int]:
    """This process's rank, and how many copies of the command torchrun or srun started.

    A job script runs once, however many tasks it has reserved, and so does a command that is typed
    at `srun --pty`. The jobs of an array often name different files, so they need --shard.
    """
    launchers = [("RANK", "WORLD_SIZE")]
    if "SLURM_PTY_PORT" not in os.environ:
        launchers.append(("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
    for names in launchers:
        rank, count = (os.environ.get(name, "") for name in names)
        if rank and count:
            if not (rank.isdecimal() and count.isdecimal() and int(rank) < int(count)):
                raise ValueError(f"{names[0]} is {rank}, but {names[1]} is {count}; pass --shard")
            return int(rank), int(count)
    return 0, 1


@contextlib.contextmanager
def progress(path: Path) -> Iterator[Callable[[float], None]]:
    """A bar for the work on one large file. Yields a function of the share that is done."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task(escape(typer.format_filename(path.name)), total=1)
        yield lambda share: bar.update(task, completed=share)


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
    named: Sequence[Path],
    inputs: Sequence[Path],
    out: Path,
    suffix: str,
    reserved: str,
    stem: Callable[[Path], str] = lambda path: path.stem,
) -> dict[Path, Path]:
    """A file below `out` for each input, which keeps its place below the `named` folder it is in.

    Args:
        named: The files and folders on the command line.
        inputs: The files that were found in them.
        reserved: A stem that no result gets, because the command uses it for another file.
        stem: Gives the name of an input's result, without the suffix.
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
        name = _take_name(taken, str(place.with_name(stem(place))), str(place))
        targets[path] = out / (name + suffix)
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
