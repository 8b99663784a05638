"""`QuantileEnsemble` at work: a five-year backtest beside HiGHS, and one day of many series."""

import itertools
import tempfile
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np

import jaxcl
from benchmarks.common import harness, highs_peers, prices
from jaxcl import QuantileEnsemble
from jaxcl.estimators.by_id import ById
from jaxcl.estimators.learned import Learned

LEVELS, WINDOW = np.arange(1, 10) / 10, 56
HISTORY = 400  # days that each of the many series has had
TRACED_DAYS, TIMED_DAYS = 2, 3


def timed(call, *arguments):
    """The processor time of one call, over all threads, and its result."""
    start = time.process_time()
    result = call(*arguments)
    return time.process_time() - start, result


def by_day(forecasts, y):
    """The rows of some series as a table has them: each day's rows, then the next day's."""
    series = np.tile(np.arange(len(y)), y.shape[1])
    return forecasts.swapaxes(0, 1).reshape(len(series), -1), y.T.ravel(), series


def with_estimator(forecasts, y, window):
    """The quantiles (series, days, levels) of a backtest."""
    found = QuantileEnsemble(LEVELS, window=window).predict_then_learn(*by_day(forecasts, y))
    return found.reshape(-1, len(y), len(LEVELS)).swapaxes(0, 1)


def with_highs(way, forecasts, y):
    """The same, for the days after the first full window."""
    found = [
        [(way(X, own, level, WINDOW)[:-1] * X[WINDOW:]).sum(1) for level in LEVELS]
        for X, own in zip(prices.with_intercept(forecasts), y, strict=True)
    ]
    return np.sort(np.swapaxes(found, 1, 2))


def backtest(folder, series):
    forecasts, y = (each[:series] for each in prices.load(folder)[:2])
    sample = prices.with_intercept(forecasts[0]), y[0], 0.3, WINDOW
    name = highs_peers.fastest(highs_peers.ROLLING, *sample)
    highs, exact = timed(with_highs, highs_peers.ROLLING[name], forecasts, y)
    row = harness.table(
        f"A backtest of {len(y)} series, {y.shape[1]:,} days and {len(LEVELS)} quantiles",
        *("method", "seconds", "times as fast as HiGHS", "compiling, s", "mean gap from HiGHS"),
    )
    row(f"HiGHS, window {WINDOW}: {name}", f"{highs:.2f}", 1, "", "")
    for window in (WINDOW, "auto"):
        first, *later = (timed(with_estimator, forecasts, y, window) for _ in range(4))
        took = np.median([seconds for seconds, _ in later])
        gap = np.abs(first[1][:, WINDOW:] - exact).mean()
        cells = f"{took:.2f}", f"{highs / took:.0f}", f"{first[0] - took:.0f}"
        row(f"window={window!r}", *cells, f"{gap:.1e}" if window == WINDOW else "")


def copies(model, count):
    """A model of many series, which are copies of a few. One day later each has its own state."""
    few = list(model.state_.members.values())
    state = replace(model.state_, members=ById(zip(range(count), itertools.cycle(few))))
    return model.from_snapshot(model.get_params(), Learned(state, model.batches_))


def one_day(model, forecasts, y):
    """Seconds to learn, predict, save and load; and MiB held, at the peak, and in the file."""
    series, times = np.array(model.series_), []
    hours = series % len(y)
    tracemalloc.start()  # It slows Python, so the days that it watches are not timed.
    for day in range(HISTORY, HISTORY + TRACED_DAYS + TIMED_DAYS):
        if day == HISTORY + TRACED_DAYS:
            sizes = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        learning = timed(model.partial_fit, forecasts[hours, day], y[hours, day], series)[0]
        times.append([learning, timed(model.predict, forecasts[hours, day + 1], series)[0]])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model")
        filing = timed(jaxcl.save, model, path)[0], timed(jaxcl.load, path)[0]
        sizes = np.array([*sizes, path.stat().st_size]) / 2**20
    return [*np.median(times[TRACED_DAYS:], 0), *filing], sizes


def many_series(folder, most):
    forecasts, y, _ = prices.load(folder)
    model = QuantileEnsemble(LEVELS).fit(*by_day(forecasts[:, :HISTORY], y[:, :HISTORY]))
    one_day(copies(model, len(y)), forecasts, y)  # This compiles.
    row = harness.table(
        "One day of many series, with the default window",
        *("series", "learn, s", "predict, s", "save, s", "load, s"),
        *("held, MiB", "peak while learning, MiB", "file, MiB"),
    )
    for count in (most // 10, most // 2, most):
        seconds, sizes = one_day(copies(model, count), forecasts, y)
        row(f"{count:,}", *(f"{x:.2f}" for x in seconds), *(f"{x:.0f}" for x in sizes))
    print(f"\nPeak memory of the process, with saving and loading: {harness.peak_gib():.2f} GiB.")


def main(arguments):
    if "backtest" in arguments.parts:
        backtest(arguments.data, arguments.hours)
    if "day" in arguments.parts:
        many_series(arguments.data, arguments.series)


if __name__ == "__main__":
    quick = {"hours": 8, "series": 2000}
    harness.run(
        main, quick=quick, one_core=True, hours=24, series=10_000, parts=["backtest", "day"]
    )
