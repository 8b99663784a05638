"""Tables of any size in chunks, from text, NPZ or Parquet, in a file or on standard input."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxcl.cli.tables._binary import NpzTable, ParquetTable
from jaxcl.cli.tables._table import Chunk, Source, Table
from jaxcl.cli.tables._text import TextTable

__all__ = ["Chunk", "Source", "Table", "read"]


@contextlib.contextmanager
def read(source: Source, expected: Sequence[str]) -> Iterator[Table]:
    """Open a table, in the format that its first bytes show. `expected` names find its header."""
    with contextlib.ExitStack() as stack:
        path = Path(source.name)
        if source.name == "-" or not path.is_file():  # A pipe can be read only once.
            stream = (
                sys.stdin.buffer if source.name == "-" else stack.enter_context(path.open("rb"))
            )
            path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "table"
            with path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
        with path.open("rb") as file:
            kind = {b"PK\x03\x04": NpzTable, b"PAR1": ParquetTable}.get(file.read(4), TextTable)
        yield kind(source, path, expected)
