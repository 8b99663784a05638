"""All that a `QuantileEnsemble` has learned, in memory and in a file."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcl import quantiles
from jaxcl._core.checks import number, whole
from jaxcl._core.codes import ranks, rows_by_code
from jaxcl._core.containers import LARGEST, array, checked, container
from jaxcl._host.ids import Id
from jaxcl._host.limits import check_limit
from jaxcl._host.notices import warn
from jaxcl.estimators.by_id import Roster
from jaxcl.estimators.lanes import Lanes, with_lanes
from jaxcl.features.fill_codes import NO_SUMS, ColumnSums
from jaxcl.quantiles.scores import covered
from jaxcl.tables.faults import refuse_rows
from jaxcl.tables.forecasts import forecasts_with_gaps, plain_forecast
from jaxcl.tables.rows import Rows

RECENT_ROWS, NO_TIME = 100, -LARGEST
TOO_LATE = f"it is older than its series' last {RECENT_ROWS}, and some such rows may be new."
REMEDY = "To put them in their place, forget the series and learn its whole history."


@container
class Series:
    """What one series has taught.

    Attributes:
        times: The times of its `RECENT_ROWS` latest rows, in order. A row that came without a time
            has that of the row before it, or `NO_TIME`.
        errors: The plain forecast's error in those rows. With the time, it tells a row that comes
            again from a new one. `jaxcl evaluate` begins its baseline with these.
        sums: What the fill codes are judged by, for each forecast and then the outcome.
        lane: Its learner.
        delay: Its learner's delay.
        origin: What is subtracted from each row, since the learner is float32.
        rows: The number of its rows.
        loss: Their mean pinball loss, just before they were learned.
        coverage: The share of them that were then `covered`.
    """

    times: np.ndarray = array(RECENT_ROWS)
    errors: np.ndarray = array(RECENT_ROWS, gaps=True)
    sums: ColumnSums
    lane: bytes = b""
    delay: int = checked(whole(0), default=0)
    origin: float = checked(number("(-inf, inf)"), default=0.0)
    rows: int = checked(whole(1), default=0)
    loss: float = checked(number("[0, inf)"), default=0.0)
    coverage: float = checked(number("[0, 1]"), default=0.0)

    def has_learned(self, times: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Mark those of some rows in time order that the series has had.

        Rows that are older than the recent ones count as learned if one of those follows them, as
        in a table that has grown. But they must be no more than the series has had.
        """
        keys = np.r_[self.times, times] + 1j * np.nan_to_num(np.r_[self.errors, errors])
        known, given = keys[:RECENT_ROWS], keys[RECENT_ROWS:]  # A complex number holds a pair.
        is_known = ranks(given) < (given[:, None] == known).sum(1)  # Equal rows count one by one.
        is_old = ~is_known & (times <= self.times[0]) & (is_known[::-1].cumsum()[::-1] > 0)
        return is_known | (is_old & (is_old.sum() <= self.rows - RECENT_ROWS))

    def overlaps(self, start: float | None, errors: np.ndarray) -> bool:
        """Tell whether the series has had some of these rows, by their first time or errors."""
        if start is None or self.times[-1] == NO_TIME:
            return self.errors[-self.rows :].tobytes() in errors.astype(np.float32).tobytes()
        return start <= self.times[-1]

    def with_rows(self, times: Any, errors: Any, scores: np.ndarray, **learned: Any) -> "Series":
        """Return the series after more rows. `scores` has each one's loss and coverage.

        `learned` are its new sums, lane, delay and origin.
        """
        times, errors = np.concatenate([self.times, times]), np.concatenate([self.errors, errors])
        kept, rows = times.argsort(kind="stable")[-RECENT_ROWS:], self.rows + len(scores)
        for name, total in zip(("loss", "coverage"), scores.sum(0).tolist(), strict=True):
            learned[name] = (getattr(self, name) * self.rows + total) / rows
        return Series(times[kept], errors[kept], rows=rows, **learned)


NEW_SERIES = Series(np.full(RECENT_ROWS, NO_TIME), np.full(RECENT_ROWS, np.nan, "f4"), NO_SUMS)


