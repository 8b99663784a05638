"""`forecast()` against the test error: modelled, and measured on 100 kept rows a cell.

For the default rule it also gives the *regret*, how much more the chosen settings err than the
best in hindsight; and for kept rows, how often `predict_set` holds the truth.
"""

import itertools
import warnings
from collections import defaultdict

import numpy as np
import pandas as pd

from benchmarks.common import harness, hindsight, image_streams, sentences, tables
from jaxcl import ContinualClassifier

SHRINKAGES = (1.0, 0.3)  # of the discriminant: the nearest mean, and LDA
COVERAGE, TEST_ROWS = 0.95, 10_000
SPLIT_AT_RANDOM = ("Banking77", "CLINC150", "USPS", "WISDM")


def fixed_rules(size, arguments):
    """Two data sets, descriptions and rules. MNIST's own test rows are no random split."""
    descriptions = image_streams.pixels, image_streams.hog
    for name, describe in itertools.product(("mnist", "fashion_mnist"), descriptions):
        X, y, _, _ = image_streams.images(name, arguments.data)
        is_test = np.random.default_rng(0).permutation(len(y)) < TEST_ROWS
        test = describe(X[is_test]), y[is_test]
        by_class = [np.flatnonzero((y == label) & ~is_test) for label in range(10)]
        for seed, shrinkage in itertools.product(range(arguments.seeds), SHRINKAGES):
            random = np.random.default_rng([seed, int(10 * shrinkage)])
            rows = np.concatenate([random.choice(own, size, replace=False) for own in by_class])
            yield (
                {"rule": "discriminant", "shrinkage": shrinkage},
                (describe(X[rows]), y[rows]),
                test,
            )


def runs(name, arguments):
    """Options, rows to learn and rows to test."""
    if name.endswith("a class"):
        yield from fixed_rules(int(name.split()[0]), arguments)
        return
    for seed in range(arguments.default_seeds):
        if name in SPLIT_AT_RANDOM:
            is_text = name in SPLIT_AT_RANDOM[:2]
            X, y, _ = (
                sentences.load(name, arguments) if is_text else tables.rows(name, arguments.data)
            )
            X, y, *test = tables.split(X, y, None, seed)
            yield {}, (X, y), test
        else:
            options = {} if "split" in name else {"stride": 10}
            tasks = image_streams.STREAMS[name](arguments.data, seed, **options)
            X, y, *test = (
                np.concatenate([getattr(x, part) for x in tasks])
                for part in ("X", "y", "X_test", "y_test")
            )
            yield {}, (X, y, np.arange(len(y)) // image_streams.ROWS_PER_TASK), test


def figures(options, learned, test):
    model, least = ContinualClassifier(**options, keep_rows=100).fit(*learned), np.nan
    for how, kept in {"modelled": 0, "measured": 100}.items():
        forecast, error = model.set_params(keep_rows=kept).forecast(), 1 - model.score(*test)
        if not options and not kept:
            least = min(hindsight.errors(model, *test).values())
        sets = model.predict_set(test[0], COVERAGE) if kept else None
        yield (
            how,
            {
                "forecast": forecast.error,
                "test": error,
                "off by": abs(forecast.error - error),
                "interval holds": forecast.low <= error <= forecast.high,
                "width": forecast.high - forecast.low,
                "regret": error - min(least, error) if not options else np.nan,
                "sets cover": sets[np.arange(len(sets)), test[1]].mean() if kept else np.nan,
            },
        )


def main(arguments):
    warnings.filterwarnings("ignore", ".*lies far outside")
    found = defaultdict(list)
    for name in arguments.settings:
        for how, own in itertools.chain.from_iterable(
            figures(*run) for run in runs(name, arguments)
        ):
            found[how, name].append(own)
    columns = list(own)
    for how in ("modelled", "measured"):
        row = harness.table(f"Error, {how}, %", "setting", "runs", *columns)
        groups = {name: found[how, name] for name in arguments.settings}
        for name, own in (groups | {"all": list(itertools.chain(*groups.values()))}).items():
            means = pd.DataFrame(own).astype(float).mean()
            row(name, len(own), *("" if np.isnan(x) else harness.percent(x) for x in means))


if __name__ == "__main__":
    names = [
        *(f"{x} rows a class" for x in (30, 100, 450)),
        *image_streams.STREAMS,
        *SPLIT_AT_RANDOM,
    ]
    quick = {"seeds": 1, "default_seeds": 1, "settings": [names[1], "Banking77", "WISDM"]}
    harness.run(main, quick=quick, seeds=5, default_seeds=3, settings=names)
