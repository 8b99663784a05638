"""Tables that are read a row at a time: CSV and its relatives, xlsx, and JSON Lines."""

import contextlib
import csv
import io
import itertools
import json
import re
import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time
from typing import IO, Any

import charset_normalizer
import numpy as np

from jaxcl._host.terminal import say
from jaxcl.tables.readers._table import Block, Table, folded, readable

DELIMITERS = ",;\t|"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
SAMPLE_BYTES, SAMPLE_ROWS = 2**20, 50
LONGEST_CELL = 2**24
# What other scripts turn into as Windows-1252: whole words of accents, or Japanese lead bytes.
GARBLED = re.compile(r"(?<![a-zA-Z])[À-ÖØ-öø-ÿŒŠ]{3,}(?![a-zA-Z])|ƒ[^0-9 ]ƒ")
FOREIGN_WORD = re.compile(r"(?<!\w)[a-zA-Z0-9_]*+[^\0-\x7f\xa0][\w\x80-\x9f\xa1-\uffff]*")

Row = tuple[int, Sequence[Any]]  # its number as the user would count it, and its cells


def _filled(cells: Iterable[Any]) -> bool:
    return any(cell.strip() if isinstance(cell, str) else cell is not None for cell in cells)


def _names(cells: Iterable[Any]) -> list[str]:
    names = ["" if cell is None else str(cell).removeprefix("\ufeff") for cell in cells]
    while names and not names[-1].strip():
        names.pop()
    return names


def _likeliest_header(rows: Iterable[Row], expected: Sequence[str]) -> tuple[Any, Row]:
    """The row with the most expected names, or else the first of the usual width; and its merit.

    Titles may stand above it.
    """
    rows = list(itertools.islice((row for row in rows if _filled(row[1])), SAMPLE_ROWS))
    wanted, widths = set(map(folded, expected)), Counter(len(cells) for _, cells in rows)

    def merit(line: int, cells: Sequence[Any]) -> tuple[int, ...]:
        names = set(map(folded, _names(cells))) - {""}
        return len(wanted & names), len(names) > 1, widths[len(cells)], -line, len(cells)

    return max(((merit(*row), row) for row in rows), default=((), (0, [])))


class RowTable(Table):
    """Empty rows are passed over, and so is a header that comes again."""

    @abstractmethod
    def _rows(self, file: IO[bytes]) -> Iterator[Row]:
        """Those below the header."""

    def _headed(self, found: Row, rows: Iterable[Row]) -> list[str]:
        """The names, given the likeliest header among some rows, which may itself be data."""
        self._header_line, cells = found
        if self.source.has_header:
            return _names(cells)
        start = list(itertools.islice(rows, 4 * SAMPLE_ROWS))
        self._header_line = max((line for line, _ in start if line < found[0]), default=0)
        width = max((len(_names(own)) for line, own in start if line >= found[0]), default=0)
        return [str(number + 1) for number in range(width)]

    def _blocks(self) -> Iterator[Block]:
        with self.path.open("rb") as file:
            rows = self._whole(self._rows(file))
            while some := list(itertools.islice(rows, self.chunk_rows)):
                cells = np.empty((len(some), len(self.header)), object)
                for own, (_, given) in zip(cells, some, strict=True):
                    own[:] = np.fromiter(given, object, len(own))
                done = 1 if file.closed else file.tell() / self.path.stat().st_size
                yield Block(list(cells.T), [line for line, _ in some], done)

    def _whole(self, rows: Iterable[Row]) -> Iterator[Row]:
        header, width = list(map(folded, self.header)), len(self.header)
        named = any(name[:1].isalpha() for name in header)
        for line, cells in rows:
            if not _filled(cells):
                continue
            if len(cells) < width or _filled(cells[width:]):
                raise ValueError(
                    f"{self.name}, row {line}: it has {len(cells)} cells, "
                    f"but the header has {width}"
                )
            last = named and isinstance(cells[width - 1], str) and folded(cells[width - 1])
            if last != header[-1] or list(map(folded, _names(cells))) != header:
                yield line, cells


