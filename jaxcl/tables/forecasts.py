"""Check what a `QuantileEnsemble` is given in Python: forecasts, outcomes and times."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._host.ids import check_one_for_each_row
from jaxcl.features.encoding import Encoding
from jaxcl.tables.faults import CellError
from jaxcl.tables.numbers import LARGEST_VALUE
from jaxcl.tables.rows import read_rows
from jaxcl.tables.schema import Schema
from jaxcl.tables.times import parse_times

NUMBERS_WITH_GAPS = SimpleNamespace(missing="impute", categorical=None, text=None)
NO_CATEGORIES = Encoding()  # With this, text among the forecasts is an error.


def read_forecasts(X: Any, columns: Schema | None, estimator: str) -> tuple[np.ndarray, Schema]:
    """Return the forecasts (rows, forecasts) with NaN for a gap, and their columns.

    A flat X is a single forecast for each row. `columns` are the model's, if it has any yet.
    """
    if len(X.shape if hasattr(X, "shape") else np.shape(X)) == 1:
        X = np.asanyarray(X)[:, None]
    rows = read_rows(X, columns, NO_CATEGORIES, NUMBERS_WITH_GAPS, estimator)
    return rows.X.astype(float, copy=False), rows.schema


def read_outcomes(y: Any, rows: int) -> np.ndarray:
    """Return a finite number for each row, or raise a `ValueError` that names the first other."""
    given = np.asanyarray(y)
    check_one_for_each_row("y", given, rows)
    given = given.astype(str) if given.dtype.kind in "cmM" else given  # pandas would convert these.
    outcomes = pd.to_numeric(pd.Series(given), "coerce").to_numpy(float)
    if (bad := ~(np.abs(outcomes) <= LARGEST_VALUE)).any():
        value = given[row := bad.argmax()]
        fault = "is missing (None or NaN)" if pd.isna(value) else f"holds {value}"
        advice = f"Outcomes must be finite numbers, at most {LARGEST_VALUE:g} in size."
        raise ValueError(f"y {fault} in row {row}. {advice}")
    return outcomes


def read_times(time: Any, rows: int) -> np.ndarray:
    """Return a number for each row's time. A date is in seconds since 1970, and no time is NaN."""
    if time is None:
        return np.full(rows, np.nan)
    cells = np.asarray(time) if np.ndim(time) else np.full(rows, time)
    check_one_for_each_row("time", cells, rows)
    try:
        times = parse_times(cells.astype(object) if cells.dtype.kind == "U" else cells)
    except CellError as fault:
        raise ValueError(f"time: {fault.subject} in row {fault.row} {fault.complaint}") from None
    if times.dtype.kind == "M":
        return (times.astype("M8[us]") - np.datetime64("1970")) / np.timedelta64(1, "s")
    return times.astype(float)
