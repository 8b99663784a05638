"""Excel's xlsx, read a row at a time by openpyxl. Each cell is as a spreadsheet shows it."""

import contextlib
import itertools
import posixpath
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np

from jaxcl._host.terminal import say
from jaxcl.tables.faults import CellError
from jaxcl.tables.readers._records import (
    SAMPLE_ROWS,
    Record,
    SpelledChunk,
    TableWithHeaderRow,
    find_header,
    in_chunks,
)
from jaxcl.tables.readers._table import Chunk, reading_as

ByRow = dict[int, list[Any]]

CONTROL_CODE = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # Excel saves a carriage return as _x000D_.
UNSAVED = CellError("it", "is a formula with no saved value. Save the file from a spreadsheet")


class Workbook(TableWithHeaderRow):
    """The visible sheet of an xlsx file that is most like a table with the expected names."""

    @contextlib.contextmanager
    def _sheets(self, file: IO[bytes]) -> Iterator[dict[str, Any]]:
        import openpyxl

        warnings.filterwarnings("ignore", module="openpyxl")  # They are all about formatting.
        with reading_as(self.source, "xlsx"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            yield {each.title: each for each in book.worksheets if each.sheet_state == "visible"}

    def _read_header(self, file: IO[bytes], expected: Sequence[str]) -> list[str]:
        with self._sheets(file) as sheets:
            samples = {x: list(itertools.islice(_records(sheets[x]), SAMPLE_ROWS)) for x in sheets}
        found = {name: find_header(sample, expected) for name, sample in samples.items()}

        def score(name: str) -> tuple[Any, ...]:
            """A sheet of notes may name the columns too, but it holds no numbers."""
            cells = (cell for _, row in samples[name][found[name][1] + 1 :] for cell in row)
            return found[name][0][:2], any(isinstance(cell, int | float) for cell in cells)

        self._sheet = max(found, key=score)
        if sum(bool(header_score) for header_score, _ in found.values()) > 1:
            say(f"Of the sheets of {self.name}, only {self._sheet!r} is read.")
        return self._take_header(samples[self._sheet], found[self._sheet][1])

    def _read_chunks(self, file: IO[bytes]) -> Iterator[Chunk]:
        with self._sheets(file) as sheets, zipfile.ZipFile(self.path) as archive:
            records = self._data(sheets[self._sheet], *_survey(archive, self._sheet))
            yield from in_chunks(self, records, WorkbookChunk)

    def _data(self, sheet: Any, merged: ByRow, valueless: ByRow) -> Iterator[Record]:
        """Yield the rows of data. A merged cell gives its value to every cell that it covers."""
        width = len(self.header)
        covered: dict[int, tuple[int, Any]] = {}  # for a column: a merged cell's last row and value
        for number, saved in itertools.islice(_records(sheet), self._skipped, None):
            cells = [*saved, *[None] * (width - len(saved))]
            for column, instead in valueless.get(number, ()):
                if column < width:
                    cells[column] = instead
            is_data = self._is_data(number, cells)
            for columns, last in merged.get(number, ()):
                if len(columns) < width:  # One that spans the table is a heading.
                    covered |= {at: (last, cells[columns[0]]) for at in columns if at < width}
            for column, (last, value) in covered.items():
                cells[column] = value if number <= last else cells[column]
            if is_data:
                yield number, cells[:width]


class WorkbookChunk(SpelledChunk):
    """A chunk in which a cell that has no value is a `CellError`, raised if its column is used."""

    def cells(self, column: int) -> np.ndarray:
        """Return a column as objects, or refuse it."""
        for row, cell in enumerate(cells := super().cells(column)):
            if isinstance(cell, CellError):
                raise self.error(CellError(cell.subject, cell.complaint, row, column))
        return cells


def _records(sheet: Any) -> Iterator[Record]:
    def unescaped(text: str) -> str:
        return CONTROL_CODE.sub(lambda code: chr(int(code[1], 16)), text)

    sheet.reset_dimensions()  # Some programs record too few rows.
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, [unescaped(cell) if isinstance(cell, str) else cell for cell in cells]


def _sheet_file(archive: zipfile.ZipFile, book: ElementTree.Element, title: str) -> str:
    """Return the name of a sheet's XML, to which the workbook points through a relationship."""
    [sheet] = (x for x in book.iterfind("{*}sheets/*") if x.get("name") == title)
    [pointer] = (value for name, value in sheet.items() if name.endswith("}id"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    [target] = (x.attrib["Target"] for x in links if x.get("Id") == pointer)
    return posixpath.normpath(posixpath.join("/xl", target))[1:]


def _survey(archive: zipfile.ZipFile, title: str) -> tuple[ByRow, ByRow]:
    """Find in a sheet's XML what openpyxl does not tell while it reads a row at a time.

    Returns:
        By row, the merged cells that begin there, each as its columns and its last row. And by row,
        the cells without a value, each as its column and what takes its place.
    """
    from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

    merged, valueless, zeros = defaultdict(list), defaultdict(list), {}
    book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    # XlsxWriter saves 0 for every formula, and asks the spreadsheet to work them all out.
    is_stale = book.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    lacking: dict[str, CellError | None] = {}
    with archive.open(_sheet_file(archive, book, title)) as source:
        for _, element in ElementTree.iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "row":
                element.clear()
            elif tag == "mergeCell":
                left, top, right, bottom = range_boundaries(element.get("ref"))
                merged[top].append((range(left - 1, right), bottom))
            elif tag == "c" and (place := element.get("r")):
                parts = {part.tag.rpartition("}")[2]: part.text or "" for part in element}
                kind, value = element.get("t"), parts.get("v")
                if kind == "e" and value:
                    lacking[place] = None if value == "#N/A" else CellError(value, "is an error")
                elif "f" in parts and not (value or "is" in parts or (kind, value) == ("str", "")):
                    lacking[place] = UNSAVED
                elif "f" in parts and (is_stale := is_stale and value == "0"):
                    zeros[place] = UNSAVED
    for place, instead in (lacking | zeros if is_stale else lacking).items():
        row, column = coordinate_to_tuple(place)
        valueless[row].append((column - 1, instead))
    return merged, valueless
