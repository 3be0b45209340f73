"""CSV files: reading those that people save, and writing ones that are safe in a spreadsheet."""

import codecs
import csv
import functools
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

MAX_BYTES = 2**29
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # rows that are not empty
# Added as a last line. A quote that is never closed shows itself by taking this into its cell.
_SENTINEL = "\0"
_FORMULA_STARTS = ("=", "+", "-", "@")

Columns = Mapping[str, Sequence[str]]


class Row(dict[str, str]):
    """Cells by our column names. `place` names the file and line, for messages."""

    def __init__(self, cells: list[str], positions: Mapping[str, int], place: str) -> None:
        super().__init__({name: cells[position] for name, position in positions.items()})
        self.cells, self.place = cells, place

    def cell(self, position: int) -> str:
        """The cell of a column that may not be empty."""
        if not self.cells[position]:
            raise ValueError(f"{self.place}: cell {position + 1} is empty, in {self.cells}")
        return self.cells[position]


class Table(list[Row]):
    """Rows, with the file's own header and the positions of our columns in it."""

    def __init__(self, header: list[str], positions: dict[str, int]) -> None:
        self.header, self.positions = header, positions

    def notes(self, subject: str, also_used: Collection[int] = ()) -> tuple[str, ...]:
        """Tell the user which column was taken for our `subject`, and which were not used."""
        notes, used = [], {*self.positions.values(), *also_used}
        heading = self.header[self.positions[subject]] if subject in self.positions else subject
        if _normalized(heading) != subject:
            notes.append(f"The split keeps together the rows that agree in {heading!r}.")
        if unused := [repr(each) for at, each in enumerate(self.header) if each and at not in used]:
            notes.append(f"Columns that are not used: {', '.join(unused)}.")
        return tuple(notes)


def read_table(path: Path, columns: Columns, required: Collection[str]) -> Table:
    """Return the rows of a CSV file in UTF-8 or UTF-16, as text without surrounding spaces.

    `columns` maps each of our names to its aliases, the preferred first. Letter case, spaces and
    punctuation in a heading do not matter. The header is the line that names most of them, whatever
    the separator and whatever stands above it. Rows hold those of our columns that the file has;
    a `required` column must be there and have no empty cell.
    """
    text = _read_text(path)
    separator, header_line, header = _find_header(text, columns, required, path)
    positions = positions_in(header, columns)
    keys = [_normalized(cell) for cell in header]
    for position in positions.values():
        if keys.count(keys[position]) > 1:
            raise ValueError(f"{path} has two columns named {header[position]!r}; keep one")
    rows = Table(header, positions)
    try:
        for line, cells in _lines(f"{text}\n{_SENTINEL}", separator, after=header_line):
            if cells == [_SENTINEL]:
                break
            if cells == header:  # files joined end to end repeat it
                continue
            place = f"{path}, line {line}"
            if cells[-1].endswith(_SENTINEL):
                raise ValueError(f"{path}: a quote is left open in {cells[-1][:-1][:80]!r}")
            if any(cells[len(header) :]):
                raise ValueError(
                    f"{place}: expected {len(header)} cells, got {len(cells)}: {cells}; "
                    f"put quotes around text that holds {separator!r}"
                )
            cells += [""] * (len(header) - len(cells))
            row = Row(cells, positions, place)
            for name, cell in row.items():
                if not cell and name in required:
                    raise ValueError(f"{place}: the cell for {name!r} is empty, in {cells}")
                if "\n" in cell:
                    raise ValueError(f"{place}: a quote is left open in {cell[:80]!r}")
            rows.append(row)
    except csv.Error as error:
        raise ValueError(f"cannot read {path}: {error}; is a quote left open?") from error
    if not rows:
        raise ValueError(f"{path} has no rows below its header")
    return rows


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write UTF-8. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        # Quoted, text stays in one cell where a spreadsheet also splits at semicolons.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(_escape_formula, row) for row in itertools.chain([header], rows))


def as_written(cell: object) -> object:
    """What a reader finds in a cell of `write_csv`."""
    text = _escape_formula(cell)
    return text.encode(errors="backslashreplace").decode() if isinstance(text, str) else text


def _escape_formula(cell: object) -> object:
    text = str(cell) if isinstance(cell, Path) else cell
    is_formula = isinstance(text, str) and text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if is_formula else text


def _read_text(path: Path) -> str:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"a table may have {MAX_BYTES:,} bytes at most; {path} has {size:,}")
    content = path.read_bytes()
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        cause = f"it has {error.object[max(error.start - 20, 0) : error.end]!r}"
    else:
        if _SENTINEL not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
        cause = "it has zero bytes"
    raise ValueError(f"{path} is not UTF-8 text ({cause}); save it as 'CSV UTF-8'")


def _lines(text: str, separator: str, after: int = 0) -> Iterator[tuple[int, list[str]]]:
    """The rows below line `after` that are not empty, each with its line number."""
    source = itertools.islice(io.StringIO(text), after, None)
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield after + reader.line_num, cells


def _find_header(
    text: str, columns: Columns, required: Collection[str], path: Path
) -> tuple[str, int, list[str]]:
    """The separator, line number and cells of the earliest row that names most columns."""
    start = text[: csv.field_size_limit()]
    candidates = [
        (separator, line, cells)
        for separator in _SEPARATORS
        for line, cells in itertools.islice(_lines(start, separator), _HEADER_WITHIN)
    ]
    if not candidates:
        raise ValueError(f"{path} is empty")

    def rank(candidate: tuple[str, int, list[str]]) -> tuple[int, int, int, int]:
        _, line, cells = candidate
        found = positions_in(cells, columns)
        return sum(name in found for name in required), len(found), -line, len(cells)

    separator, line, header = max(candidates, key=rank)
    found = positions_in(header, columns)
    for name in required:
        if name not in found:
            aliases = f" (or {', '.join(columns[name])})" if columns[name] else ""
            raise ValueError(
                f"{path} needs a column named {name!r}{aliases}; "
                f"line {line} has {[cell[:40] for cell in header[:20]]}"
            )
    return separator, line, header


def positions_in(header: Sequence[str], columns: Columns) -> dict[str, int]:
    """Where in a header each of our columns stands, for those that it has."""
    keys = [_normalized(cell) for cell in header]
    positions = {}
    for name, aliases in columns.items():
        if present := [key for key in map(_normalized, (name, *aliases)) if key in keys]:
            positions[name] = keys.index(present[0])
    return positions


@functools.lru_cache(maxsize=1024)
def _normalized(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())
