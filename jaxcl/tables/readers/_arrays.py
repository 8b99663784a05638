"""The formats that store typed arrays: NumPy's NPZ, and Parquet."""

import itertools
import math
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from jaxcl.tables.readers._table import Chunk, Table, TableError, reading_as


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
            for batch in itertools.islice(parquet.iter_batches(1), 1):
                cells = (_cells(column)[0] for column in batch.columns)
                self.first_row = [x.tolist() if isinstance(x, np.ndarray) else x for x in cells]
            return parquet.schema_arrow.names

    def _read_chunks(self, file: IO[bytes]) -> Iterator[Chunk]:
        with reading_as(self.source, "Parquet"), self._open(file) as parquet:
            end = 0
            for batch in parquet.iter_batches(self.chunk_rows):
                start, end = end, end + len(batch)
                yield Chunk(self, [*map(_cells, batch.columns)], range(start + 1, end + 1))


def _cells(column: Any) -> np.ndarray:
    column = column.storage if hasattr(column.type, "shape") else column  # Tensors become lists.
    if column.null_count:  # `to_numpy` would turn whole numbers beside a gap into floats.
        return np.fromiter(column.to_pylist(), object)
    return column.to_numpy(zero_copy_only=False)
