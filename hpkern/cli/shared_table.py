"""One CSV file, to which each process of a job adds the rows of its own items."""

import contextlib
import csv
from collections.abc import Collection, Sequence
from pathlib import Path

import filelock

from hpkern._files import replace_file
from hpkern.cli.batch import Batch
from hpkern.data.tables import as_written, write_csv

Row = Sequence[object]


class SharedTable:
    """Making this checks the file, and creates nothing.

    A process that starts late finds the others' rows there already. So the file counts as an
    earlier result only if it holds anything else.

    Args:
        names: The items of all processes, in order. A row starts with its item's name.
    """

    def __init__(self, path: Path, header: Sequence[str], names: Sequence[str], job: Batch) -> None:
        self._path, self._header, self._job = path, list(header), job
        self._places = {as_written(name): place for place, name in enumerate(names)}
        self._others = self._places.keys() - job.share(self._places)
        self._rows_of_others()

    def add(self, rows: Collection[Row]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self._path.with_name(f".{self._path.name}.lock"))
        with lock if self._job.processes > 1 else contextlib.nullcontext():
            both = [*self._rows_of_others(), *([as_written(row[0]), *row[1:]] for row in rows)]
            both.sort(key=lambda row: self._places[row[0]])
            replace_file(self._path, lambda draft: write_csv(draft, self._header, both))

    def _rows_of_others(self) -> list[Row]:
        if not self._path.exists():
            return []
        with self._path.open(newline="", encoding="utf-8") as file:
            try:
                header, *rows = filter(None, csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))
            except (ValueError, csv.Error):  # It is not a table that we wrote.
                header, rows = [], []
        expected = self._places if self._job.resume else self._others
        is_ours = header == self._header
        if not (self._job.overwrite or (is_ours and all(row[0] in expected for row in rows))):
            raise FileExistsError(f"{self._path} exists; pass --overwrite to replace it")
        return [row for row in rows if is_ours and row[0] in self._others]
