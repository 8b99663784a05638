"""What all formats share: named columns, chunks of rows, and errors that name a place in the file.

A format is a subclass of `Table` with two methods, `_read_header` and `_read_chunks`.
"""

import contextlib
import functools
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
from rich.markup import escape

from jaxcl._core.containers import container
from jaxcl._host.ids import listing
from jaxcl._host.terminal import printable, progress
from jaxcl.tables.faults import CellError
from jaxcl.tables.numbers import decimal_mark, is_number
from jaxcl.tables.schema import repeats

# Saved models know a learned chunk by its number, so its size is part of the file format.
CELLS_PER_CHUNK, MOST_ROWS = 2**20, 2**15
FAULTS_SHOWN, COLUMNS_NAMED = 8, 200
SPREADSHEET_ERRORS = {"#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}


class TableError(ValueError):
    """A table file cannot be used. The message names the file."""


@container
class Source:
    """Where a table is, and what the user said about it.

    Attributes:
        name: Its path, or "-" for standard input.
        ignore: The names of columns to leave out.
        encoding: The encoding of its text, or None to detect it.
        decimal: Its decimal mark, or None to infer it.
        has_header: If false, the columns are named 1, 2 and so on.
    """

    name: str
    ignore: tuple[str, ...] = ()
    encoding: str | None = None
    decimal: str | None = None
    has_header: bool = True

    def __str__(self) -> str:
        return "standard input" if self.name == "-" else self.name


@contextlib.contextmanager
def reading_as(source: Source, what: str) -> Iterator[None]:
    """Name the file in whatever a library raises for a damaged one, which may be any error."""
    try:
        yield
    except TableError:
        raise
    except Exception as error:
        raise TableError(f"{source} cannot be read as {what}: {error}") from None


def folded(name: str) -> str:
    """Return a column's name without its case or padding."""
    return " ".join(name.split()).casefold()


class Table(ABC):
    """A table that is read from start to end.

    Attributes:
        name: How messages name the file.
        header: The columns' names, as they are written.
        columns: Those names, trimmed and made distinct. After them, each column `e` that holds
            lists of numbers adds the columns `e0`, `e1` and so on.
        places: For each column of lists, the columns that it adds.
        ignored: The columns that the user leaves out, and any index.
        roles: The columns that have been asked for as text, such as the label.
        decimal: What is known of the decimal mark: see `tables.numbers`.
        chunk_rows: The number of rows in a chunk. It may be lowered before reading.
    """

    header_is_a_row = False  # Only such a table can lack its header.
    first_values: Sequence[Any] = ()  # past any gaps, in formats whose cells can be lists
    index: Sequence[str] = ()  # the columns that the file calls an index, which is no input

    def __init__(self, source: Source, path: Path, expected: Sequence[str]) -> None:
        self.source, self.path, self.name, self.decimal = source, path, str(source), source.decimal
        if source.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal must be . or , not {source.decimal!r}")
        if not source.has_header and not self.header_is_a_row:
            raise TableError(f"{source} always names its columns, so --no-header is not for it")
        with path.open("rb") as file:
            self.header = self._read_header(file, expected if source.has_header else ())
        if not self.header:
            raise TableError(f"{source} is empty, or is not a table")

        names, self.places = [name.strip() for name in self.header], {}
        for column, cell in enumerate(self.first_values):
            holds_numbers = isinstance(cell, list) and any(isinstance(x, Real) for x in cell)
            if holds_numbers and folded(names[column]) not in map(folded, source.ignore):
                self.places[column] = range(len(names), len(names) + len(cell))
                names += [f"{names[column]}{place}" for place in range(len(cell))]
        self.columns, self._alike = _made_distinct(names), defaultdict(list)
        for column, name in enumerate(self.columns):
            self._alike[folded(name)].append(column)
        self.ignored, self.roles = set(self.find_all([*source.ignore, *self.index])), set[int]()
        self.chunk_rows = min(max(CELLS_PER_CHUNK // len(names), 1), MOST_ROWS)

    @abstractmethod
    def _read_header(self, file: IO[bytes], expected: Sequence[str]) -> list[str]:
        """Return the columns' names as they are written."""

    @abstractmethod
    def _read_chunks(self, file: IO[bytes]) -> Iterator["Chunk"]:
        """Yield `chunk_rows` rows at a time."""

    def chunks(self) -> Iterator["Chunk"]:
        """Yield the rows in chunks, with a progress bar on a terminal."""
        with progress() as bars, self.path.open("rb") as file:
            size = self.path.stat().st_size
            bar = bars.add_task(escape(printable(self.name)), total=size)
            for chunk in self._read_chunks(file):
                self.decimal = self.decimal or decimal_mark(chunk.input_cells())
                yield chunk
                bars.update(bar, completed=size if file.closed else file.tell())

    @property
    def digest(self) -> str:
        """A hash of the table's bytes."""
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def position(self, name: str) -> int | None:
        """Find the column with exactly this name, or else the only one with a name like it."""
        alike = self._alike.get(folded(name), [])
        found = [column for column in alike if self.columns[column] == name] or alike
        return found[0] if len(found) == 1 else None

    def find_all(self, names: Sequence[str]) -> list[int]:
        """Find the columns with these names, all of which must be there."""
        found = [self.position(name) for name in names]
        if missing := [name for name, column in zip(names, found, strict=True) if column is None]:
            message = f"{self.name} has no column {listing(missing)}. "
            message += f"Its columns are {listing(self.columns)}."
            is_numbered = all(map(str.isdecimal, missing)) or any(map(is_number, self.header))
            if is_numbered and self.source.has_header:
                message += " If it has no header, give --no-header."
            raise TableError(message)
        return [column for column in found if column is not None]

    def find(self, name: str) -> int:
        """Find the one column that has a role, such as the label."""
        if folded(name) in map(folded, repeats(map(str.strip, self.header))):
            raise TableError(f"{self.name} has more than one column {name!r}")
        self.roles.add(column := self.find_all([name])[0])
        return column


def _made_distinct(names: Sequence[str]) -> list[str]:
    """Number a repeated name as pandas does, so that models carry over to data frames."""
    distinct, written = dict[str, None](), set(names)
    for column, name in enumerate(names):
        numbered = (f"{name}.{number}" for number in itertools.count(1))
        if name in distinct:
            name = next(each for each in numbered if each not in written and each not in distinct)
        distinct[name or f"#{column + 1}"] = None
    return list(distinct)


class Chunk:
    """Some consecutive rows of a table.

    Args:
        table: The table.
        columns: An array of numbers or of objects for each column of the header.
        rows: The rows' numbers as the user would count them. In a text file they are the lines.
    """

    def __init__(self, table: Table, columns: list[np.ndarray], rows: Any) -> None:
        self.table, self.rows, self._columns = table, rows, columns

    def __len__(self) -> int:
        return len(self.rows)

    def cells(self, column: int) -> np.ndarray:
        """Return a column as numbers if the format gave numbers, and otherwise as objects."""
        cells = self._columns[column] if column < len(self._columns) else self._list_places[column]
        return cells if cells.dtype.kind in "biufO" else cells.astype(str).astype(object)

    def _as_typed(self, column: int) -> np.ndarray:
        """Return the cells that `text` starts from."""
        return self.cells(column)

    def input_cells(self) -> Iterator[Any]:
        """Yield the cells that the format left as objects, in columns that may be inputs."""
        for column, cells in enumerate(self._columns):
            if cells.dtype.kind in "OU" and column not in self.table.ignored | self.table.roles:
                yield from cells

    def text(
        self,
        column: int,
        convert: Callable[[Any], Any] | None = None,
        required: bool = False,
        padded: bool = False,
    ) -> np.ndarray:
        """Return a column as it was typed, less any padding, with None for an empty cell.

        Args:
            column: Its position.
            convert: A function to apply to each distinct value that is not empty.
            required: Whether to refuse an empty cell, or an error that a spreadsheet left.
            padded: Whether to keep the padding.
        """
        cells = self._as_typed(column) if column < len(self._columns) else self.cells(column)
        try:
            codes, distinct = pd.factorize(cells)
        except TypeError:  # pandas cannot hash a cell.
            row = [cell.__hash__ for cell in cells].index(None)
            raise self.error(CellError("it", "holds a list or an object", row, column)) from None
        values = distinct.tolist()
        if not padded:
            values = [(x.strip() or None) if isinstance(x, str) else x for x in values]
        if convert:
            values = [None if value is None else convert(value) for value in values]
        found = np.array([*values, None], object)  # A missing cell has the code -1.
        if required and (gaps := pd.isna(found)[codes]).any():
            raise self.error(CellError("the value", "is missing", int(gaps.argmax()), column))
        if required and (errors := SPREADSHEET_ERRORS.intersection(values)):
            row = int(np.argmax(found[codes] == min(errors)))
            raise self.error(CellError(min(errors), "is an error", row, column))
        return found[codes]

    @functools.cached_property
    def _list_places(self) -> dict[int, np.ndarray]:
        """The columns that columns of lists add."""
        found: dict[int, np.ndarray] = {}
        for column, places in self.table.places.items():
            for row, cell in enumerate(lists := self._columns[column].tolist()):
                is_list = isinstance(cell, list | np.ndarray)
                if cell is None or (is_list and len(cell) == 0):
                    lists[row] = [None] * len(places)
                elif not is_list or len(cell) != len(places):
                    complaint = f"is not a list of {len(places)} numbers, as the first is"
                    raise self.error(CellError("it", complaint, row, column, ["ignore"]))
            try:
                matrix = np.array(lists, float)
            except (TypeError, ValueError, OverflowError):  # The parser of numbers will say where.
                matrix = np.stack([np.fromiter(cell, object) for cell in lists])
            found.update(zip(places, matrix.T, strict=True))
        return found

    def where(self, row: int | None, column: int) -> str:
        """Name a cell for a message, or a whole column if `row` is None."""
        name = f"column {self.table.columns[column]!r}"
        return name if row is None else f"row {self.rows[row]}, {name}"

    def error(self, *found: CellError) -> TableError:
        """Return one error with the file, each column's first fault, and the options that help."""
        first_faults = {fault.column: fault for fault in reversed(found)}
        faults, names = [first_faults[at] for at in sorted(first_faults)], self.table.columns
        shown, rest = faults[:FAULTS_SHOWN], [names[each.column] for each in faults[FAULTS_SHOWN:]]
        places = [f"{self.where(x.row, x.column)}: {x.subject} {x.complaint}" for x in shown]
        if rest:
            places.append(f"and there are faults in {listing(rest, COLUMNS_NAMED)}")
        message = f"{self.table.name}, {'; '.join(places)}."

        has_number = [any(is_number(x[row]) for x in self._columns) for row in range(len(self))[:2]]
        if has_number == [False, True] and any(fault.row == 0 for fault in faults):
            return TableError(f"{message} If that row holds units or a second header, delete it.")
        options = defaultdict(list)
        for fault in faults[:COLUMNS_NAMED]:
            for remedy in fault.remedies:
                options[remedy].append(f"--{remedy} {names[fault.column]!r}")
        if options["decimal"]:
            message += " Say which mark it is, with --decimal . or --decimal ,"
        if options["time-format"]:
            message += " Say how dates are written, as with --time-format '%d/%m/%Y'."
        if ignoring := options["ignore"]:
            message += f" Leave out what is not an input with {' '.join(ignoring)}."
        if learning := options["text"] + options["categorical"]:
            message += f" Or learn it with {' '.join(learning)}."
        return TableError(message)
