"""Take apart what Python users pass as X, into one matrix of floats or into separate columns.

X is an array, a list of rows, or a data frame of any library that narwhals knows: pandas, polars,
pyarrow and others.
"""

import contextlib
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from jaxcl.tables.faults import WrongTypeError

FLOATS = (np.float64, np.float32)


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
        """Return the whole frame as floats, or None unless every column has a numeric type."""
        if dtypes := self._numpy_dtypes("biuf"):
            values = self._frame.to_native().to_numpy(np.result_type(*dtypes))
        elif all(dtype.is_numeric() for dtype in self._frame.schema.values()):
            values = self._frame.to_numpy()
        else:
            return None
        return None if values.dtype == object else array_numbers(values, "the model")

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


def _cells(series: Any) -> Any:
    # As floats, long ids would be rounded.
    if (series.dtype.is_integer() or series.dtype == nw.Boolean) and not series.null_count():
        return series.to_numpy()
    if series.dtype.is_float():
        return series.cast(nw.Float64).to_numpy().astype(float, copy=False)
    cells = np.fromiter(series.to_list(), object)
    cells[pd.isna(cells)] = None
    return pd.Categorical(cells) if series.dtype in (nw.Categorical, nw.Enum) else cells


def array_numbers(X: Any, estimator: str) -> np.ndarray | None:
    """Return an array or a list of rows as floats, or None if it holds text that is no number."""
    if type(X) is np.ndarray and X.dtype in FLOATS and X.ndim == 2 and X.shape[1]:
        return X
    from sklearn.utils.validation import check_array  # `jaxcl predict` starts without it.

    if getattr(getattr(X, "dtype", None), "kind", None) in ("m", "M"):
        raise ValueError("X holds dates or times. Encode them as numbers.")
    try:
        X = np.ma.filled(X.astype(float), np.nan) if isinstance(X, np.ma.MaskedArray) else X
        allowed = {"ensure_all_finite": False, "ensure_min_samples": 0}
        return check_array(X, dtype=FLOATS, estimator=estimator, input_name="X", **allowed)
    except TypeError as error:
        raise WrongTypeError(str(error)) from None
    except ValueError:
        with contextlib.suppress(ValueError):
            cells = np.asarray(X, object)
            if cells.ndim == 2 and any(isinstance(cell, str) for cell in cells.flat):
                return None
        raise


def array_columns(X: Any) -> list[np.ndarray]:
    """Split an array or a list of rows into columns. Among objects, a gap is None."""
    cells = np.asarray(X, None if hasattr(X, "dtype") else object)
    if cells.ndim != 2 or not cells.shape[1]:
        raise ValueError(f"X must have rows and columns, not the shape {cells.shape}")
    if cells.dtype.kind not in "biuf" or np.ma.is_masked(X):
        cells = cells.astype(str if cells.dtype.kind in "mM" else object).astype(object)
        cells[pd.isna(cells) | np.ma.getmask(X)] = None
    return list(cells.T)


def texts_as_frame(X: Any, names: list[Any]) -> Any:
    """Turn a flat list of texts into a frame with the one column `names`. Leave any other X."""
    is_flat_list = isinstance(X, list | tuple) and all(np.ndim(each) == 0 for each in X[:1])
    if len(names) == 1 and (is_flat_list or len(getattr(X, "shape", ())) == 1):
        return pd.DataFrame({names[0]: pd.Series(list(X), dtype=object)})
    return X
