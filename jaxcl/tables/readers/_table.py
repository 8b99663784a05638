"""What every format of table has in common: named columns, chunks, and faults with an address."""

import contextlib
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.markup import escape

from jaxcl._host import terminal
from jaxcl._host.ids import listing
from jaxcl.tables.readers._chunk import Chunk
from jaxcl.tables.readers._numbers import NumberReader, is_number

CELLS_PER_CHUNK, MOST_ROWS = 2**20, 2**15


@dataclass(frozen=True)
class Source:
    """Where a table is, and what the user said of it."""

    name: str
    ignore: tuple[str, ...] = ()
    encoding: str | None = None
    decimal: str | None = None
    has_header: bool = True  # If not, the columns are named 1, 2 and so on.

    def __str__(self) -> str:
        return "standard input" if self.name == "-" else self.name


class Block(NamedTuple):
    """Some consecutive rows, as a format gives them."""

    columns: list[np.ndarray]
    rows: Sequence[int]  # their numbers as the user would count them
    done: float  # the share of the table that has been read


@contextlib.contextmanager
def readable(source: Source, kind: str) -> Iterator[None]:
    """Name the file in whatever a library raises for a damaged one, which may be anything."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{source} cannot be read as {kind}: {error}") from None


def folded(name: str) -> str:
    """A column's name without regard to case or padding."""
    return " ".join(name.split()).casefold()


class Table(ABC):
    """A table that can be read from start to end.

    A column of lists of numbers also gives one for each place in them: `name0`, `name1` and so on.
    """

    delimiter: str | None = None
    header_is_a_row = False
    ids_are_text = False  # whether a number that is a label or an id is taken as it is spelled
    first_row: Sequence[Any] = ()  # where a cell can be a list

    def __init__(self, source: Source, path: Path, expected: Sequence[str]) -> None:
        self.source, self.path, self.name = source, path, str(source)
        if not source.has_header and not self.header_is_a_row:
            raise ValueError(f"{self.name} always names its columns, so --no-header is not for it")
        self.header = self._header(expected if source.has_header else ())
        if not self.header:
            raise ValueError(f"{self.name} is empty, or is not a table")
        self.number_reader = NumberReader(source.decimal, self.delimiter)
        names = [name.strip() for name in self.header]
        self.unnamed = {
            index
            for index, name in enumerate(names)
            if not name or name.startswith(("Unnamed: ", "__index_level_"))
        }
        self.places: dict[int, range] = {}
        ignored = set(map(folded, source.ignore))
        for index, cell in enumerate(self.first_row):
            numeric = isinstance(cell, list) and cell and isinstance(cell[0], Real)
            if numeric and folded(names[index]) not in ignored:
                self.places[index] = range(len(names), len(names) + len(cell))
                names += [f"{names[index]}{place}" for place in range(len(cell))]

        self.columns, self._positions = _distinct(names), defaultdict(list)
        for index, name in enumerate(self.columns):
            self._positions[folded(name)].append(index)
        self._repeated = {folded(name) for name, count in Counter(names).items() if count > 1}
        self.ignored = set(self.find_all(source.ignore))
        self.chunk_rows = min(max(CELLS_PER_CHUNK // len(names), 1), MOST_ROWS)

    @abstractmethod
    def _header(self, expected: Sequence[str]) -> list[str]:
        """The columns' names as they are written."""

    @abstractmethod
    def _blocks(self) -> Iterator[Block]:
        """All rows, `chunk_rows` at a time."""

    @property
    def digest(self) -> str:
        """A hash of the table's bytes."""
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def others(self, taken: set[int | None]) -> list[int]:
        """The columns that are neither these nor ignored, with each list's places for the list."""
        taken = taken | self.ignored
        own = (index for index in range(len(self.header)) if index not in taken)
        return [at for index in own for at in self.places.get(index, [index]) if at not in taken]

    def position(self, name: str) -> int | None:
        """The column with just this name, or else the only one like it."""
        alike = self._positions.get(folded(name), [])
        exact = [index for index in alike if self.columns[index] == name]
        return (exact or alike)[0] if len(exact or alike) == 1 else None

    def find_all(self, names: Sequence[str]) -> list[int]:
        """The columns with these names, all of which must be there."""
        found = [self.position(name) for name in names]
        if missing := [name for name, index in zip(names, found, strict=True) if index is None]:
            numbered = all(map(str.isdecimal, missing)) or any(map(is_number, self.header))
            advice = " If it has no header, give --no-header." * (
                numbered and self.source.has_header
            )
            raise ValueError(
                f"{self.name} has no column {listing(missing)}. "
                f"Its columns are {listing(self.columns)}.{advice}"
            )
        return [index for index in found if index is not None]

    def find(self, name: str) -> int:
        """The one column that has a role, such as the label."""
        if folded(name) in self._repeated:
            raise ValueError(f"{self.name} has more than one column {name!r}")
        return self.find_all([name])[0]

    def chunks(self) -> Iterator[Chunk]:
        """The rows, with a progress bar on a terminal."""
        with terminal.progress() as progress:
            bar = progress.add_task(escape(terminal.printable(self.name)), total=1)
            for number, (columns, rows, done) in enumerate(self._blocks()):
                yield Chunk(self, columns, rows, first=number == 0)
                progress.update(bar, completed=done)


def _distinct(names: Sequence[str]) -> list[str]:
    """A repeated name is numbered as pandas does it, so that models carry over to data frames."""
    taken, seen, result = set(names), set(), []
    for index, name in enumerate(names):
        if name in seen and name:
            name = next(each for n in itertools.count(1) if (each := f"{name}.{n}") not in taken)
            taken.add(name)
        seen.add(name)
        result.append(name or f"#{index + 1}")
    return result