class TextTable(RowTable):
    """Rows are numbered by the line that they end on."""

    delimiter: str
    header_is_a_row = True

    def _header(self, expected: Sequence[str]) -> list[str]:
        csv.field_size_limit(LONGEST_CELL)
        text = self._sample().removeprefix("\ufeff")

        def rows(delimiter: str) -> Iterator[Row]:
            lines = io.StringIO(text, newline="")
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            return ((reader.line_num, cells) for cells in reader)

        found = {each: _likeliest_header(rows(each), expected) for each in DELIMITERS}
        self.delimiter = max(found, key=lambda each: found[each][0])
        return self._headed(found[self.delimiter][1], rows(self.delimiter))

    def _sample(self) -> str:
        with self.path.open("rb") as file:
            sample = file.read(SAMPLE_BYTES)
        if len(sample) == SAMPLE_BYTES and (end := sample.rfind(b"\n") + 1):
            sample = sample[: end + (b"\0" in sample and end % 2)]  # Not within a character.
        matches = charset_normalizer.from_bytes(sample, cp_isolation=ENCODINGS, threshold=1)
        possible = {name for match in matches for name in match.could_be_from_charset}
        likeliest = next((name for name in ENCODINGS if name in possible or not sample), None)
        self._encoding = self.source.encoding or likeliest or "ascii"
        try:
            text = sample.decode(self._encoding, "replace")
        except LookupError:
            raise ValueError(f"--encoding {self._encoding!r} is not known") from None
        if self.source.encoding:
            return text
        if likeliest is None or "\0" in text:
            raise ValueError(f"{self.name} is no known table. If it is text, give its --encoding.")
        if likeliest == "cp1252" and (words := FOREIGN_WORD.findall(text)):
            doubt = f"{self.name} is not UTF-8, and as Windows-1252 it holds {words[0]!r}."
            advice = "--encoding, such as cp1251 or shift_jis"
            if 3 * len(GARBLED.findall(" ".join(words))) >= len(words):
                raise ValueError(f"{doubt} Give its {advice}.")
            say(f"{doubt} If that is wrong, give its {advice}.")
        return text

    def _rows(self, file: IO[bytes]) -> Iterator[Row]:
        with io.TextIOWrapper(file, self._encoding, newline="") as text:
            first = (line.removeprefix("\ufeff") for line in itertools.islice(text, 1))
            lines = itertools.chain(first, text)
            reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
            try:
                for _ in range(self._header_line):
                    text.readline()
                yield from ((self._header_line + reader.line_num, cells) for cells in reader)
            except csv.Error as error:
                line = self._header_line + reader.line_num
                raise ValueError(f"{self.name}, row {line}: bad quoting ({error})") from None
            except UnicodeError:
                raise ValueError(
                    f"{self.name} is not all {self._encoding} after row {reader.line_num}. "
                    "Give its --encoding."
                ) from None


def _as_shown(cell: Any) -> Any:
    """A workbook keeps a date as its midnight."""
    return cell.date() if isinstance(cell, datetime) and cell.time() == time.min else cell


class Workbook(RowTable):
    """The first visible sheet like a table of the expected names. A formula gives its value."""

    ids_are_text = header_is_a_row = True

    @contextlib.contextmanager
    def _sheets(self, file: IO[bytes]) -> Iterator[dict[str, Iterator[Row]]]:
        import openpyxl

        warnings.filterwarnings("ignore", module="openpyxl")  # They are all about formatting.
        with readable(self.source, "xlsx"):
            sheets: dict[str, Iterator[Row]] = {}
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for sheet in (each for each in book.worksheets if each.sheet_state == "visible"):
                sheet.reset_dimensions()  # Some programs record too few rows.
                sheets[sheet.title] = enumerate(sheet.iter_rows(values_only=True), 1)
            yield sheets

    def _header(self, expected: Sequence[str]) -> list[str]:
        with self.path.open("rb") as file, self._sheets(file) as sheets:
            starts = {
                name: list(itertools.islice(sheets[name], 4 * SAMPLE_ROWS)) for name in sheets
            }
        found = {name: _likeliest_header(rows, expected) for name, rows in starts.items()}

        def merit(name: str) -> tuple[Any, ...]:  # Notes may name the columns, but hold no numbers.
            cells = (cell for _, row in starts[name][found[name][1][0] :] for cell in row)
            return *found[name][0][:2], any(isinstance(cell, int | float) for cell in cells)

        self._sheet = max(found, key=merit)
        if sum(bool(merit) for merit, _ in found.values()) > 1:
            say(f"Of the sheets of {self.name}, only {self._sheet!r} is read.")
        return self._headed(found[self._sheet][1], starts[self._sheet])

    def _rows(self, file: IO[bytes]) -> Iterator[Row]:
        with self._sheets(file) as sheets:
            for line, cells in itertools.islice(sheets[self._sheet], self._header_line, None):
                yield line, (*map(_as_shown, cells), *[None] * (len(self.header) - len(cells)))


class JsonLines(RowTable):
    """An object on each line. A name that one lacks is an empty cell."""

    ids_are_text = True

    def _objects(self, file: IO[bytes]) -> Iterator[tuple[int, dict[str, Any]]]:
        for line, data in enumerate(file, 1):
            try:
                text = data.decode(self.source.encoding or "utf-8-sig").strip()
                found = json.loads(text or "{}")
            except (ValueError, LookupError, RecursionError) as error:
                found = getattr(error, "msg", error)
            if not isinstance(found, dict):
                raise ValueError(f"{self.name}, row {line}: it is no JSON object ({found!s:.80})")
            yield line, found

    def _header(self, expected: Sequence[str]) -> list[str]:
        names: dict[str, Any] = {}
        with self.path.open("rb") as file:  # An expert may first vote far down, so all is read.
            for _, cells in self._objects(file):
                if not cells.keys() <= names.keys():
                    names |= {name: cells[name] for name in cells if name not in names}
        self.first_row = list(names.values())
        return list(names)

    def _rows(self, file: IO[bytes]) -> Iterator[Row]:
        for line, cells in self._objects(file):
            yield line, [cells.get(name) for name in self.header]
