"""`forecast()` against the test error, in 24 settings and for the runs of `benchmarks.defaults`."""

import itertools
import json

import numpy as np

from benchmarks.common import harness, image_streams
from jaxcl import ContinualClassifier

RULES = {"nearest mean": 1.0, "LDA": 0.3}  # the discriminant's shrinkage
CHECKS = ("USPS", "WISDM")


def settings(arguments):
    for name, describe in itertools.product(
        ("mnist", "fashion_mnist"), (image_streams.pixels, image_streams.hog)
    ):
        X, y, X_test, y_test = image_streams.images(name, arguments.data)
        X_test = describe(X_test)
        for size, (rule, shrinkage) in itertools.product((30, 100, 450), RULES.items()):
            outcomes = []
            for random in map(np.random.default_rng, range(arguments.seeds)):
                rows = np.concatenate(
                    [
                        random.choice(np.flatnonzero(y == label), size, replace=False)
                        for label in range(10)
                    ]
                )
                model = ContinualClassifier("discriminant", shrinkage=shrinkage).fit(
                    describe(X[rows]), y[rows]
                )
                forecast = model.forecast()
                outcomes.append(
                    (forecast.error, forecast.low, forecast.high, 1 - model.score(X_test, y_test))
                )
            yield f"{name}, {describe.__name__}, {size} a class, {rule}", outcomes


def main(arguments):
    row = harness.table(
        "Error, %",
        "setting",
        "forecast",
        "test",
        "off by",
        "90th percentile",
        "interval holds",
        "width",
    )

    def report(name, outcomes):
        error, low, high, test = np.transpose(outcomes)
        off = np.abs(error - test)
        figures = (
            error.mean(),
            test.mean(),
            off.mean(),
            np.quantile(off, 0.9),
            ((low <= test) & (test <= high)).mean(),
            (high - low).mean(),
        )
        row(name, *map(harness.percent, figures))

    streams = {
        path.stem.removeprefix("forecasts-"): json.loads(path.read_text())
        for path in sorted(arguments.out.glob("forecasts-*.json"))
    }
    judged = []
    for name, outcomes in itertools.chain(settings(arguments), streams.items()):
        report(name, outcomes)
        judged += [] if name in CHECKS else outcomes
    report(f"all {len(judged)} runs but for the two checks", judged)


if __name__ == "__main__":
    harness.run(main, seeds=5)
