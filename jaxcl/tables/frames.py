"""A data frame of any library, as names and an array."""

from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Frame:
    """Columns whose names may repeat, as pandas allows and narwhals does not."""

    names: tuple[Any, ...]
    _columns: nw.DataFrame[Any]

    @staticmethod
    def of(table: Any) -> "Frame | None":
        """None for an array, or anything else whose columns have no names."""
        if isinstance(table, np.ndarray | list | tuple):
            return None
        if isinstance(table, pd.DataFrame) and not table.columns.is_unique:
            return Frame.of_pandas(table)
        frame = nw.from_native(table, pass_through=True)
        if isinstance(frame, nw.LazyFrame):
            frame = frame.collect()
        elif frame is table and hasattr(table, "schema") and hasattr(table, "__arrow_c_stream__"):
            frame = nw.from_arrow(table, backend="pyarrow")  # such as a record batch
        return Frame(tuple(frame.columns), frame) if isinstance(frame, nw.DataFrame) else None

    @staticmethod
    def of_pandas(table: pd.DataFrame) -> "Frame":
        """With any names."""
        numbered = table.set_axis(range(table.shape[1]), axis=1)
        return Frame(tuple(table.columns), nw.from_native(numbered))

    @property
    def rows(self) -> int:
        """How many there are."""
        return len(self._columns)

    def numbers(self) -> np.ndarray | None:
        """(rows, columns), with NaN for a gap; or None if a column holds anything else."""
        frame = self._columns
        # Asking pandas for each column's type takes longer than a prediction.
        if frame.implementation.is_pandas() and _are_plain(set(frame.to_native().dtypes), "iuf"):
            return frame.to_numpy()
        for name, dtype in frame.schema.items():
            if not (dtype.is_numeric() or dtype == nw.Boolean or _holds_numbers(frame[:, [name]])):
                return None
        values = frame.to_numpy()
        return np.where(pd.isna(values), np.nan, values) if values.dtype == object else values

    def column(self, position: int) -> tuple[np.ndarray, bool]:
        """Numbers with NaN for a gap, or objects with None; and whether its type is categorical."""
        series = self._columns[:, position]
        if series.dtype.is_integer() and not series.null_count():  # Floats would round long ids.
            return series.to_numpy(), False
        if series.dtype.is_float():
            return series.cast(nw.Float64).to_numpy().astype(float, copy=False), False
        values = np.fromiter(series.to_list(), object)
        values[pd.isna(values)] = None
        typed = series.dtype in (nw.Categorical, nw.Enum)
        return values, typed and not _holds_numbers(series.to_frame())

    def labels(self) -> np.ndarray:
        """(rows, columns), each value of its own type."""
        frame = self._columns
        kinds = set(frame.to_native().dtypes) if frame.implementation.is_pandas() else set()
        if len(kinds) == 1 and _are_plain(kinds, "biufO"):
            return np.asarray(frame.to_native())
        values = np.empty(frame.shape, object)
        for column, series in zip(values.T, frame.iter_columns(), strict=True):
            column[:] = np.fromiter(series.to_list(), object)
        return values


def _are_plain(dtypes: set[Any], kinds: str) -> bool:
    return all(isinstance(dtype, np.dtype) and dtype.kind in kinds for dtype in dtypes)


def _holds_numbers(frame: nw.DataFrame[Any]) -> bool:
    """Whether a column of objects or of categories holds nothing else."""
    values = next(frame.iter_columns()).drop_nulls().to_list()
    return all(hasattr(kind, "__float__") for kind in set(map(type, values)) - {np.str_})
