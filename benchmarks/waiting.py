"""How long a user waits for the default classifier, beside scikit-learn, on one core.

Each timing of a first call is made in a new process, once the libraries are imported. The part
`threads` uses all cores, and compares the default threads with one.
"""

import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_limits

from benchmarks.common import harness, tables
from jaxcl import ContinualClassifier

SHRINKAGES = (1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 0.6, 0.9, 1.0)
PROBLEMS = [("auto", 5000, 200), ("auto", 50_000, 20), ("auto", 3000, 1500), ("kernel", 3000, 50)]


def rows_of(name, folder):
    if name == "digits":
        return load_digits(return_X_y=True)
    data = tables.load(name, folder)
    train = ~data["is_test"] if "is_test" in data else slice(None)
    return data["X"][train].astype(np.float32), data["y"][train]


def first_prediction(is_ours, name, folder):
    X, y = rows_of(name, folder)
    search = GridSearchCV(LinearDiscriminantAnalysis("lsqr"), {"shrinkage": SHRINKAGES}, cv=5)
    model = ContinualClassifier() if is_ours else search
    return harness.seconds(lambda: model.fit(X, y).predict(X[:1]))[0]


def first_predictions(arguments):
    for name in arguments.tables:
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            times = [
                [
                    pool.apply(first_prediction, (ours, name, arguments.data))
                    for ours in (True, False)
                ]
                for _ in range(arguments.rounds)
            ]
        yield f"`fit` and the first `predict`, {name}", "a grid search of LDA", *np.min(times, 0)


def command(arguments):
    def python(*words):
        return lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True)

    X, y = load_digits(return_X_y=True)
    with tempfile.TemporaryDirectory() as folder:
        model, data, one = (str(Path(folder, name)) for name in ("model", "all.csv", "one.csv"))
        frame = pd.DataFrame(X).add_prefix("pixel")
        frame.assign(digit=y).to_csv(data, index=False)
        frame[:1].to_csv(one, index=False)
        python("-m", "jaxcl", "learn", model, data, "--label", "digit")()
        ours = python("-m", "jaxcl", "predict", model, one)
        theirs = python("-c", "import pandas, sklearn.linear_model")
        times = harness.race({"ours": ours, "theirs": theirs}, 1 + arguments.rounds)
    yield "`jaxcl predict` of one row", "importing pandas and scikit-learn", *times.values()


def medians(calls, repeats):
    """Each call's median time. They take turns, and are told which turn it is."""
    times = np.zeros((repeats, len(calls)))
    for turn, index in np.ndindex(times.shape):
        start = time.perf_counter()
        calls[index](turn)
        times[turn, index] = time.perf_counter() - start
    return np.median(times, 0)


def one_more_row(_):
    X, y = load_digits(return_X_y=True)
    known, lda = len(X) - 200, LinearDiscriminantAnalysis("lsqr", shrinkage=0.1)
    model = ContinualClassifier(retune=0.2).fit(X[:known], y[:known])
    model.predict(X[:1])

    def ours(turn):
        model.partial_fit(X[[known + turn]], y[[known + turn]]).predict(X[:1])

    def theirs(turn):
        lda.fit(X[: known + turn + 1], y[: known + turn + 1])

    work = "one more row and a prediction, digits, `retune=0.2`"
    yield work, "refitting one LDA", *medians([ours, theirs], 200)


def one_row(arguments):
    X, y = rows_of("Banking77", arguments.data)
    models = ContinualClassifier().fit(X, y), LogisticRegression().fit(X, y)
    calls = [lambda turn, model=model: model.predict(X[turn : turn + 1]) for model in models]
    times = [medians([call], 500)[0] for _ in range(3) for call in calls]
    yield (
        "`predict` of one row, Banking77",
        "logistic regression",
        min(times[::2]),
        min(times[1::2]),
    )


def with_threads(rule, rows, features, rounds):
    """The times of `fit` and the first `predict`, with the default threads and with one."""
    random = np.random.default_rng(0)
    y = random.integers(10, size=rows)
    X = random.normal(size=(rows, features)) + 0.2 * random.normal(size=(10, features))[y]

    def call(limit):
        with threadpool_limits(limit):
            ContinualClassifier(rule).fit(X, y).predict(X[:1])

    return [*harness.race({x: functools.partial(call, x) for x in (None, 1)}, rounds).values()]


def spin():
    while True:
        pass


def threads(arguments):
    # The processes that start from here get what a user gets: all cores, and no limit on threads.
    one_core, context = os.sched_getaffinity(0), multiprocessing.get_context("spawn")
    os.sched_setaffinity(0, range(os.cpu_count()))
    limits = {x: os.environ.pop(x) for x in list(os.environ) if x.endswith("_NUM_THREADS")}
    for machine, busy in {"idle": 0, "beside a busy process": 1}.items():
        with context.Pool(1 + busy) as pool:
            if busy:
                pool.apply_async(spin)
            for rule, rows, features in PROBLEMS:
                work = f"`fit` and the first `predict`, {rule}, {rows:,} by {features:,}, {machine}"
                times = pool.apply(with_threads, (rule, rows, features, min(arguments.rounds, 2)))
                yield work, "itself with one thread", *times
    os.environ.update(limits)
    os.sched_setaffinity(0, one_core)


PARTS = {
    part.__name__: part for part in (first_predictions, command, one_more_row, one_row, threads)
}


def main(arguments):
    row = harness.table("Waiting", "work", "peer", "jaxcl, ms", "peer, ms", "ratio")
    for part in arguments.parts:
        for work, peer, *times in PARTS[part](arguments):
            row(
                work, peer, *(f"{1000 * each:,.2f}" for each in times), f"{times[0] / times[1]:.2f}"
            )


if __name__ == "__main__":
    harness.run(
        main,
        quick={"rounds": 1},
        one_core=True,
        rounds=3,
        parts=list(PARTS),
        tables=["digits", "WISDM", "Banking77"],
    )
