"""Quantile forecasts on electricity prices and on monthly series, beside other libraries.

Every row is predicted from earlier rows alone. The score is the CRPS: twice the mean pinball loss
of nine quantiles.
"""

import functools
import warnings

import lightgbm
import numpy as np
import pandas as pd
from sklearn.linear_model import QuantileRegressor
from statsmodels.regression.quantile_regression import QuantReg

from benchmarks.common import harness, monthly, prices
from benchmarks.common.monthly import earlier
from jaxcl import quantiles

LEVELS = np.arange(1, 10) / 10
WINDOW = 56


def crps(Q, y):
    return 2 * quantiles.pinball(Q, y, LEVELS).mean(-1)


def covered(Q, y):
    """Whether each outcome lies in its 80% interval."""
    return (Q[..., 0] <= y) & (y <= Q[..., -1])


def ours(X, y, **settings):
    return np.asarray(quantiles.simulate(X, y, LEVELS, quantiles.Settings(**settings)).quantiles)


def conformal(X, y, window):
    """The mean forecast, plus or minus conformal quantiles of the size of its latest errors."""
    mean, share = X.mean(-1), np.abs(2 * LEVELS - 1)
    sizes = pd.DataFrame(np.abs(y - mean).T).rolling(window, min_periods=1)
    # Of n errors, the one that ranks `share * (n + 1)` holds a new one with that probability.
    places = np.clip((share * (window + 1) - 1) / (window - 1), 0, 1)
    widths = {place: sizes.quantile(place).to_numpy().T for place in set(places.round(9))}
    widths = np.stack([widths[place] for place in places.round(9)], -1)
    return mean[..., None] + np.sign(LEVELS - 0.5) * earlier(widths)


def boosted(X, y, start, refit):
    """LightGBM on all series together, fitted every `refit` steps to the 365 steps before.

    As the default does, it divides by the errors' recent size, and sees the latest outcomes.
    """
    mean = X.mean(-1)

    def lately(values, rows):
        return earlier(pd.DataFrame(values.T).ewm(alpha=1 / rows).mean().to_numpy().T)

    error = y - mean
    scale = np.maximum(lately(np.abs(error), 20), 1e-9)[..., None]
    own = [X - mean[..., None], X.std(-1), earlier(error), lately(error, 10)]
    own += [earlier(y) - mean, lately(y, 10) - mean]
    features = np.dstack([np.dstack(own) / scale, np.indices(y.shape)[0]])
    target, Q = error / scale[..., 0], np.zeros((*y.shape, len(LEVELS)))
    options = {"objective": "quantile", "num_leaves": 15, "min_data_in_leaf": 100, "verbose": -1}
    options |= {"learning_rate": 0.05, "num_threads": 1}
    for step in range(start, y.shape[1], refit):
        past, coming = slice(step - 365, step), slice(step, step + refit)
        rows = lightgbm.Dataset(np.concatenate(features[:, past]), target[:, past].ravel())
        for place, level in enumerate(LEVELS):
            trees = lightgbm.train(options | {"alpha": level}, rows)
            Q[:, coming, place] = trees.predict(np.vstack(features[:, coming])).reshape(len(y), -1)
    return np.sort(mean[..., None] + scale * Q)


def by_statsmodels(X, y, new, level):
    with warnings.catch_warnings(action="ignore"):  # It often stops at its limit of iterations.
        return prices.with_intercept(new) @ QuantReg(y, prices.with_intercept(X)).fit(level).params


def by_scikit_learn(X, y, new, level):
    return QuantileRegressor(quantile=level, alpha=0).fit(X, y).predict(new[None])[0]


def refitted(fit, X, y, sample):
    """Fit each level anew to the window before each (series, step) of a sample."""

    def row(series, step):
        past = series, slice(step - WINDOW, step)
        return sorted(fit(X[past], y[past], X[series, step], level) for level in LEVELS)

    return np.array([row(*pair) for pair in zip(*sample, strict=True)])


def on_prices(arguments):
    X, y, day = prices.load(arguments.data)
    X, y, year = X.astype(float), y.astype(float), day // 10000
    start, random = np.argmax(year == 2023), np.random.default_rng(0)
    drawn = random.choice(len(y) * (len(day) - start), arguments.sample, replace=False)
    sample = drawn % len(y), start + drawn // len(y)
    row = harness.table(
        f"Prices. The sample is {arguments.sample} rows of 2023. A row has {len(LEVELS)} levels.",
        *["Method", "CRPS, 2021", "2022", "2023", "Coverage in 2023, %", "CRPS on the sample"],
        *["µs a row", "Compiling, s"],
    )

    def report(name, Q, micros, compiling="", first=2021):
        scores = crps(Q, y)
        years = [f"{scores[:, year == n].mean():.3f}" * (n >= first) for n in (2021, 2022, 2023)]
        coverage = harness.percent(covered(Q, y)[:, start:].mean())
        row(name, *years, coverage, f"{scores[sample].mean():.3f}", f"{micros:.3g}", compiling)

    for window in ("auto", WINDOW):
        settings = quantiles.Settings(window)
        run = functools.partial(quantiles.simulate, levels=LEVELS, settings=settings)
        call, compiling = harness.compiled(run, X, y)
        took, result = harness.race({"": call})[""], call()
        assert not np.any(result.status), result.status
        name, Q = f"jaxcl, `window={window!r}`", np.asarray(result.quantiles)
        report(name, Q, 1e6 * took / y.size, f"{compiling:.1f}")
    for window in (WINDOW, 182):
        took, Q = harness.seconds(conformal, X, y, window)
        report(f"conformal, window {window}", Q, 1e6 * took / y.size)
    took, Q = harness.seconds(boosted, X, y, start, arguments.refit)
    name = f"LightGBM, fitted every {arguments.refit} days"
    report(name, Q, 1e6 * took / y[:, start:].size, first=2023)
    for name, fit in {"statsmodels": by_statsmodels, "scikit-learn": by_scikit_learn}.items():
        took, Q = harness.seconds(refitted, fit, X, y, sample)
        score, micros = crps(Q, y[sample]).mean(), 1e6 * took / arguments.sample
        row(f"{name}, window {WINDOW}", "", "", "", "", f"{score:.3f}", f"{micros:,.0f}", "")


def on_monthly_series():
    row = harness.table(
        f"Monthly series, after {WINDOW} rows. A cell gives the mean of each series' CRPS as a "
        f"share of that with `window={WINDOW}`, and the coverage of 80% intervals in %.",
        *["Series and forecasts", "Series x rows", "Default", f"`window={WINDOW}`", "Conformal"],
        "Default's coverage in rows 2 to 12",
    )
    for name, (X, y) in monthly.load(for_choosing=False).items():
        methods = ours(X, y), ours(X, y, window=WINDOW), conformal(X, y, WINDOW)
        scores = [crps(Q, y)[:, WINDOW:].mean(1) for Q in methods]
        cells = [
            f"{np.mean(own / scores[1]):.3f}, {harness.percent(covered(Q, y)[:, WINDOW:].mean())}"
            for Q, own in zip(methods, scores, strict=True)
        ]
        early = harness.percent(covered(methods[0], y)[:, 1:12].mean())
        row(name, f"{len(y)} x {y.shape[1]}", *cells, early)


def main(arguments):
    if "prices" in arguments.parts:
        on_prices(arguments)
    if "monthly" in arguments.parts:
        on_monthly_series()


if __name__ == "__main__":
    quick = {"sample": 40, "refit": 183}
    harness.run(main, quick=quick, one_core=True, parts=["prices", "monthly"], sample=500, refit=14)
