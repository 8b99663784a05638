"""CSV and its relatives."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import charset_normalizer
import numpy as np

from jaxcl.cli.tables._table import Chunk, Table, folded

DELIMITERS = ",;\t|"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
SAMPLE_BYTES, SAMPLE_ROWS = 2**20, 50


def _filled(row: list[str]) -> bool:
    return any(map(str.strip, row))


class TextTable(Table):
    """Rows are numbered by the line that they end on."""

    def _header(self, expected: Sequence[str]) -> list[str]:
        with self.path.open("rb") as file:
            sample = file.read(SAMPLE_BYTES)
        self.encoding = self.source.encoding or self._encoding_of(sample)
        try:
            text = sample.decode(self.encoding, "replace")
        except LookupError:
            raise ValueError(f"--encoding {self.encoding!r} is not known") from None

        # The header is the row that holds the most expected names, and failing that the first row
        # of the usual width. Titles may stand above it.
        wanted, best = set(map(folded, expected)), None
        for delimiter in DELIMITERS:
            reader = csv.reader(
                io.StringIO(text.removeprefix("\ufeff"), newline=""),
                delimiter=delimiter,
                skipinitialspace=True,
            )
            try:
                rows = [
                    (reader.line_num, row)
                    for row in itertools.islice(filter(_filled, reader), SAMPLE_ROWS)
                ]
            except csv.Error:
                continue
            widths = Counter(len(row) for _, row in rows)
            for line, row in rows:
                names = {folded(cell) for cell in row} - {""}
                merit = len(wanted & names), len(names) > 1, widths[len(row)], -line, len(row)
                if best is None or merit > best[0]:
                    best = merit, delimiter, line, row
        if best is None:
            raise ValueError(f"{self.name} is empty, or is not a table")
        _, self.delimiter, self.header_line, header = best
        while not header[-1].strip():
            header.pop()
        return header

    def _encoding_of(self, sample: bytes) -> str:
        if len(sample) == SAMPLE_BYTES and b"\0" not in sample:
            sample = sample[: sample.rfind(b"\n") + 1] or sample  # Not within a character.
        matches = charset_normalizer.from_bytes(sample, cp_isolation=ENCODINGS, threshold=1)
        found = {name for match in matches for name in match.could_be_from_charset}
        encoding = next((name for name in ENCODINGS if name in found or not sample), None)
        if encoding is None or "\0" in sample.decode(encoding, "replace"):
            raise ValueError(
                f"{self.name} is not CSV, NPZ or Parquet. If it is text, give its --encoding."
            )
        return encoding

    def _rows(self, file: io.TextIOWrapper) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(file, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        width = len(self.columns)
        try:
            for _ in range(self.header_line):
                file.readline()
            for row in filter(_filled, reader):
                line = self.header_line + reader.line_num
                if len(row) < width or _filled(row[width:]):
                    raise ValueError(
                        f"{self.name}, row {line}: it has {len(row)} cells, "
                        f"but the header has {width}"
                    )
                yield line, row[:width]
        except csv.Error as error:
            raise ValueError(
                f"{self.name}, row {self.header_line + reader.line_num}: bad quoting ({error})"
            ) from None
        except UnicodeError:
            raise ValueError(
                f"{self.name} is not all {self.encoding} after row {reader.line_num}. "
                "Give its --encoding."
            ) from None

    def _chunks(self) -> Iterator[tuple[Chunk, float]]:
        with (
            self.path.open("rb") as file,
            io.TextIOWrapper(file, self.encoding, newline="") as text,
        ):
            rows = self._rows(text)
            while some := list(itertools.islice(rows, self.chunk_rows)):
                lines, cells = zip(*some, strict=True)
                yield (
                    Chunk(self, list(np.array(cells, object).T), lines),
                    file.tell() / self.path.stat().st_size,
                )
