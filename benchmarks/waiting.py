"""How long a user waits for the default classifier, beside scikit-learn, on one core.

Each timing of a first call is made in a new process, once the libraries are imported.
"""

import multiprocessing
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

from benchmarks.common import harness, tables
from jaxcl import ContinualClassifier

SHRINKAGES = (1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 0.6, 0.9, 1.0)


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


PARTS = {part.__name__: part for part in (first_predictions, command, one_more_row, one_row)}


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
