"""What every format of table has in common: named columns, chunks, and faults with an address."""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from rich.markup import escape

from jaxcl._host.ids import listing
from jaxcl.cli import _terminal
from jaxcl.cli.tables._numbers import NotANumberError, NumberReader
from jaxcl.estimators._columns import LARGEST_VALUE

CELLS_PER_CHUNK, MOST_ROWS = 2**20, 2**15


@dataclass(frozen=True)
class Source:
    """Where a table is, and what the user said of it."""

    name: str
    ignore: tuple[str, ...] = ()
    encoding: str | None = None
    decimal: str | None = None


def folded(name: str) -> str:
    """A column's name without regard to case or padding."""
    return " ".join(name.split()).casefold()


class Table(ABC):
    """A table that can be read from start to end."""

    def __init__(self, source: Source, path: Path, expected: Sequence[str]) -> None:
        self.source, self.path = source, path
        self.name = "standard input" if source.name == "-" else source.name
        self.number_reader = NumberReader(source.decimal)
        header = [name.strip() for name in self._header(expected)]
        self.unnamed = {
            index
            for index, name in enumerate(header)
            if not name or name.startswith(("Unnamed: ", "__index_level_"))
        }
        seen: Counter[str] = Counter()
        self.columns, self._positions = [], defaultdict(list)
        for index, name in enumerate(header):
            # A repeated name is numbered as pandas does, so models carry over to data frames.
            self.columns.append(
                f"#{index + 1}" if not name else f"{name}.{seen[name]}" if seen[name] else name
            )
            self._positions[folded(self.columns[-1])].append(index)
            seen[name] += 1
        self._repeated = {folded(name) for name, count in seen.items() if count > 1}
        self.ignored = set(self.find_all(source.ignore))
        self.chunk_rows = min(max(CELLS_PER_CHUNK // max(len(header), 1), 1), MOST_ROWS)

    @abstractmethod
    def _header(self, expected: Sequence[str]) -> list[str]:
        """The columns' names as they are written."""

    @abstractmethod
    def _chunks(self) -> Iterator[tuple["Chunk", float]]:
        """Each chunk, with the share of the table that has then been read."""

    @property
    def digest(self) -> str:
        """A hash of the table's bytes."""
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def position(self, name: str) -> int | None:
        """The column with just this name, or else the only one like it."""
        alike = self._positions.get(folded(name), [])
        exact = [index for index in alike if self.columns[index] == name]
        return (exact or alike)[0] if len(exact or alike) == 1 else None

    def find_all(self, names: Sequence[str]) -> list[int]:
        """The columns with these names, all of which must be there."""
        found = [self.position(name) for name in names]
        if missing := [name for name, index in zip(names, found, strict=True) if index is None]:
            raise ValueError(
                f"{self.name} has no column {listing(missing)}. "
                f"Its columns are {listing(self.columns)}."
            )
        return [index for index in found if index is not None]

    def find(self, name: str) -> int:
        """The one column that has a role, such as the label."""
        if folded(name) in self._repeated:
            raise ValueError(f"{self.name} has more than one column {name!r}")
        return self.find_all([name])[0]

    def chunks(self) -> Iterator["Chunk"]:
        """The rows, with a progress bar on a terminal."""
        with _terminal.progress() as progress:
            bar = progress.add_task(escape(_terminal.printable(self.name)), total=1)
            for chunk, done in self._chunks():
                yield chunk
                progress.update(bar, completed=done)


@dataclass(frozen=True)
class Chunk:
    """Some consecutive rows."""

    table: Table
    columns: Sequence[np.ndarray]
    rows: Sequence[int]  # their numbers as the user would count them: in text, the lines

    def __len__(self) -> int:
        return len(self.rows)

    def fault(self, row: int, column: int, what: str, *, ignorable: bool = False) -> ValueError:
        """An error that names the file, the row and the column."""
        name = self.table.columns[column]
        advice = (
            f" If it is not an input, leave it out with --ignore {name!r}." if ignorable else ""
        )
        return ValueError(
            f"{self.table.name}, row {self.rows[row]}, column {name!r}: {what}.{advice}"
        )

    def text(self, column: int) -> np.ndarray:
        """A column as typed but for padding, with None for an empty cell."""
        values = self.columns[column]
        codes, distinct = pd.factorize(values.astype(str) if values.dtype.kind in "SmM" else values)
        cleaned = [
            value.strip() or None if isinstance(value, str) else value
            for value in distinct.tolist()
        ]
        return np.array([*cleaned, None], object)[codes]

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        """Some columns (rows, columns) as finite numbers."""
        self.table.number_reader.infer([self.columns[column] for column in columns])
        result = np.empty((len(columns), len(self)))
        for values, column in zip(result, columns, strict=True):
            try:
                values[:] = self.table.number_reader.read(self.columns[column])
            except NotANumberError as error:
                raise self.fault(error.row, column, str(error), ignorable=error.ignorable) from None
            if (bad := ~(np.abs(values) <= LARGEST_VALUE)).any():
                value = values[bad.argmax()]
                what = (
                    "the value is missing (NaN)" if np.isnan(value) else f"{value:g} is too large"
                )
                raise self.fault(int(bad.argmax()), column, what)
        return result.T
