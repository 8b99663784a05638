"""Check what a `QuantileEnsemble` is given in Python: forecasts, outcomes and times."""

from typing import Any

import numpy as np
import pandas as pd

from jaxcl._host.ids import check_one_for_each_row
from jaxcl.features.fill_codes import ColumnSums, find_fill_codes, find_gaps
from jaxcl.tables.faults import CellError, RowError
from jaxcl.tables.numbers import LARGEST_VALUE
from jaxcl.tables.rows import Rows, read_numbers, with_codes_as_gaps
from jaxcl.tables.schema import Schema
from jaxcl.tables.times import parse_times


def read_forecasts(X: Any, columns: Schema | None) -> Rows:
    """Check some forecasts against the model's `columns`, if it has any. X may be flat."""
    if len(X.shape if hasattr(X, "shape") else np.shape(X)) == 1:
        X = np.asanyarray(X)[:, None]
    return read_numbers(X, columns, "QuantileEnsemble")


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


def read_times(time: Any, rows: int) -> np.ndarray | None:
    """Return a number for each row's time, if there are any. A date is in seconds since 1970."""
    if time is None:
        return None
    cells = np.asarray(time) if np.ndim(time) else np.full(rows, time)
    check_one_for_each_row("time", cells, rows)
    try:
        times = parse_times(cells.astype(object) if cells.dtype.kind == "U" else cells)
    except CellError as fault:
        raise ValueError(f"time: {fault.subject} in row {fault.row} {fault.complaint}") from None
    is_date = times.dtype.kind == "M"
    return times.astype("M8[us]").astype(float) / 1e6 if is_date else times.astype(float)


def forecasts_with_gaps(
    rows: Rows, codes: np.ndarray, sums: list[ColumnSums], y: Any = 0, owns: Any = ()
) -> tuple[np.ndarray, list[ColumnSums]]:
    """Turn the fill codes that lie far outside their own series into gaps, and warn of them.

    Such an outcome is refused, but only if it is negative: a price may really spike to 9999.

    Args:
        rows: The forecasts.
        codes: Each row's series, as a position in `sums`.
        sums: Each series' sums of its forecasts and outcomes.
        y: In learning, the outcomes.
        owns: In learning, the positions of each series' rows, which first join its sums.

    Returns:
        The forecasts in float64, and the sums.
    """
    table = np.column_stack([rows.X, y + np.zeros(len(codes))])
    cells, sums = find_gaps(table, sums, codes, owns)
    is_outcome = cells[1] == rows.X.shape[1]
    for row in cells[0, is_outcome & (table[*cells] < 0)].tolist():
        complaint = f"the outcome {table[row, -1]:.8g} is a fill code. Leave out such rows."
        raise RowError(f"y, row {row}: {complaint}", row, complaint)
    return with_codes_as_gaps(rows, cells[:, ~is_outcome]).X.astype(float), sums


def plain_forecast(X: np.ndarray) -> np.ndarray:
    """Return the mean of each row's forecasts, without gaps and fill codes. NaN if none is left.

    Even a code that may be a real value is left out. So a row's plain error never depends on what
    its series has learned, and it tells a row that comes again.
    """
    X = X.copy()
    X[*find_fill_codes(X)] = np.nan
    with np.errstate(invalid="ignore"):
        return np.nansum(X, 1) / np.isfinite(X).sum(1)
