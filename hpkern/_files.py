"""Writing files safely. Every command writes its results through `Outputs`.

    outputs = Outputs([labels_path], inputs=[image_path], overwrite=overwrite)  # before the work
    ...
    outputs.write(labels_path, lambda draft: write_volume(draft, labels))

A file is first saved as a draft in a hidden folder beside its place, and moved there once it is
whole. The writer holds a lock meanwhile, so a draft whose lock is free was left by a killed
process, and the next command that writes to that folder removes it.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import filelock

DRAFT_PREFIX = ".draft-hpkern-"
PLOT_SUFFIXES = (".png", ".svg", ".pdf")

Save = Callable[[Path], object]
"""Writes one file at the path that it is given, which has the result's name and suffix."""


class WriteError(OSError):
    """A file could not be written. The message names the file and the cause."""


class Outputs:
    """The files that a command is going to write. Making this checks them all, and creates none.

    Args:
        targets: Every path that may be written or removed.
        inputs: The files that the command reads. A folder stands for all that it holds.
        overwrite: Whether existing files may be replaced. Inputs never are.
    """

    def __init__(
        self, targets: Iterable[Path], *, inputs: Iterable[Path] = (), overwrite: bool = False
    ) -> None:
        targets = list(targets)
        self._targets, self._overwrite = set(targets), overwrite
        folders = {target.parent for target in targets}
        for folder in folders:
            check_folder(folder)
        _check_distinct(targets)
        check_not_inputs(targets, inputs)
        for target in targets:
            self._check_free(target)
        for folder in folders:
            clear_drafts(folder)

    def write(self, target: Path, save: Save) -> None:
        """Write one of the targets, whole or not at all. Several threads may call this."""
        self.write_together({target: save})

    def write_together(self, saves: Mapping[Path, Save]) -> None:
        """Write several targets. If one of them cannot be saved, none is written."""
        assert saves.keys() <= self._targets, "only declared targets have been checked"
        with contextlib.ExitStack() as stack:
            drafts = {path: stack.enter_context(_draft(path, save)) for path, save in saves.items()}
            for target in drafts:
                self._check_free(target)  # it may have appeared while the command worked
            for target, draft in drafts.items():
                if self._overwrite:
                    draft.replace(target)
                else:
                    _move_unless_taken(draft, target)

    def remove(self, target: Path) -> None:
        """Remove an earlier result that this command does not write anew, if it may overwrite."""
        assert target in self._targets, "only declared targets have been checked"
        if self._overwrite:
            target.unlink(missing_ok=True)

    def _check_free(self, target: Path) -> None:
        if target.is_dir():
            raise IsADirectoryError(f"expected a file name, got the folder {target}")
        if os.path.lexists(target) and not self._overwrite:
            raise _exists_error(target)


def replace_file(path: Path, save: Save) -> None:
    """Write a file whole or not at all, in a folder that hpkern owns, such as a run's."""
    with _draft(path, save) as draft:
        draft.replace(path)


def check_folder(folder: Path) -> None:
    """Raise unless files can be written in this folder, which need not exist yet."""
    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not existing.is_dir():
        raise NotADirectoryError(f"{existing} must be a folder to hold results, but is a file")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write in {existing}: it is read-only for this user")


def check_suffix(path: Path, suffixes: tuple[str, ...]) -> None:
    if not path.name.lower().endswith(suffixes):
        raise ValueError(f"expected a file name that ends in one of {suffixes}, got {path}")


def clear_drafts(folder: Path) -> None:
    """Remove the drafts that killed processes left in a folder."""
    for draft_folder in folder.glob(f"{DRAFT_PREFIX}*/"):
        # A draft that is locked is still being written, and another user's is not ours to remove.
        with contextlib.suppress(filelock.Timeout, PermissionError), _locked(draft_folder):
            shutil.rmtree(draft_folder, ignore_errors=True)


@contextlib.contextmanager
def _locked(draft_folder: Path) -> Iterator[None]:
    lock_file = draft_folder.with_name(f"{draft_folder.name}.lock")
    with filelock.FileLock(lock_file, blocking=False):
        try:
            yield
        finally:
            lock_file.unlink(missing_ok=True)


@contextlib.contextmanager
def _draft(target: Path, save: Save) -> Iterator[Path]:
    """Yield the saved draft of `target`, and remove whatever is left of it afterwards."""
    folder = target.with_name(DRAFT_PREFIX + uuid.uuid4().hex)
    with contextlib.ExitStack() as stack:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_locked(folder))  # first, so that the folder is never unlocked
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            folder.mkdir()
            save(folder / target.name)
        except OSError as error:
            if error.filename and DRAFT_PREFIX not in str(error.filename):
                raise  # it concerns another file, which it names
            raise WriteError(f"cannot write {target}: {error.strerror or error}") from error
        yield folder / target.name


def _move_unless_taken(draft: Path, target: Path) -> None:
    try:
        os.link(draft, target)  # unlike renaming, this fails if the name is taken
    except FileExistsError:
        raise _exists_error(target) from None
    except OSError:  # FAT and some network file systems have no hard links
        draft.replace(target)


def _exists_error(target: Path) -> FileExistsError:
    return FileExistsError(f"{target} exists; pass --overwrite to replace it")


def _check_distinct(targets: list[Path]) -> None:
    places = set()
    for target in targets:
        if (place := target.resolve()) in places:
            raise ValueError(f"each result needs a file of its own, got {target} for two")
        places.add(place)


def check_not_inputs(targets: list[Path], inputs: Iterable[Path]) -> None:
    """Files are compared by device and inode, which sees through links and letter case."""
    protected = {_identity(path) for path in inputs if path.exists()}
    for target in filter(Path.exists, targets):
        if any(_identity(each) in protected for each in (target, *target.resolve().parents)):
            raise FileExistsError(
                f"{target} is one of the inputs; choose another place for results"
            )


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
