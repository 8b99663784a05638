"""Fit the corrections for surrogates in `_core/empirical.py`, on rows kept from training rows.

Each is swept in turn, with the others as they are in the source. A value marked * is the source's:
if another is clearly better, put it there and run this again.
"""

import warnings
from collections import defaultdict
from unittest import mock

import numpy as np

from benchmarks.common import harness, hindsight, image_streams, tables
from jaxcl import ContinualClassifier
from jaxcl._core import empirical
from jaxcl.selection.choice import Choice
from jaxcl.selection.forecast import forecast

RANKING = {
    "RANKING_DISCOUNT_FOR_OVERDISPERSION": (0.0, 0.2, 0.4, 0.6, 0.9),
    "RANKING_DISCOUNT_FOR_FEW_ROWS": (0.0, 0.15, 0.3, 0.45, 0.6),
}
FORECASTING = {
    "OUTLIER_SHARE": (0.0, 0.02, 0.03, 0.04, 0.06),
    "FORECAST_DISCOUNT_FOR_WIDTH": (0.0, 0.1, 0.2, 0.25, 0.3),
    "FORECAST_DISCOUNT_FOR_OVERDISPERSION": (0.0, 1.0, 1.5, 2.0, 3.0),
    "UNCERTAINTY_OF_TAILS": (0.0, 1.0, 1.5, 2.0, 3.0),
    "UNCERTAINTY_OF_GAIN": (0.0, 0.1, 0.15, 0.2, 0.3),
}
NOVELTY = {"OUTWARD_SHARE": (0.0, 0.25, 0.5, 0.75, 1.0)}
FALSE_ALARMS = (0.01, 0.05)
KEEL = [
    "banana",
    "chess",
    "magic",
    "marketing",
    "mushroom",
    "optdigits",
    "phoneme",
    "ring",
    "satimage",
    "segment",
    "spambase",
    "splice",
    "texture",
    "twonorm",
]
SOURCES = [
    *KEEL,
    "Gaussians",
    "UCI HAR",
    "Banking77",
    "mnist",
    "fashion_mnist",
    "permuted",
    "rotated",
]
ASIDE = 3000


def gaussians(random, rows, features):
    y, roots = np.arange(rows) % 5, random.normal(size=(5, features, features)) / features**0.5
    noise = random.normal(size=(rows, features))
    noise += 0.4 * np.einsum("nd,nde->ne", noise, roots[y])
    return 3 * random.normal(size=(5, features))[y] / features**0.5 + noise, y


def pool(name, folder, seed):
    """Shuffled training rows, their labels and their tasks."""
    random, task = np.random.default_rng(seed), None
    if name == "Gaussians":
        X, y = gaussians(random, 9000, (6, 60)[seed % 2])
    elif name in ("permuted", "rotated"):
        tasks = getattr(image_streams, name)(folder, 100 + seed, stride=10_000)
        X, y = (np.concatenate([getattr(each, part) for each in tasks]) for part in "Xy")
        task = np.arange(len(y)) // image_streams.ROWS_PER_TASK
    elif name.endswith("mnist"):
        X, y = (each[:9000] for each in image_streams.images(name, folder)[:2])
        X = (image_streams.pixels, image_streams.hog)[seed % 2](X)
    else:
        X, y, is_test = tables.rows(name, folder)
        X, y = (X, y) if is_test is None else (X[~is_test], y[~is_test])
    order = random.permutation(len(y))
    return X[order], y[order], None if task is None else task[order]


def cases(arguments):
    for name in arguments.sources:
        sizes = [7000] if name in ("permuted", "rotated", "Banking77") else [400, 1500, 5000, 5000]
        for seed, size in enumerate(sizes[:: arguments.stride]):
            X, y, task = pool(name, arguments.data, seed)
            size, aside = min(size, max(len(y) - ASIDE, len(y) // 2)), slice(-ASIDE, None)
            model = ContinualClassifier().fit(
                X[:size], y[:size], task if task is None else task[:size]
            )
            yield name, model, X[size:][aside], y[size:][aside]


def sweep(model, X, y):
    """Yield each constant's name and value, with the regret, forecast or false alarms it gives."""
    search, errors = model.predictor().search, hindsight.errors(model, X, y)
    linear = [each for each in errors if each.rule == "discriminant"]
    first, _ = search.best_linear()
    trial = search.trial(search.splits(search.ranked_on), list(errors))

    def chosen():
        best = trial.best(linear)
        alike = (each for each in errors if each.keywords["target"] == best.keywords["target"])
        return best, trial.best([best, *(each for each in alike if each.rule == "mixture")])

    def judged(settings):
        choice, truth = Choice(settings, baseline=baseline, spread=first.spread), errors[settings]
        outcomes = trial.assess(choice, calibrate=False).outcomes
        told = forecast(outcomes, model.tasks_, len(model.classes_))
        return [abs(told.error - truth), told.low <= truth <= told.high, told.high - told.low]

    baseline, best = chosen()
    for name, values in (RANKING | FORECASTING | NOVELTY).items():
        for value in values:
            with mock.patch.object(empirical, name, value):
                if name in RANKING:
                    found = [[errors[chosen()[1]] - min(errors.values())]]
                elif name in FORECASTING:
                    found = [judged(baseline), judged(best)]
                else:
                    found = [[model.is_novel(X, rate).mean() for rate in FALSE_ALARMS]]
            yield from ((name, value, figures) for figures in found)


def main(arguments):
    warnings.filterwarnings("ignore", ".*lies far outside")
    found = defaultdict(lambda: defaultdict(list))
    row = harness.table("With the source's constants, %", "rows", "regret", "forecast", "error")
    for source, model, X, y in cases(arguments):
        for name, value, figures in sweep(model, X, y):
            found[name, value][source].append(figures)
        name = "RANKING_DISCOUNT_FOR_FEW_ROWS"
        regret = found[name, getattr(empirical, name)][source][-1][0]
        name, error = f"{source}, {model.counts_.sum():,}", harness.percent(1 - model.score(X, y))
        row(name, harness.percent(regret), model.forecast(), error)
    row = harness.table(
        "Regret; off by / holds / width; or alarms at 1% / 5%", "constant", "values"
    )
    for name, values in (RANKING | FORECASTING | NOVELTY).items():
        cells = []
        for value in values:
            means = np.mean([np.mean(each, 0) for each in found[name, value].values()], 0)
            figures = " / ".join(harness.percent(each, 2) for each in means)
            cells.append(f"{value:g}{'*' * (value == getattr(empirical, name))}: {figures}")
        row(name, "; ".join(cells))


if __name__ == "__main__":
    quick = {"sources": ["segment", "Gaussians", "UCI HAR"], "stride": 2}
    harness.run(main, quick=quick, sources=SOURCES, stride=1)
