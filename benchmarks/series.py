"""`QuantileEnsemble` at work: a five-year backtest beside HiGHS, and one day of many series."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import jaxcl
from benchmarks.common import harness, highs_peers, prices
from benchmarks.memory import apart
from jaxcl import QuantileEnsemble
from jaxcl.estimators.by_id import ById
from jaxcl.estimators.learned import Learned

LEVELS, WINDOW = np.arange(1, 10) / 10, 56
HISTORY, DAYS = (
    400,
    4,
)  # The series have had so many days, which fill every window, and get so many.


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
    sample = prices.with_intercept(forecasts[0, :300]), y[0, :300], 0.3, WINDOW
    name = highs_peers.fastest(highs_peers.ROLLING, *sample)
    highs, exact = timed(with_highs, highs_peers.ROLLING[name], forecasts, y)
    row = harness.table(
        f"A backtest of {len(y)} series, {y.shape[1]:,} days and {len(LEVELS)} quantiles",
        *("method", "seconds", "times as fast as HiGHS", "compiling, s", "mean gap from HiGHS"),
    )
    row(f"HiGHS, window {WINDOW}: {name}", f"{highs:.2f}", 1, "", "")
    for window in (WINDOW, "auto"):
        first, *later = (timed(with_estimator, forecasts, y, window) for _ in range(4))
        best, gap = min(took for took, _ in later), np.abs(first[1][:, WINDOW:] - exact).mean()
        cells = f"{best:.2f}", f"{highs / best:.0f}", f"{first[0] - best:.0f}"
        row(f"window={window!r}", *cells, f"{gap:.1e}" if window == WINDOW else "")


def one_day(folder, count, window):
    """Seconds to learn, predict, save and load; and MiB of the file and of the rise in the peak."""
    forecasts, y, _ = prices.load(folder)
    model = QuantileEnsemble(LEVELS, window=window)
    model.fit(*by_day(forecasts[:, :HISTORY], y[:, :HISTORY]))
    model.partial_fit(forecasts[0, HISTORY : HISTORY + 1], y[0, [HISTORY]], -1)  # This compiles.
    model.predict(forecasts[0, [HISTORY]], 0)
    idle = harness.peak_gib()

    # The series begin as copies of the 24 hours, and have states of their own after one day.
    series, state = np.arange(count), model.state_
    members = ById((name, state.members[name % len(y)]) for name in series.tolist())
    learned = Learned(replace(state, members=members), model.batches_)
    model, hours, times = model.from_snapshot(model.get_params(), learned), series % len(y), []
    for day in range(HISTORY, HISTORY + DAYS):
        learning = timed(model.partial_fit, forecasts[hours, day], y[hours, day], series)[0]
        times.append([learning, timed(model.predict, forecasts[hours, day + 1], series)[0]])
    peak = 1024 * (harness.peak_gib() - idle)
    with tempfile.TemporaryDirectory() as place:
        path = Path(place, "model")
        saving, loading = timed(jaxcl.save, model, path)[0], timed(jaxcl.load, path)[0]
        return *np.median(times[1:], 0), saving, loading, path.stat().st_size / 2**20, peak


def main(arguments):
    if "backtest" in arguments.parts:
        backtest(arguments.data, arguments.hours)
    if "day" in arguments.parts:
        row = harness.table(
            "One day of many series, each size in a process of its own",
            *("window", "series", "learn, s", "predict, s", "save, s", "load, s"),
            *("file, MiB", "peak memory above idle, MiB"),
        )
        for window in ("auto", WINDOW):
            for count in (arguments.series // 10, arguments.series):
                *seconds, file, peak = apart(one_day, arguments.data, count, window)
                row(
                    window,
                    f"{count:,}",
                    *(f"{x:.2f}" for x in seconds),
                    f"{file:.0f}",
                    f"{peak:.0f}",
                )


if __name__ == "__main__":
    quick = {"hours": 4, "series": 2000}
    harness.run(
        main, quick=quick, one_core=True, hours=24, series=10_000, parts=["backtest", "day"]
    )
