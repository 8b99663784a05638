"""Read a table file of forecasts and outcomes, for any number of series."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxcl._host.ids import Id, listing
from jaxcl._host.terminal import say
from jaxcl.tables import roles
from jaxcl.tables.batch import signs_of_sums
from jaxcl.tables.faults import CellError
from jaxcl.tables.inputs import InputColumns
from jaxcl.tables.kinds import DATE, ROWS_TO_JUDGE
from jaxcl.tables.readers import Chunk, Table, TableError
from jaxcl.tables.times import parse_times

TOO_LARGE = 3  # A column is no forecast if it is usually this many times the largest outcome.
DATE_NAMES = ("date", "datetime", "timestamp")  # Such a column may hold numbers, as 20240131.
SAME_DATES = (
    "many rows of one series have the same date. If they are different series or horizons, give "
    "--series. If they follow each other, name the dates in --time. Otherwise --ignore the dates."
)


class ForecastColumns(InputColumns):
    """The input columns of a `QuantileEnsemble`: one column of numbers for each forecast."""

    def read(self, chunk: Chunk) -> Any:
        """Return a data frame of the forecasts, with NaN for a gap."""
        X = roles.numbers(chunk, self.columns, gaps_allowed=True, faults=self.unnamed)
        return pd.DataFrame(X, columns=self.names or None)


class History(ForecastColumns):
    """The columns of a table that has outcomes too. It is read as one chunk, to be put in order.

    Args:
        table: The table.
        model: The `QuantileEnsemble`, which may be new.
        names: The columns of the outcome, the series and the time. The last two may be None. By
            default the time is the one column that holds dates, if there is one.
        form: The format of the dates, if it was given.
        **options: As for `InputColumns`.

    Attributes:
        roles: The positions of those three columns.
    """

    def __init__(self, table: Table, model: Any, names: Any, form: Any, **options: Any) -> None:
        self.model, self.form, self.is_time_named = model, form, names[2] is not None
        self.roles: list[Any] = [None if name is None else table.find(name) for name in names]
        check_series_are_named(getattr(model, "series_", []), names[1])
        if not (first := next(table.chunks(), None)):
            raise TableError(f"{table.name} has no rows")
        self.roles[2] = self.roles[2] if self.is_time_named else _dates_in(first, self.roles)
        super().__init__(table, model, self.roles, **options)
        table.chunk_rows, self._notices = sys.maxsize, list[str]()

    def arguments(self, chunk: Chunk) -> dict[str, Any]:
        """Return the keywords of `partial_fit`, for the rows that have an outcome, in time order.

        The chunk's row numbers are put in that order too, so that messages name the right ones.
        """
        (label_at, series_at, time_at), table, time = self.roles, self.table, None
        X, y = self.read(chunk), roles.numbers(chunk, [label_at], gaps_allowed=True)[:, 0]
        series = roles.owners(chunk, series_at, None, getattr(self.model, "series_", [])[:2])
        used, lines = np.flatnonzero(~np.isnan(y)), np.array(chunk.rows)
        if not len(used):
            raise TableError(f"{table.name}: no row has an outcome")
        if gaps := len(y) - len(used):
            self._notices.append(f"Rows that have no outcome are passed over: {gaps:,}.")
        if time_at is not None:
            try:
                time = parse_times(chunk.text(time_at)[used], self.form)
            except CellError as fault:
                raise Chunk(table, [], lines[used]).error(replace(fault, column=time_at)) from None
            used, time = used[time.argsort(kind="stable")], np.sort(time)
            span = " to ".join(pd.Index(time[[0, -1]]).astype(str))
            self._notices += [f"Rows are ordered by {chunk.where(None, time_at)}, from {span}."]
        series, chunk.rows = None if series is None else series[used], lines[used]
        given = {"X": X.iloc[used], "y": y[used], "series": series, "time": time}
        self._check_for_slips(**given)
        return given

    def tell(self) -> None:
        """Say how the rows were read. Call it once they are accepted, so a refusal stands alone."""
        for notice in self._notices:
            say(notice)

    def _check_for_slips(self, X: Any, y: np.ndarray, series: Any, time: Any) -> None:
        """Refuse a row of totals, and a column that seems to have been given the wrong role."""
        repeats = pd.DataFrame({"series": series, "time": time}, X.index).duplicated().mean()
        if time is not None and repeats >= 1 / 3 and not self.is_time_named:
            raise ValueError(SAME_DATES)
        if len(y) < ROWS_TO_JUDGE:
            return
        if signs_of_sums(y[:, None], -1, y.sum(keepdims=True)) == 2:
            raise ValueError("its last row holds the sums of the others. Delete it.")
        # An exact regression also takes inputs in other units than the outcome's.
        wild = X.columns[X.abs().median() > TOO_LARGE * (np.abs(y).max() or np.inf)].tolist()
        if wild and self.model.window == "auto" and not hasattr(self.model, "series_"):
            fault = f"column {listing(wild)} is far too large to be a forecast of the outcome"
            raise ValueError(f"{fault}. Name it in --ignore, --time or --series.")


def check_series_are_named(known: list[Id], series: Any) -> None:
    """Refuse rows that name no `series`, if all of the model's `known` series have names."""
    if series is None and known and None not in known:
        raise ValueError(f"the model has the series {listing(known, 3)}, so it needs --series")


def _dates_in(chunk: Chunk, taken: list[int | None]) -> int | None:
    """Find the one column of dates among those that have no other role."""
    table, found = chunk.table, {}
    for column in sorted(set(range(len(table.header))) - table.ignored.union(taken)):
        are_dates = [bool(DATE.match(str(x).strip())) for x in chunk.cells(column)[:ROWS_TO_JUDGE]]
        if np.mean(are_dates) > 0.5 or table.columns[column].casefold() in DATE_NAMES:
            found[table.columns[column]] = column
    if len(found) > 1:
        advice = "Name the one that orders the rows with --time, and --ignore the others."
        raise TableError(f"{table.name} has several columns of dates: {listing(found)}. {advice}")
    return next(iter(found.values()), None)
