"""The formats that store typed arrays: NumPy's NPZ, and Parquet."""

import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from datetime import time
from decimal import Decimal
from typing import IO, Any
from uuid import UUID

import numpy as np
import pandas as pd
from numpy.lib import format as npy

from jaxcl._host.ids import listing
from jaxcl._host.terminal import say
from jaxcl.tables.readers._table import Chunk, Table, TableError, reading_as

LISTS_AT_ONCE = 64  # in the search for a column's first list


def _read_layout(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read the head of an array's file: its shape, whether it is in Fortran order, and its type."""
    is_old = npy.read_magic(file) == (1, 0)
    return npy.read_array_header_1_0(file) if is_old else npy.read_array_header_2_0(file)


class NpzTable(Table):
    """Each array as long as the largest gives columns: `name`, or `name0`, `name1` and so on.

    `numpy.load` would read each array whole, so the bytes are read here, a chunk at a time.
    """

    def _read_header(self, file: IO[bytes], expected: Sequence[str]) -> list[str]:
        with reading_as(self.source, "NPZ"), zipfile.ZipFile(file) as archive:
            files = [name for name in archive.namelist() if name.endswith(".npy")]
            shapes = {
                name: shape for name in files if (shape := _read_layout(archive.open(name))[0])
            }
            if not shapes:
                raise ValueError("it holds no arrays. If it holds several tables, unpack it")
        self._length = max(shapes.values(), key=math.prod)[0]
        self._files = [name for name, shape in shapes.items() if shape[0] == self._length]
        return [
            name.removesuffix(".npy") + (str(place) if len(shapes[name]) > 1 else "")
            for name in self._files
            for place in range(math.prod(shapes[name][1:]))
        ]

    def _read_chunks(self, file: IO[bytes]) -> Iterator[Chunk]:
        with reading_as(self.source, "NPZ"), zipfile.ZipFile(file) as archive:
            arrays = [self._pieces(archive.open(name)) for name in self._files]
            for start in range(0, self._length, self.chunk_rows):
                columns = [column for pieces in arrays for column in next(pieces).T]
                yield Chunk(self, columns, range(start + 1, start + 1 + len(columns[0])))

    def _pieces(self, file: IO[bytes]) -> Iterator[np.ndarray]:
        """Yield an array's rows as matrices."""
        shape, is_fortran, dtype = _read_layout(file)
        if dtype.hasobject:
            raise ValueError(
                f"{file.name} holds Python objects, which are never unpickled. Save it as str"
            )
        whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F") if is_fortran else None
        for start in range(0, self._length, self.chunk_rows):
            rows, width = min(self.chunk_rows, self._length - start), math.prod(shape[1:])
            if whole is None:
                piece = np.frombuffer(file.read(rows * width * dtype.itemsize), dtype)
            else:
                piece = whole[start : start + rows]
            yield piece.reshape(rows, width).astype(dtype.newbyteorder("="), copy=False)


class ParquetTable(Table):
    """A Parquet file, read by pyarrow, which is in the `parquet` extra."""

    def _open(self, file: IO[bytes]) -> Any:
        try:
            from pyarrow.parquet import ParquetFile
        except ImportError:
            raise TableError(f"{self.name} is Parquet, which needs: pip install pyarrow") from None
        return ParquetFile(file, pre_buffer=False, buffer_size=2**16)

    def _read_header(self, file: IO[bytes], expected: Sequence[str]) -> list[str]:
        with reading_as(self.source, "Parquet"), self._open(file) as parquet:
            schema = parquet.schema_arrow
            self.first_values = [_first_list(parquet, field) for field in schema]
            frame = schema.pandas_metadata or {}  # It is there if pandas wrote the file.
            self._in_pandas = {each.get("field_name"): each for each in frame.get("columns", ())}
            self.index = [name for name in frame.get("index_columns", ()) if name in schema.names]
            if named := [name for name in self.index if not name.startswith("__index_level_")]:
                say(f"The index of {self.name}, {listing(named)}, is not an input.")
            return schema.names

    def _read_chunks(self, file: IO[bytes]) -> Iterator[Chunk]:
        with reading_as(self.source, "Parquet"), self._open(file) as parquet:
            end, in_pandas = 0, [self._in_pandas.get(name, {}) for name in self.header]
            for batch in parquet.iter_batches(self.chunk_rows):
                start, end = end, end + len(batch)
                columns = [*map(_cells, batch.columns, in_pandas)]
                yield ParquetChunk(self, columns, range(start + 1, end + 1))


class ParquetChunk(Chunk):
    """A chunk in which a decimal, a UUID or a binary string that serves as an id is text."""

    def _as_typed(self, column: int) -> np.ndarray:
        cells = self.cells(column)
        return np.fromiter(map(_as_id, cells), object) if cells.dtype == object else cells


def _as_id(cell: Any) -> Any:
    if isinstance(cell, bytes):
        try:
            return cell.decode()
        except UnicodeError:
            return cell.hex()
    return str(cell) if isinstance(cell, Decimal | UUID | time) else cell


def _first_list(parquet: Any, field: Any) -> Any:
    """Return a column's first list that is not empty, or None."""
    if not getattr(field.type, "storage_type", field.type).num_fields:
        return None
    batches = parquet.iter_batches(LISTS_AT_ONCE, columns=[field.name])
    return next((cell for batch in batches for cell in batch.column(0).to_pylist() if cell), None)


def _cells(column: Any, in_pandas: dict[str, Any]) -> Any:
    """Return a column's values, which are the same whether or not there are nulls among them."""
    given = column.drop_null()
    if getattr(given.type, "extension_name", "") == "arrow.uuid":
        values = np.fromiter(given.to_pylist(), object)
    else:  # Tensors are stored as lists.
        values = getattr(given, "storage", given).to_numpy(zero_copy_only=False)
    if period := re.fullmatch(r"period\[(.+)\]", str(in_pandas.get("numpy_type"))):
        values = np.array(pd.PeriodIndex.from_ordinals(values, freq=period[1]).astype(str), object)
    if column.null_count:
        present, values = values, np.full(len(column), None)
        is_given = column.is_valid().to_numpy(zero_copy_only=False)
        values[is_given] = present.astype(str) if present.dtype.kind in "mM" else present
    is_categorical = in_pandas.get("pandas_type") == "categorical" and values.dtype.kind != "M"
    return pd.Categorical(values) if is_categorical else values
