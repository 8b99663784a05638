"""Read a data frame of any library (pandas, polars, pyarrow and so on) through narwhals."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd


class Frame:
    """A data frame, with its column `names`. They may repeat, as pandas allows."""

    def __init__(self, names: tuple[Any, ...], frame: nw.DataFrame[Any]) -> None:
        self.names, self._frame = names, frame

    @staticmethod
    def of(table: Any) -> "Frame | None":
        """Wrap a data frame. Return None for an array, or anything else without column names."""
        if isinstance(table, np.ndarray | list | tuple):
            return None
        if isinstance(table, pd.DataFrame) and not table.columns.is_unique:
            numbered = table.set_axis(range(table.shape[1]), axis=1)  # narwhals refuses repeats.
            return Frame(tuple(table.columns), nw.from_native(numbered))
        frame = nw.from_native(table, pass_through=True)
        if isinstance(frame, nw.LazyFrame):
            frame = frame.collect()
        elif frame is table and hasattr(table, "schema") and hasattr(table, "__arrow_c_stream__"):
            frame = nw.from_arrow(table, backend="pyarrow")  # such as a record batch
        return Frame(tuple(frame.columns), frame) if isinstance(frame, nw.DataFrame) else None

    def numbers(self) -> np.ndarray | None:
        """Return the whole frame as one array, or None unless every column has a numeric type."""
        if dtypes := self._numpy_dtypes("biuf"):
            return self._frame.to_native().to_numpy(np.result_type(*dtypes))
        if all(dtype.is_numeric() for dtype in self._frame.schema.values()):
            values = self._frame.to_numpy()
            return None if values.dtype == object else values
        return None

    def columns(self) -> list[Any]:
        """Return each column as an array of numbers or of objects, or as a `pandas.Categorical`."""
        return [_cells(series) for series in self._frame.iter_columns()]

    def labels(self) -> np.ndarray:
        """Return the whole frame as one array, in which each value keeps its own type."""
        if len(self._numpy_dtypes("biufO")) == 1:
            return np.asarray(self._frame.to_native())
        columns = [np.fromiter(series.to_list(), object) for series in self._frame.iter_columns()]
        return np.stack(columns, 1) if columns else np.empty(self._frame.shape)

    def _numpy_dtypes(self, kinds: str) -> set[np.dtype]:
        """Return a pandas frame's types if all are NumPy's, of these kinds; otherwise nothing.

        This shortcut matters: asking narwhals for each column's type outlasts a prediction.
        """
        frame = self._frame
        dtypes = set(frame.to_native().dtypes) if frame.implementation.is_pandas() else set()
        are_plain = all(isinstance(dtype, np.dtype) and dtype.kind in kinds for dtype in dtypes)
        return dtypes if are_plain else set()


def _cells(series: nw.Series[Any]) -> Any:
    # As floats, long ids would be rounded.
    if (series.dtype.is_integer() or series.dtype == nw.Boolean) and not series.null_count():
        return series.to_numpy()
    if series.dtype.is_float():
        return series.cast(nw.Float64).to_numpy().astype(float, copy=False)
    cells = np.fromiter(series.to_list(), object)
    cells[pd.isna(cells)] = None
    return pd.Categorical(cells) if series.dtype in (nw.Categorical, nw.Enum) else cells
