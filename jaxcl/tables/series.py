"""Read a table file of forecasts and outcomes, for any number of series."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcl._host.ids import Id, listing
from jaxcl._host.terminal import say
from jaxcl.tables import roles
from jaxcl.tables.batch import SUM_ROUNDING
from jaxcl.tables.faults import CellError
from jaxcl.tables.inputs import InputColumns
from jaxcl.tables.kinds import DATE, ROWS_TO_JUDGE
from jaxcl.tables.readers import Chunk, Table, TableError
from jaxcl.tables.times import parse_times

TOO_LARGE = 3  # A column is no forecast if it is usually this many times the largest outcome.
DATE_NAMES = ("date", "datetime", "timestamp")  # Such a column may hold numbers, as 20240131.


class ForecastColumns(InputColumns):
    """The input columns of a `QuantileEnsemble`: one column of numbers for each forecast."""

    def read(self, chunk: Chunk) -> Any:
        """Return a data frame of the forecasts, with NaN for a gap."""
        X = roles.numbers(chunk, self.columns, gaps_allowed=True, faults=self.unnamed)
        return pd.DataFrame(X, columns=self.names or None)


class Named(NamedTuple):
    """The columns that the user has named, and the format of the dates if that was given."""

    label: str
    series: str | None
    time: str | None  # By default it is the one column that holds dates, if there is one.
    time_format: str | None


class History(NamedTuple):
    """A table's rows that have an outcome, in time order, named as `partial_fit` takes them."""

    X: Any
    y: np.ndarray
    series: np.ndarray | None
    time: np.ndarray | None


def read_history(table: Table, model: Any, named: Named, *, extra_allowed: bool = False) -> History:
    """Read a whole table, put it in time order, and pass over the rows whose outcome is empty.

    `model` is the `QuantileEnsemble`, which may be new. `extra_allowed` is as for `InputColumns`.
    """
    taken: list[Any] = [None if name is None else table.find(name) for name in named[:3]]
    label_at, series_at, time_at = taken
    chunks, known = table.chunks(), getattr(model, "series_", [])
    check_series_are_named(known, named.series)
    if not (first := next(chunks, None)):
        raise TableError(f"{table.name} has no rows")
    time_at = _dates_in(first, taken) if time_at is None else time_at
    inputs, parts = (
        ForecastColumns(table, model, [*taken, time_at], extra_allowed=extra_allowed),
        [],
    )
    for chunk in itertools.chain([first], chunks):
        y = roles.numbers(chunk, [label_at], gaps_allowed=True)[:, 0]
        ids = roles.owners(chunk, series_at, None, known[:2])
        times: Any = None if time_at is None else chunk.text(time_at)
        parts.append((inputs.read(chunk), y, ids, times, chunk.rows))
    frames, *others = zip(*parts, strict=True)
    joined: list[Any] = [None if each[0] is None else np.concatenate(each) for each in others]
    X, y, ids, times, lines = pd.concat(frames), *joined

    if not len(used := np.flatnonzero(~np.isnan(y))):
        raise TableError(f"{table.name}: no row has an outcome in column {named.label!r}")
    if time_at is not None:
        try:
            times = parse_times(times[used], named.time_format)
        except CellError as fault:
            raise Chunk(table, [], lines[used]).error(replace(fault, column=time_at)) from None
        used, times = used[times.argsort(kind="stable")], np.sort(times)
    history = History(X.iloc[used], y[used], None if ids is None else ids[used], times)
    _check_for_slips(table, history, model)
    if len(used) < len(y):
        say(f"Rows that have no outcome are passed over: {len(y) - len(used):,}.")
    if time_at is not None:
        start, end = pd.Index(times[[0, -1]]).astype(str)
        say(f"Rows are ordered by column {table.columns[time_at]!r}, from {start} to {end}.")
    return history


def check_series_are_named(known: list[Id], series: Any) -> None:
    """Refuse rows that name no `series`, if all of the model's `known` series have names."""
    if series is None and known and None not in known:
        raise ValueError(f"the model has the series {listing(known, 3)}, so it needs --series")


def _dates_in(chunk: Chunk, taken: list[int | None]) -> int | None:
    """Find the one column of dates among those that have no other role."""
    table, found = chunk.table, []
    for column in sorted(set(range(len(table.header))) - table.ignored.union(taken)):
        are_dates = [bool(DATE.match(str(x).strip())) for x in chunk.cells(column)[:ROWS_TO_JUDGE]]
        if np.mean(are_dates) > 0.5 or table.columns[column].casefold() in DATE_NAMES:
            found.append(column)
    if len(found) > 1:
        names = listing(table.columns[column] for column in found)
        advice = "Name the one that orders the rows with --time, and --ignore the others."
        raise TableError(f"{table.name} has several columns of dates: {names}. {advice}")
    return found[0] if found else None


def _check_for_slips(table: Table, history: History, model: Any) -> None:
    """Refuse a row of totals, and a column of series or times that was taken for a forecast."""
    X, y, series, times = history
    if series is None and times is not None and len(np.unique(times)) <= 2 / 3 * len(times):
        advice = "If the table holds several series, give --series. If not, --ignore the times."
        raise TableError(f"{table.name}: many rows have the same time. {advice}")
    is_sum = np.isclose(y[-1], y[:-1].sum(), SUM_ROUNDING)
    if is_sum and len(y) >= ROWS_TO_JUDGE and abs(y[-1]) > 2 * abs(y[:-1]).max():
        raise TableError(f"{table.name}: its last row holds the sums of the others. Delete it.")
    # An exact regression also takes inputs in other units than the outcome's.
    if model.window == "auto" and not hasattr(model, "series_") and len(y) >= ROWS_TO_JUDGE:
        largest = np.abs(y).max() or np.inf
        if wild := X.columns[X.abs().median() > TOO_LARGE * largest].tolist():
            fault = f"column {listing(wild)} is far too large to be a forecast of the outcome"
            raise TableError(f"{table.name}: {fault}. Name it in --ignore, --time or --series.")
