"""CSV and its relatives, parsed by `pandas.read_csv` a chunk at a time.

pandas fills a short row with gaps in silence, and does not say which line a row came from. So the
lines first pass a quick guard, a block at a time. A block that fails it is split by the `csv`
module, and each of its rows is then refused, dropped, or tidied for pandas.
"""

import csv
import functools
import io
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import charset_normalizer
import numpy as np
import pandas as pd

from jaxcl._host.terminal import say
from jaxcl.tables.numbers import LIKELY_COMMA, decimal_mark
from jaxcl.tables.readers._records import SAMPLE_ROWS, Record, TableWithHeaderRow, find_header
from jaxcl.tables.readers._table import Chunk, TableError

SEPARATORS = ",;\t|"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of preference
SAMPLE_BYTES = 2**20
BLOCK_CHARACTERS = 2**19  # The guard takes so many at once. An odd line slows only its own block.
LONGEST_CELL = 2**24
BLANKS = ' \t\xa0"\r\n'.encode()  # Beside separators, an empty row holds only these.
NUMERALS = b"-./0123456789"  # They follow one another in ASCII.
# What other scripts turn into as Windows-1252: whole words of accents, or Japanese lead bytes.
GARBLED = re.compile(r"(?<![a-zA-Z])[À-ÖØ-öø-ÿŒŠ]{3,}(?![a-zA-Z])|ƒ[^0-9 ]ƒ")
FOREIGN_WORD = re.compile(r"(?<!\w)[a-zA-Z0-9_]*+[^\0-\x7f\xa0][\w\x80-\x9f\xa1-\uffff]*")

Block = tuple[np.ndarray, np.ndarray, bytes]  # some rows' numbers, their ends, and their UTF-8


