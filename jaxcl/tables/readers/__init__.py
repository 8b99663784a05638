"""Tables of any size in chunks, in a file or on standard input, compressed or not."""

import bz2
import contextlib
import gzip
import importlib
import lzma
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from jaxcl.tables.readers._arrays import NpzTable, ParquetTable
from jaxcl.tables.readers._chunk import Chunk, Fault
from jaxcl.tables.readers._numbers import is_number
from jaxcl.tables.readers._rows import JsonLines, TextTable, Workbook
from jaxcl.tables.readers._table import Source, Table, readable

__all__ = ["Chunk", "Fault", "Source", "Table", "is_number", "read"]

ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
# Formats by their first bytes, since a pipe has no name and a browser may have unpacked a file.
UNPACKERS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda path: importlib.import_module(ZSTD).open(path),
}
NOT_READ = {
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook",
    rb"PK.{28}mimetype": "an OpenDocument file",
    rb'(\xef\xbb\xbf)?\s*(\[\s*\{\s*"|\{\s*\n)': "JSON, but not one object on each line",
    rb"(?i)(\xef\xbb\xbf)?(\s*%[^\n]*\n)*\s*@relation\s": "ARFF",
}


@contextlib.contextmanager
def read(source: Source, expected: Sequence[str]) -> Iterator[Table]:
    """Open a table. `expected` names find its header."""
    with contextlib.ExitStack() as stack:

        def spooled(stream: IO[bytes]) -> Path:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "table"
            with path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
            return path

        path = Path(source.name)
        if source.name == "-":
            path = spooled(sys.stdin.buffer)
        elif not path.is_file():  # A pipe can be read only once.
            path = spooled(stack.enter_context(path.open("rb")))
        _start(path)  # For Python's own message, if it may not be read.
        with readable(source, "a compressed file"):
            if packed := _packed(path):
                path = spooled(stack.enter_context(packed))
        yield _kind(source, path)(source, path, expected)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2**16)


def _members(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]


def _packed(path: Path) -> IO[bytes] | None:
    """The one file that this one compresses, if it does."""
    start = _start(path)
    if start.startswith(b"PK\x03\x04"):
        names = _members(path)
        alone = len(names) == 1 and not names[0].endswith(".npy")
        return zipfile.ZipFile(path).open(names[0]) if alone else None
    return next(
        (unpack(path) for magic, unpack in UNPACKERS.items() if re.match(magic, start)), None
    )


def _kind(source: Source, path: Path) -> type[Table]:
    start = _start(path)
    for magic, what in NOT_READ.items():
        if re.match(magic, start, re.DOTALL):
            raise ValueError(f"{source} is {what}, which is not read. Save it as CSV or xlsx.")
    if start.startswith(b"PK\x03\x04"):
        return Workbook if "xl/workbook.xml" in _members(path) else NpzTable
    titled = re.match(rb"\s*+[^\n]*\n\s*+[^{]", start)  # A CSV's title may be an object too.
    if re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"([^"\\]|\\.)*"\s*:', start) and not titled:
        return JsonLines
    return ParquetTable if start.startswith(b"PAR1") else TextTable
