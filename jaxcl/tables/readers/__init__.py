"""Read a table file of any size in chunks: CSV, xlsx, JSON Lines, NPZ or Parquet.

The file may be compressed, or come on standard input. Its format is told from its first bytes,
since a pipe has no name, and a browser may unpack a file without renaming it.
"""

import contextlib
import importlib
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from jaxcl.tables.readers._arrays import NpzTable, ParquetTable
from jaxcl.tables.readers._records import JsonLines
from jaxcl.tables.readers._table import Chunk, Source, Table, TableError, reading_as
from jaxcl.tables.readers._text import TextTable
from jaxcl.tables.readers._workbook import Workbook

__all__ = ["Chunk", "Source", "Table", "TableError", "read"]

ZIP = b"PK\x03\x04"
ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
# The module whose `open` unpacks a file that starts with these bytes.
UNPACKERS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh\d1AY&SY": "bz2",
    rb"\xfd7zXZ": "lzma",
    rb"\(\xb5/\xfd": ZSTD,
}
NOT_READ = {
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook",
    rb"PK.{28}mimetype": "an OpenDocument file",
    rb'\s*(\[\s*\{\s*"|\{\s*\n)': "JSON, but not one object on each line",
    rb"(?i)(\s*%[^\n]*\n)*\s*@relation\s": "ARFF",
}
# The first line is an object, and so is any second. A CSV's title may be one too.
JSON_LINES = rb'(?!\s*+[^\n]*\n\s*+[^{])\s*\{\s*"([^"\\]|\\.)*"\s*:'


@contextlib.contextmanager
def read(source: Source, expected: Sequence[str]) -> Iterator[Table]:
    """Open a table. The `expected` column names help to find its header below any titles."""
    with contextlib.ExitStack() as stack:

        def temporary_copy(stream: IO[bytes]) -> Path:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "table"
            with path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
            return path

        path = Path(source.name)
        if source.name == "-":
            path = temporary_copy(sys.stdin.buffer)
        elif not path.is_file():  # A pipe can be read only once.
            path = temporary_copy(stack.enter_context(path.open("rb")))
        start = _first_bytes(path)
        with reading_as(source, "a compressed file"):
            if packed := _unpacked(path, start):
                path = temporary_copy(stack.enter_context(packed))
        yield _format(source, path)(source, path, expected)


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2**16).removeprefix(b"\xef\xbb\xbf")  # UTF-8's byte order mark


def _unpacked(path: Path, start: bytes) -> IO[bytes] | None:
    """Open the one file that a compressed file holds. Return None for any other file."""
    for magic, module in UNPACKERS.items():
        if re.match(magic, start):
            return importlib.import_module(module).open(path)
    if not start.startswith(ZIP):
        return None
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
        return archive.open(names[0]) if len(names) == 1 and not names[0].endswith(".npy") else None


def _format(source: Source, path: Path) -> type[Table]:
    start = _first_bytes(path)
    for magic, what in NOT_READ.items():
        if re.match(magic, start, re.DOTALL):
            raise TableError(f"{source} is {what}, which is not read. Save it as CSV or xlsx.")
    if start.startswith(ZIP):
        with reading_as(source, "a zip file"), zipfile.ZipFile(path) as archive:
            return Workbook if "xl/workbook.xml" in archive.namelist() else NpzTable
    if re.match(JSON_LINES, start):
        return JsonLines
    return ParquetTable if start.startswith(b"PAR1") else TextTable