def _split(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    """Return a `csv` reader. Files that were joined may have a byte order mark on any line."""
    unmarked = (line.removeprefix("\ufeff") for line in lines)
    return csv.reader(unmarked, delimiter=separator, skipinitialspace=True, strict=strict)


def _words_and_ends(block: bytes) -> tuple[bytes, np.ndarray]:
    """Return the little that is left of a block without its numerals, and where its lines end."""
    characters = np.frombuffer(block, np.uint8)
    places = np.flatnonzero(characters - NUMERALS[0] >= len(NUMERALS))  # Lower bytes wrap round.
    words = characters.take(places)
    return words.tobytes(), places[words == ord("\n")] + 1


def _is_one_of(characters: np.ndarray, wanted: bytes) -> np.ndarray:
    return np.bincount(list(wanted), minlength=256).astype(bool).take(characters)


class TextTable(TableWithHeaderRow):
    """A text table. A row has the number of the line that it ends on."""

    def _read_header(self, file: IO[bytes], expected: Sequence[str]) -> list[str]:
        csv.field_size_limit(LONGEST_CELL)
        self._start = self._decode(file.read(SAMPLE_BYTES))
        samples = {x: list(itertools.islice(self._sample(x), SAMPLE_ROWS)) for x in SEPARATORS}
        found = {each: find_header(samples[each], expected) for each in SEPARATORS}
        self.separator = max(found, key=lambda each: found[each][0])
        return self._take_header(samples[self.separator], found[self.separator][1])

    def _decode(self, start: bytes) -> str:
        """Settle the encoding from the file's start, and return the whole lines of that start."""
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
        is_guess = self._encoding == "cp1252" and not self.source.encoding
        if is_guess and (words := FOREIGN_WORD.findall(text)):
            doubt = f"{self.name} is not UTF-8, and as Windows-1252 it holds {words[0]!r}."
            advice = "--encoding, such as cp1251 or shift_jis"
            # A table has too few words for charset-normalizer to tell such encodings apart.
            if 3 * len(GARBLED.findall(" ".join(words))) >= len(words):
                raise TableError(f"{doubt} Give its {advice}.")
            say(f"{doubt} If that is wrong, give its {advice}.")
        return text

    def _sample(self, separator: str) -> Iterator[Record]:
        """Split the first lines, to find the separator, the header and the decimal mark."""
        reader = _split(io.StringIO(self._start, newline=""), separator)
        return ((reader.line_num, cells) for cells in reader)

    def _read_chunks(self, file: IO[bytes]) -> Iterator[Chunk]:
        not_inputs = self.ignored | self.roles
        rows = (cells for number, cells in self._sample(self.separator) if number > self._skipped)
        inputs = (cell for cells in rows for at, cell in enumerate(cells) if at not in not_inputs)
        otherwise = LIKELY_COMMA if self.separator == ";" else None
        self.decimal = self.decimal or decimal_mark(inputs) or otherwise

        waiting: list[Block] = []
        lacking = self.chunk_rows
        for numbers, ends, data in self._read_blocks(file):
            while len(numbers) >= lacking:  # This block fills a chunk, and is cut there.
                cut = ends[lacking - 1]
                yield TextChunk(self, [*waiting, (numbers[:lacking], ends[:lacking], data[:cut])])
                numbers, ends, data = numbers[lacking:], ends[lacking:] - cut, data[cut:]
                waiting, lacking = [], self.chunk_rows
            waiting.append((numbers, ends, data))
            lacking -= len(numbers)
        if lacking < self.chunk_rows:
            yield TextChunk(self, waiting)

    def _read_blocks(self, file: IO[bytes]) -> Iterator[Block]:
        """Yield the rows of data, each with the header's width."""
        number = self._skipped  # of the last line that was read
        with io.TextIOWrapper(file, self._encoding, newline="") as text:
            try:
                for _ in range(self._skipped):
                    text.readline()
                while block := text.read(BLOCK_CHARACTERS) + text.readline():
                    before, data = number, block.encode()
                    words, ends = _words_and_ends(data)
                    if self._is_regular(data, words, ends):
                        number += len(ends)
                        yield np.arange(before, number) + 1, ends, data
                        continue
                    lines = io.StringIO(block, newline="").readlines()
                    # A quoted cell may run on past the end of the block.
                    reader = _split(itertools.chain(lines, text), self.separator, strict=True)
                    tidy = {}
                    while reader.line_num < len(lines):
                        cells, number = next(reader), before + reader.line_num
                        if self._is_data(number, cells):
                            tidy[number] = self._tidy_line(cells)
                    ends = np.cumsum([*map(len, tidy.values())], dtype=int)
                    yield np.fromiter(tidy, int), ends, b"".join(tidy.values())
            except csv.Error as error:
                raise TableError(f"{self.name}, row {number + 1}: bad quoting ({error})") from None
            except UnicodeError:
                message = f"{self.name} is not all {self._encoding} after row {number}."
                raise TableError(f"{message} Give its --encoding.") from None

    def _is_regular(self, block: bytes, words: bytes, ends: np.ndarray) -> bool:
        """Return whether each line of a block is surely a row of data with the header's width.

        This is the guard. It never splits the block, which would take longer than parsing it.
        """
        separator, characters = self.separator.encode(), np.frombuffer(block, np.uint8)
        marks = words.translate(None, bytes(range(256)).translate(None, separator + b'"\r\n'))

        # With only its separators and line ends, the block must look like a perfect table.
        line_end = b"\r\n" if b"\r" in marks else b"\n"
        perfect = (separator * (len(self.header) - 1) + line_end) * len(ends)
        # Most quotes hold no mark. Dropping those first saves splitting at each of them.
        unquoted = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
        if not block.endswith(line_end) or unquoted != perfect:
            return False
        if b"\r" in marks and marks.count(b"\r") != np.sum(characters[ends - 2] == ord("\r")):
            return False  # A carriage return on its own ends a line too.

        if b'"' in marks:  # A quote must open a cell, close it, or stand beside another quote.
            quotes = np.flatnonzero(characters == ord('"'))
            neighbours = characters[np.r_[quotes[::2] - 1, quotes[1::2] + 1]]
            if not _is_one_of(neighbours, separator + b'"\r\n').all():
                return False

        starts, blanks = np.r_[0, ends[:-1]], separator + BLANKS
        may_be_empty = _is_one_of(characters[starts], blanks)
        lines = map(slice, starts[may_be_empty].tolist(), ends[may_be_empty].tolist())
        if not all(block[line].lstrip(blanks) for line in lines):
            return False
        header = self.separator.join(self.header).encode().translate(None, NUMERALS)
        return not (self._header_has_words() and self._bare(header) in self._bare(words))

    def _bare(self, words: bytes) -> str:
        """Return some text without its case, quotes and padding, to spot a repeated header."""
        padding = b' "' if self.separator == "\t" else b' "\t'
        return words.translate(None, padding).decode().replace("\xa0", "").casefold()

    def _tidy_line(self, cells: list[str]) -> bytes:
        quoted = ('"' + cell.replace('"', '""') + '"' for cell in cells[: len(self.header)])
        return f"{self.separator.join(quoted)}\n".encode()


class TextChunk(Chunk):
    """Rows of a text table, in which pandas converts the plain numbers.

    It would turn "007" into 7, so a column that is first asked for as text is parsed again.
    From the next chunk on, it is kept as text from the start.
    """

    def __init__(self, table: TextTable, blocks: Sequence[Block]) -> None:
        numbers, _, texts = zip(*blocks, strict=True)
        data, rows = b"".join(texts), np.concatenate(numbers)
        self._read_csv = functools.partial(
            pd.read_csv,
            sep=table.separator,
            header=None,
            decimal="," if table.decimal == "," else ".",
            na_values=[""],
            keep_default_na=False,
            skipinitialspace=b" " in data,  # It slows the parser by a quarter.
            low_memory=False,
        )
        points_in_doubt = table.decimal == LIKELY_COMMA and b"." in data
        as_text = range(len(table.header)) if points_in_doubt else table.roles
        frame = self._read_csv(io.BytesIO(data), dtype=dict.fromkeys(as_text, object))
        self._data, self._text = data, frame[list(as_text)]
        super().__init__(table, [column.to_numpy() for _, column in frame.items()], rows)

    def _as_typed(self, column: int) -> np.ndarray:
        self.table.roles.add(column)
        if column not in self._text:
            self._text = self._read_csv(io.BytesIO(self._data), dtype=object)
        return self._text[column].to_numpy()
