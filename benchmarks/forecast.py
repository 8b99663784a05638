"""`forecast()` against the test error, in 24 settings and for the runs of `benchmarks.defaults`."""

import itertools
import json

import numpy as np

from benchmarks.common import harness, image_streams
from benchmarks.defaults import CHECKS
from jaxcl import ContinualClassifier

RULES = {"nearest mean": 1.0, "LDA": 0.3}  # the discriminant's shrinkage


def settings(arguments):
    descriptions = image_streams.pixels, image_streams.hog
    for name, describe in itertools.product(("mnist", "fashion_mnist"), descriptions):
        X, y, X_test, y_test = image_streams.images(name, arguments.data)
        X_test, by_class = describe(X_test), [np.flatnonzero(y == label) for label in range(10)]
        for size, (rule, shrinkage) in itertools.product((30, 100, 450), RULES.items()):
            model, outcomes = ContinualClassifier("discriminant", shrinkage=shrinkage), []
            for random in map(np.random.default_rng, range(arguments.seeds)):
                rows = np.concatenate([random.choice(own, size, replace=False) for own in by_class])
                forecast = model.fit(describe(X[rows]), y[rows]).forecast()
                error = 1 - model.score(X_test, y_test)
                outcomes.append((forecast.error, forecast.low, forecast.high, error))
            yield f"{name}, {describe.__name__}, {size} a class, {rule}", outcomes


def streams(folder):
    for path in sorted(folder.glob("forecasts-*.json")):
        yield path.stem.removeprefix("forecasts-"), json.loads(path.read_text())


def main(arguments):
    columns = "forecast", "test", "off by", "interval holds", "width", "90th percentile off"
    row = harness.table("Error, %", "setting", *columns)

    def report(name, outcomes):
        error, low, high, test = np.transpose(outcomes)
        off, holds = np.abs(error - test), (low <= test) & (test <= high)
        means = [each.mean() for each in (error, test, off, holds, high - low)]
        row(name, *map(harness.percent, [*means, np.quantile(off, 0.9)]))

    judged = []
    for name, outcomes in itertools.chain(settings(arguments), streams(arguments.out)):
        report(name, outcomes)
        judged += [] if name in CHECKS else outcomes
    report(f"all {len(judged)} runs but for the two checks", judged)


if __name__ == "__main__":
    harness.run(main, quick={"seeds": 1}, seeds=5)