@container
class SeriesRoster(Roster):
    """The `Series`, as the roster's members. `codes` holds each row's position among `names`."""

    def predicted(self, names: list[Id], codes: np.ndarray, rows: Rows) -> np.ndarray:
        """Return the quantiles of some rows of known series."""
        some = self.members.get_each(names, NEW_SERIES)
        X, _ = forecasts_with_gaps(rows, codes, [each.sums for each in some])
        found, owns = np.zeros((len(X), len(self.options["quantiles"]))), dict(rows_by_code(codes))
        origins = np.array([each.origin for each in some])[codes, None]
        for delay, group in _by_delay(some):
            work = {at: (some[at].lane, owns[at]) for at in group}
            lanes_of(self, delay).run(_predict, work, X - origins, found)
        return found + origins

    def taught(
        self, names: list[Id], codes: Any, rows: Rows, y: Any, times: Any, delay: int, skip: bool
    ) -> tuple[dict[Id, Series], np.ndarray]:
        """Return the series after these rows, and each row's quantiles from before it was learned.

        `times` may be None. A row whose time has passed is refused, unless repeats are to be
        skipped.
        """
        some, levels = self.members.get_each(names, NEW_SERIES), len(self.options["quantiles"])
        owns = [np.arange(len(y))] if len(some) == 1 else [own for _, own in rows_by_code(codes)]
        X, sums = forecasts_with_gaps(rows, codes, [each.sums for each in some], y, owns)
        table, errors = np.column_stack([X, y]), (y - plain_forecast(X)).astype(np.float32)
        latest, found = np.array([x.times[-1] for x in some])[codes], np.zeros((len(y), levels + 2))
        if times is None:
            times = latest
        else:
            refuse_rows((times <= latest) & (not skip), "it is no later than its series' last row")
            owns = _new_rows(some, owns, times, errors, latest)
        work, origins = {}, np.zeros(len(some))
        for at in np.flatnonzero([len(own) for own in owns]).tolist():
            lane, origins[at] = self._start(some[at], table[owns[at][0]], delay)
            work[at] = lane, owns[at]
        lanes_of(self, delay).check_memory(len(work), "series")
        lanes = lanes_of(self, delay).run(_learn, work, table - origins[codes, None], found)
        found[:, :levels] += origins[codes, None]
        taught = {}
        for at, (_, own) in work.items():
            # If a series begins with no forecast, its origin would give its first outcome away.
            if (early := own[: max(delay + 1 - some[at].rows, 0)]).size:
                found[early[np.isnan(X[early]).all(1)], :levels] = 0
            new = {"sums": sums[at], "lane": lanes[at], "delay": delay, "origin": origins.item(at)}
            taught[names[at]] = some[at].with_rows(times[own], errors[own], found[own, -2:], **new)
        return taught, found[:, :levels]

    def stored(self) -> "StoredSeries":
        """Return the roster as it is saved."""
        every = list(self.members.values())
        learners = {
            delay: lanes_of(self, delay).unpack([every[at].lane for at in group])
            for delay, group in _by_delay(every)
        }
        return StoredSeries(self.options, self.columns, with_lanes(self.members), learners)

    def _start(self, series: Series, row: np.ndarray, delay: int) -> tuple[bytes, float]:
        """Return the lane and the origin with which a series learns its next row."""
        if not series.rows:  # The origin is the row's smallest number, since one may be wild.
            return lanes_of(self, delay).blank, float(row[np.nanargmin(abs(row))])
        if delay == series.delay:
            return series.lane, series.origin
        state = lanes_of(self, series.delay).unpack([series.lane]).delayed(delay)
        return lanes_of(self, delay).pack(jax.device_get(state))[0], series.origin


@container
class StoredSeries(Roster):
    """A `SeriesRoster` in a file. Its members have no lanes.

    Attributes:
        learners: For each delay, the states of the series that have it.
    """

    learners: dict[int, quantiles.State]

    def check(self) -> None:
        """Refuse fields that contradict each other."""
        super().check()
        for delay, group in _by_delay(self.members.values()):
            lanes_of(self, delay).check(self.learners[delay], len(group))

    def restored(self) -> SeriesRoster:
        """Return the roster that was stored."""
        lanes = {delay: iter(lanes_of(self, delay).pack(x)) for delay, x in self.learners.items()}
        members = with_lanes(self.members, lambda series: next(lanes[series.delay]))
        return SeriesRoster(self.options, self.columns, members)


def lanes_of(roster: Roster, delay: int) -> Lanes:
    """Return what makes, teaches and asks a roster's lanes that have this delay."""
    return _lanes(roster.columns.count, delay, **roster.options)


@functools.lru_cache(16)
def _lanes(width: int, delay: int, **options: Any) -> Lanes:
    levels, window, settings = (options[name] for name in ("quantiles", "window", "settings"))
    check_limit("forecasts", width, "Are the columns all forecasts?")
    check_limit("quantiles", len(levels), "Each has a regression of its own.")
    check_limit("window", 0 if window == "auto" else window, "A pivot's cost grows with it.")
    check_limit("delay", delay, "Each series keeps that many sets of coefficients.")
    given = width, levels, replace(settings or quantiles.Settings(), window=window)
    advice = "Use fewer quantiles, or a smaller window."
    return Lanes(lambda: quantiles.init(*given, delay=delay, dtype=np.float32), advice, most=8)


def _predict(state: quantiles.State, X: Array, count: Array) -> tuple[None, Array]:
    return None, quantiles.predict(state, X)


def _learn(state: quantiles.State, rows: Array, count: Array) -> tuple[Any, Array]:
    """Learn rows that end with their outcome. Answer with quantiles, a loss and a coverage."""
    X, y = rows[:, :-1], rows[:, -1]
    state, info = quantiles.step(state, X, y, jnp.arange(len(y)) < count)
    loss = quantiles.pinball(info.quantiles, y, state.levels).mean(1)
    return state, jnp.column_stack([info.quantiles, loss, covered(info.quantiles, y)])


def _new_rows(some: list[Series], owns: Any, times: Any, errors: Any, latest: Any) -> list[Any]:
    """Return the rows that each series has not had, in time order. Warn of any that is past."""
    owns, is_new = [own[times[own].argsort(kind="stable")] for own in owns], times > latest
    too_late = np.zeros(len(times), bool)
    for series, own in zip(some, owns, strict=True):
        if len(past := own[~is_new[own]]):
            is_new[past] = ~series.has_learned(times[past], errors[past])
            too_late[past] = is_new[past] & (times[past] < series.times[0])
    refuse_rows(too_late, f"{TOO_LATE} {REMEDY}")
    if repeats := np.count_nonzero(~is_new):
        warn(f"rows that were learned before are skipped: {repeats:,}")
    if late := np.count_nonzero(is_new & (times <= latest)):
        warn(f"rows that are late or changed are learned on arrival: {late:,}. {REMEDY}")
    return [own[is_new[own]] for own in owns]


def _by_delay(some: Iterable[Series]) -> Iterable[tuple[int, np.ndarray]]:
    return rows_by_code(np.array([each.delay for each in some], int))
