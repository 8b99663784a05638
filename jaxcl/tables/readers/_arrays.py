"""Tables that are read a block of columns at a time: NumPy's NPZ, and Parquet."""

import contextlib
import itertools
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from jaxcl.tables.readers._table import Block, Table, readable


def _layout(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    old = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
        file
    )


class NpzTable(Table):
    """Each array as long as the largest gives columns: `name`, or `name0`, `name1` and so on."""

    def _header(self, expected: Sequence[str]) -> list[str]:
        with readable(self.source, "NPZ"), zipfile.ZipFile(self.path) as archive:
            layouts = {
                name: _layout(archive.open(name))
                for name in archive.namelist()
                if name.endswith(".npy")
            }
            shapes = {name: layout[0] for name, layout in layouts.items() if layout[0]}
            if not shapes:
                raise ValueError(
                    "it holds no arrays. If it is an archive of several tables, unpack it"
                )
            self.length = max(shapes.values(), key=np.prod)[0]
            self.members = [name for name, shape in shapes.items() if shape[0] == self.length]
            for name in self.members:
                if layouts[name][2].hasobject:
                    raise ValueError(
                        f"{name[:-4]} holds Python objects, which are never unpickled. "
                        "Save it as str"
                    )
        return [
            name[:-4] + ("" if len(shapes[name]) == 1 else str(index))
            for name in self.members
            for index in range(int(np.prod(shapes[name][1:])))
        ]

    def _pieces(self, file: IO[bytes]) -> Iterator[np.ndarray]:
        shape, by_columns, dtype = _layout(file)
        width = int(np.prod(shape[1:]))
        whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F") if by_columns else None
        for start in range(0, self.length, self.chunk_rows):
            rows = min(self.chunk_rows, self.length - start)
            if whole is None:
                block = np.frombuffer(file.read(rows * width * dtype.itemsize), dtype)
            else:
                block = whole[start : start + rows]
            yield block.reshape(rows, width).astype(dtype.newbyteorder("="), copy=False)

    def _blocks(self) -> Iterator[Block]:
        with readable(self.source, "NPZ"), zipfile.ZipFile(self.path) as archive:
            done = 0
            for pieces in zip(*(self._pieces(archive.open(x)) for x in self.members), strict=True):
                rows, done = range(done + 1, done + 1 + len(pieces[0])), done + len(pieces[0])
                columns = [column for piece in pieces for column in piece.T]
                yield Block(columns, rows, done / self.length)


def _columns(batch: Any) -> list[Any]:
    """A column of tensors is stored as one of lists."""
    return [each.storage if hasattr(each.type, "shape") else each for each in batch.columns]


class ParquetTable(Table):
    """It needs the `parquet` extra."""

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            import pyarrow.parquet
        except ImportError:
            raise ValueError(f"{self.name} is Parquet, which needs: pip install pyarrow") from None
        with (
            readable(self.source, "Parquet"),
            pyarrow.parquet.ParquetFile(self.path, pre_buffer=False, buffer_size=2**16) as file,
        ):
            yield file

    def _header(self, expected: Sequence[str]) -> list[str]:
        with self._open() as file:
            for batch in itertools.islice(file.iter_batches(1), 1):
                self.first_row = [
                    c[0].as_py() if hasattr(c, "value_lengths") else None for c in _columns(batch)
                ]
            return file.schema_arrow.names

    def _blocks(self) -> Iterator[Block]:
        with self._open() as file:
            done = 0
            for batch in file.iter_batches(self.chunk_rows):
                rows, done = range(done + 1, done + 1 + len(batch)), done + len(batch)
                # NumPy would turn whole numbers beside a gap into floats.
                columns = [
                    np.fromiter(c.to_pylist(), object)
                    if c.null_count
                    else c.to_numpy(zero_copy_only=False)
                    for c in _columns(batch)
                ]
                yield Block(columns, rows, done / file.metadata.num_rows)
