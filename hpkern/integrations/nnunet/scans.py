"""Finding the scans to label, whose channels are named as nnU-Net has them, and checking them."""

import contextlib
import gzip
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib

from hpkern.data.folders import first_few, visible_entries

_WITH_CHANNEL = re.compile(r"(.+)_(\d{4})")


class Scan(NamedTuple):
    """
    Attributes:
        name: That of its files, without the channel's number or the file ending.
        files: In the order of the channels.
    """

    name: str
    files: tuple[Path, ...]


def find_scans(named: Iterable[Path], endings: Sequence[str], channels: int) -> list[Scan]:
    """The scans that are named, or lie directly in a folder that is. A repeated file counts once.

    NAME_0000, NAME_0001 and so on are the channels of one scan, and any other file is a scan of its
    own. For a model of one channel, so is a NAME_2021 that has no NAME_0000 beside it.
    """
    scans, numbered = [], defaultdict[tuple[Path, str, str], dict[int, Path]](dict)
    for path, ending in _files(named, endings):
        stem = path.name[: -len(ending)]
        if match := _WITH_CHANNEL.fullmatch(stem):
            numbered[path.parent.resolve(), match[1], ending][int(match[2])] = path
        else:
            scans.append(Scan(stem, (path,)))
    for (_, name, ending), files in numbered.items():
        if channels == 1 and 0 not in files:
            scans += [Scan(path.name[: -len(ending)], (path,)) for path in files.values()]
        elif max(files) >= min(len(files), channels):
            raise ValueError(
                f"the model's channels are numbered _0000 to _{channels - 1:04d}, but the files of "
                f"{name} are {first_few(list(files.values()))}"
            )
        else:
            scans.append(Scan(name, tuple(files[number] for number in range(len(files)))))
    return sorted(scans, key=lambda scan: scan.files)


def _files(named: Iterable[Path], endings: Sequence[str]) -> list[tuple[Path, str]]:
    """Each file with its ending, in any letter case."""
    found: dict[Path, tuple[Path, str]] = {}
    for given in named:
        if not given.exists():
            raise FileNotFoundError(f"{given} does not exist")
        matches = [
            (path, ending)
            for path in (visible_entries(given) if given.is_dir() else [given])
            for ending in endings
            if path.name.lower().endswith(ending) and not path.is_dir()
        ]
        if not matches:
            raise ValueError(
                f"{given} {'holds' if given.is_dir() else 'is'} no file of the kinds that this "
                f"model reads: {', '.join(endings)}"
            )
        for path, ending in matches:
            found.setdefault(path.parent.resolve() / path.name, (path, ending))
    return list(found.values())


@contextlib.contextmanager
def reading(files: Sequence[Path]) -> Iterator[None]:
    """Turn the errors of the libraries behind nnU-Net's readers into one line."""
    try:
        for path in files:
            check_whole(path)
        yield
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2] or "they are not in one grid"
        raise ValueError(f"cannot read {', '.join(map(str, files))}: {cause}") from error


def check_whole(path: Path) -> None:
    """ITK reads a NIfTI file that is cut short, or fails gzip's checksum, without an error."""
    if path.name.lower().endswith((".nii", ".nii.gz")):
        image: Any = nib.load(path)
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            size = file.seek(0, io.SEEK_END)  # gzip gets there by decompressing
        if size < image.dataobj.offset + math.prod(image.shape) * image.get_data_dtype().itemsize:
            raise EOFError("the file is cut short")
