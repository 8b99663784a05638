"""CSV and its relatives, parsed by `pandas.read_csv` a chunk at a time.

pandas fills a short row with gaps in silence, and does not say which line a row came from. So the
lines first pass one guard, which counts their fields and notes their numbers. Lines that fail it
are split by the `csv` module, and are then refused, dropped, or tidied for pandas.
"""

import csv
import functools
import io
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import IO, Any

import charset_normalizer
import numpy as np
import pandas as pd

from jaxcl._host.terminal import say
from jaxcl.tables.numbers import LIKELY_COMMA, decimal_mark
from jaxcl.tables.readers._records import SAMPLE_ROWS, Block, Record, RecordTable, find_header
from jaxcl.tables.readers._table import Chunk, TableError

SEPARATORS = ",;\t|"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of preference
SAMPLE_BYTES = 2**20
BLOCK_CHARACTERS = 2**17  # The guard takes so many at once. An odd line slows only its own block.
LONGEST_CELL = 2**24
BLANKS = ' \t\xa0"\r\n'.encode()  # Beside separators, an empty row holds only these.


def _split(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    """Return a `csv` reader. Files that were joined may have a byte order mark on any line."""
    unmarked = (line.removeprefix("\ufeff") for line in lines)
    return csv.reader(unmarked, delimiter=separator, skipinitialspace=True, strict=strict)


class TextTable(RecordTable):
    """A text table. A row has the number of the line that it ends on."""

    header_is_a_row = True

    def _read_header(self, expected: Sequence[str]) -> list[str]:
        csv.field_size_limit(LONGEST_CELL)
        self._start = self._decode_start()
        samples = {x: list(itertools.islice(self._sample(x), SAMPLE_ROWS)) for x in SEPARATORS}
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
            text = start.decode(self._encoding, "replace") if self._encoding else None
        except LookupError:
            raise ValueError(f"--encoding {self._encoding!r} is not known") from None
        if text is None or ("\0" in text and not self.source.encoding):
            raise TableError(f"{self.name} is no known table. If it is text, give its --encoding.")
        if self._encoding == "cp1252" and not self.source.encoding:
            words = re.findall(r"\b\w*[^\0-\x7f]+\w*|[^\0-\x7f]+\w*", text)
            say(
                f"{self.name} is not UTF-8, and as Windows-1252 it holds {words[0]!r}. "
                "If that is wrong, give its --encoding, such as cp1251 or shift_jis."
            )
        return text

    def _sample(self, separator: str) -> Iterator[Record]:
        """Split the first lines, to find the separator, the header and the decimal mark."""
        reader = _split(io.StringIO(self._start, newline=""), separator)
        return ((reader.line_num, cells) for cells in reader)

    def _read_chunks(self) -> Iterator[tuple[Chunk, float]]:
        not_inputs = self.ignored | self.roles
        rows = (cells for number, cells in self._sample(self._separator) if number > self._skipped)
        inputs = (cell for cells in rows for at, cell in enumerate(cells) if at not in not_inputs)
        otherwise = LIKELY_COMMA if self._separator == ";" else None
        self.decimal = self.decimal or decimal_mark(inputs) or otherwise
        return super()._read_chunks()

    def _read_blocks(self, file: IO[bytes]) -> Iterator[Block]:
        """Yield the rows of data as lines of UTF-8, each with the right number of fields."""
        number = self._skipped  # of the last line that was read
        with io.TextIOWrapper(file, self._encoding, newline="") as text:
            try:
                for _ in range(self._skipped):
                    text.readline()
                while block := text.read(BLOCK_CHARACTERS) + text.readline():
                    before = number
                    if lines := self._regular_lines(block.encode()):
                        number += len(lines)
                        yield range(before + 1, number + 1), lines
                        continue
                    odd_lines = io.StringIO(block, newline="").readlines()
                    # A quoted cell may run on past the end of the block.
                    reader = _split(itertools.chain(odd_lines, text), self._separator, strict=True)
                    while reader.line_num < len(odd_lines):
                        cells, number = next(reader), before + reader.line_num
                        if self._is_data(number, cells):
                            yield [number], [self._tidy_line(cells)]
            except csv.Error as error:
                raise TableError(f"{self.name}, row {number + 1}: bad quoting ({error})") from None
            except UnicodeError:
                message = f"{self.name} is not all {self._encoding} after row {number}."
                raise TableError(f"{message} Give its --encoding.") from None

    def _regular_lines(self, block: bytes) -> list[bytes] | None:
        """Return a block's lines if each is a row of data with the header's width.

        The guard deletes all but the separators and line ends, and compares what is left with the
        outline of a perfect table. That takes a fraction of the time of splitting the lines.
        """
        separator, lines = self._separator.encode(), io.BytesIO(block).readlines()
        marks = block.translate(None, bytes(range(256)).translate(None, separator + b'"\r\n'))
        if b"\r" in marks and marks.count(b"\r") != block.count(b"\r\n"):
            return None  # A carriage return on its own ends a line too.
        outline = b"".join(marks.split(b'"')[::2])  # What stands in quotes does not count.
        perfect_row = separator * (len(self.header) - 1) + (b"\r\n" if b"\r" in marks else b"\n")
        are_filled = all(map(bytes.lstrip, lines, itertools.repeat(separator + BLANKS)))
        words = self._header_words
        may_hold_header = words and all(word.encode() in block for word in words)
        is_regular = outline == perfect_row * len(lines) and are_filled and not may_hold_header
        return lines if is_regular else None

    def _tidy_line(self, cells: list[str]) -> bytes:
        quoted = ('"' + cell.replace('"', '""') + '"' for cell in cells[: len(self.header)])
        return f"{self._separator.join(quoted)}\n".encode()

    def _chunk(self, rows: Sequence[bytes], numbers: Sequence[int]) -> Chunk:
        """Let pandas convert the plain numbers.

        It would turn "007" into 7, so a column that is first asked for as text is parsed again.
        From the next chunk on, it is kept as text from the start.
        """
        data, everything = b"".join(rows), range(len(self.header))
        points_in_doubt = self.decimal == LIKELY_COMMA and b"." in data
        as_text = everything if points_in_doubt else set(self.roles)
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
            skipinitialspace=b" " in data,  # It slows the parser by a quarter.
            low_memory=False,
        )
        return [column.to_numpy() for _, column in frame.items()]
