"""The formats that store one row after another: what they share, and JSON Lines."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from typing import IO, Any

import numpy as np
import pandas as pd

from jaxcl.tables.readers._table import Chunk, Table, TableError, folded

SAMPLE_ROWS = 200  # The header must stand among these first rows,
HEADER_CANDIDATES = 50  # and among the first so many that are not empty.

Record = tuple[int, Sequence[Any]]  # a row's number, as the user would count it, and its cells


def _used_width(cells: Sequence[Any]) -> int:
    """Count a row's cells, without the empty ones at its end."""
    count = len(cells)
    while count and (cells[count - 1] is None or not str(cells[count - 1]).strip()):
        count -= 1
    return count


def _names(cells: Sequence[Any]) -> Iterator[str]:
    return ("" if cell is None else str(cell) for cell in cells[: _used_width(cells)])


def find_header(records: Sequence[Record], expected: Sequence[str]) -> tuple[tuple[int, ...], int]:
    """Return a score for the row that is most like a header, and its position among the records.

    That is the row with the most `expected` names, or else the first one of the usual width.
    Scores can be compared between separators, or between sheets. No rows give the score ().
    """
    filled = [at for at, (_, cells) in enumerate(records) if _used_width(cells)][:HEADER_CANDIDATES]
    wanted, widths = set(map(folded, expected)), Counter(len(records[at][1]) for at in filled)

    def score(at: int) -> tuple[int, ...]:
        line, cells = records[at]
        names = set(map(folded, _names(cells))) - {""}
        return len(wanted & names), len(names) > 1, widths[len(cells)], -line, len(cells)

    return max(((score(at), at) for at in filled), default=((), 0))


class TableWithHeaderRow(Table):
    """A table whose header is one of its rows, so that it may stand below titles, or be missing."""

    header_is_a_row = True

    def _take_header(self, sample: Sequence[Record], at: int) -> list[str]:
        """Return the names in a row of the sample, and note the number of rows to skip.

        In a table without a header, that row is the first of the data.
        """
        if self.source.has_header and sample:
            self._skipped = sample[at][0]
            return list(_names(sample[at][1]))
        self._skipped = sample[at - 1][0] if at else 0
        width = max((_used_width(cells) for _, cells in sample[at:]), default=0)
        return [str(column + 1) for column in range(width)]

    def _is_data(self, number: int, cells: Sequence[Any]) -> bool:
        """Return False for an empty row or a repeated header, and refuse a row of another width."""
        used, width = _used_width(cells), len(self.header)
        if used and not used <= width <= len(cells):
            message = f"it has {len(cells)} cells, but the header has {width}"
            raise TableError(f"{self.name}, row {number}: {message}")
        # Comparing one name at a time stops at the first that differs.
        are_alike = map(str.__eq__, map(folded, _names(cells)), map(folded, self.header))
        return used > 0 and not (used == width and all(are_alike) and self._header_has_words())

    def _header_has_words(self) -> bool:
        """A header of bare numbers may well equal a row of data, so it is never a repeat."""
        return any(name.strip()[:1].isalpha() for name in self.header)


class SpelledChunk(Chunk):
    """A chunk whose ids are text, as in a text file, even where the format stores numbers."""

    def _as_typed(self, column: int) -> np.ndarray:
        return np.fromiter(map(_spelled, self.cells(column)), object)


def _spelled(cell: Any) -> Any:
    """Spell a number or a date as a text file would. A workbook keeps a date as its midnight."""
    if isinstance(cell, datetime) and cell.time() == time.min:
        return str(cell.date())
    return cell if isinstance(cell, bool | list | dict) or pd.isna(cell) else str(cell)


def in_chunks(
    table: Table, records: Iterator[Record], kind: type[Chunk] = SpelledChunk
) -> Iterator[Chunk]:
    """Gather rows into chunks."""
    while some := list(itertools.islice(records, table.chunk_rows)):
        numbers, rows = zip(*some, strict=True)
        yield kind(table, list(pd.DataFrame(rows, dtype=object).to_numpy().T), numbers)


class JsonLines(Table):
    """An object on each line. A name that an object lacks is an empty cell."""

    def _objects(self, file: IO[bytes]) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(file, 1):
            try:
                found = json.loads(line.decode(self.source.encoding or "utf-8-sig").strip() or "{}")
            except (ValueError, LookupError, RecursionError) as error:
                found = getattr(error, "msg", error)
            if not isinstance(found, dict):
                raise TableError(f"{self.name}, row {number}: it is no JSON object ({found!s:.80})")
            yield number, found

    def _read_header(self, file: IO[bytes], expected: Sequence[str]) -> list[str]:
        first_values: dict[str, Any] = {}
        for _, cells in self._objects(file):  # A name may first appear far down, so all is read.
            first_values |= {x: cells[x] for x in cells if first_values.get(x) in (None, [])}
        self.first_values = list(first_values.values())
        return list(first_values)

    def _read_chunks(self, file: IO[bytes]) -> Iterator[Chunk]:
        rows = ((at, [*map(cells.get, self.header)]) for at, cells in self._objects(file))
        return in_chunks(self, (row for row in rows if _used_width(row[1])))
