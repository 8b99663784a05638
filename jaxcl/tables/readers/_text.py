"""CSV and its relatives, parsed by `pandas.read_csv` a chunk at a time.

pandas fills a short row with gaps in silence, and does not say which line a row came from. So
each line first passes one guard, which counts its fields and notes its number.
"""

import csv
import functools
import io
import itertools
import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import IO

import charset_normalizer
import numpy as np
import pandas as pd

from jaxcl._host.terminal import say
from jaxcl.tables.numbers import LIKELY_COMMA, decimal_mark
from jaxcl.tables.readers._records import SAMPLE_ROWS, Record, RecordTable, find_header
from jaxcl.tables.readers._table import Chunk, TableError

SEPARATORS = ",;\t|"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of preference
SAMPLE_BYTES = 2**20
LONGEST_CELL = 2**24
BYTE_ORDER_MARK = "\ufeff"


class TextTable(RecordTable):
    """A text table. A row has the number of the line that it ends on."""

    header_is_a_row = True

    def _read_header(self, expected: Sequence[str]) -> list[str]:
        csv.field_size_limit(LONGEST_CELL)
        self._start = self._decode_start().removeprefix(BYTE_ORDER_MARK)
        samples = {
            each: list(itertools.islice(self._sample(each), SAMPLE_ROWS)) for each in SEPARATORS
        }
        found = {each: find_header(samples[each], expected) for each in SEPARATORS}
        self._separator = max(found, key=lambda each: found[each][0])
        return self._take_header(samples[self._separator], found[self._separator][1])

    def _decode_start(self) -> str:
        """Settle the encoding, and return the first lines."""
        with self.path.open("rb") as file:
            start = file.read(SAMPLE_BYTES)
        if len(start) == SAMPLE_BYTES and (end := start.rfind(b"\n") + 1):
            start = start[: end + (b"\0" in start and end % 2)]  # In UTF-16, "\n" has two bytes.
        matches = charset_normalizer.from_bytes(start, cp_isolation=ENCODINGS, threshold=math.inf)
        possible = {name for match in matches for name in match.could_be_from_charset}
        self._encoding = self.source.encoding or next((x for x in ENCODINGS if x in possible), "")
        try:
            text = start.decode(self._encoding, "replace") if self._encoding else "\0"
        except LookupError:
            raise ValueError(f"--encoding {self._encoding!r} is not known") from None
        if "\0" in text:
            raise TableError(f"{self.name} is no known table. If it is text, give its --encoding.")
        if self._encoding == "cp1252" and not self.source.encoding:
            example = re.findall(r"\w{0,20}[^\0-\x7f]+\w{0,20}", text)[0]
            say(
                f"{self.name} is not UTF-8, and as Windows-1252 it holds {example!r}. "
                "If that is wrong, give its --encoding, such as cp1251 or shift_jis."
            )
        return text

    def _sample(self, separator: str) -> Iterator[Record]:
        """Split the first lines, to find the separator, the header and the decimal mark."""
        lines = io.StringIO(self._start, newline="")
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        return ((reader.line_num, cells) for cells in reader)

    def _read_chunks(self) -> Iterator[tuple[Chunk, float]]:
        not_inputs = self.ignored | self.roles
        rows = (cells for number, cells in self._sample(self._separator) if number > self._skipped)
        inputs = (cell for cells in rows for at, cell in enumerate(cells) if at not in not_inputs)
        otherwise = LIKELY_COMMA if self._separator == ";" else None
        self.decimal = self.decimal or decimal_mark(inputs) or otherwise
        return super()._read_chunks()

    def _read_records(self, file: IO[bytes]) -> Iterator[tuple[int, str]]:
        """Guard the lines, and yield each row of data as text with the right number of fields.

        Counting separators clears nearly every line. The `csv` module splits any other: an empty
        row, a repeated header, a row of another width, or one with a line break in a cell.
        """
        separator, width, number = self._separator, len(self.header), self._skipped
        padding = f'{separator} \t"\xa0'
        words = [name.strip() for name in self.header if name.strip()[:1].isalpha()]
        header_word = max(words, key=len, default="\n")
        lines = enumerate(text := io.TextIOWrapper(file, self._encoding, newline=""), 1)
        try:
            for number, line in itertools.islice(lines, self._skipped, None):
                row = unquoted = line.rstrip("\r\n")
                if '"' in row:
                    pieces = row.split('"')
                    unquoted = "".join(pieces[::2]) if len(pieces) % 2 else separator * width
                is_whole = unquoted.count(separator) == width - 1
                if is_whole and row.lstrip(padding) and header_word not in row:
                    yield number, row
                    continue
                rest = itertools.chain([line.removeprefix(BYTE_ORDER_MARK)], (x for _, x in lines))
                reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
                cells, last = next(reader), number + reader.line_num - 1
                if self._is_data(last, cells):
                    yield (
                        last,
                        separator.join('"' + x.replace('"', '""') + '"' for x in cells[:width]),
                    )
        except csv.Error as error:
            raise TableError(f"{self.name}, row {number}: bad quoting ({error})") from None
        except UnicodeError:
            message = f"{self.name} is not all {self._encoding} after row {number}."
            raise TableError(f"{message} Give its --encoding.") from None
        finally:
            text.close()

    def _chunk(self, rows: Sequence[str], numbers: Sequence[int]) -> Chunk:
        """Let pandas convert the plain numbers.

        It would turn "007" into 7, so a column that is first asked for as text is parsed again.
        From the next chunk on, it is kept as text from the start.
        """
        data, everything = "\n".join(rows).encode(), range(len(self.header))
        as_text = everything if self.decimal == LIKELY_COMMA else set(self.roles)
        columns = self._parse(data, as_text)
        parse_as_text = functools.cache(lambda: self._parse(data, everything))

        def as_typed(column: int) -> np.ndarray:
            self.roles.add(column)
            return columns[column] if column in as_text else parse_as_text()[column]

        return Chunk(self, columns, numbers, as_typed)

    def _parse(self, data: bytes, as_text: Collection[int]) -> list[np.ndarray]:
        frame = pd.read_csv(
            io.BytesIO(data),
            sep=self._separator,
            header=None,
            dtype=dict.fromkeys(as_text, object),
            decimal="," if self.decimal == "," else ".",
            na_values=[""],
            keep_default_na=False,
            skipinitialspace=True,
            low_memory=False,
        )
        return [column.to_numpy() for _, column in frame.items()]
