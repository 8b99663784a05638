"""The default classifier with a few rows a class, beside the nearest mean; and with wild rows.

The round numbers in `_core/empirical.py` were judged by this comparison.
"""

import warnings

import numpy as np
from sklearn import datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import pairwise_distances_argmin

from benchmarks.common import harness, tables
from jaxcl import ContinualClassifier

SIZES = (1, 2, 3, 5, 10)
BUILT_IN = {
    "digits": datasets.load_digits,
    "iris": datasets.load_iris,
    "wine": datasets.load_wine,
    "breast cancer": datasets.load_breast_cancer,
}


def blobs(rows, seed):
    y = np.arange(rows) % 3
    return np.random.default_rng(seed).normal(size=(rows, 6)) + 3 * np.eye(6)[y], y


def rows_of(name, folder):
    if name in tables.FILES:
        data = tables.load(name, folder)
        return data["X"].astype(np.float32), data["y"]
    return blobs(1500, 0) if name == "blobs" else BUILT_IN[name](return_X_y=True)


def few(X, y, size, random):
    """The accuracy, the nearest mean's and the mean confidence, with all classes counting alike."""
    classes = np.unique(y)
    chosen = np.array([random.choice(np.flatnonzero(y == each), size, False) for each in classes])
    rest = np.setdiff1d(np.arange(len(y)), chosen)
    shares = ContinualClassifier().fit(X[chosen.ravel()], y[chosen.ravel()]).predict_proba(X[rest])
    answers = classes[[shares.argmax(1), pairwise_distances_argmin(X[rest], X[chosen].mean(1))]]
    return np.average([*(answers == y[rest]), shares.max(1)], 1, 1 / np.bincount(y[rest])[y[rest]])


def wild(count, seed):
    (X, y), random = blobs(600, seed), np.random.default_rng(seed)
    X[random.choice(600, count, False), random.integers(0, 6, count)] = -9999
    models = ContinualClassifier(), LinearDiscriminantAnalysis()
    return [model.fit(X, y).score(*blobs(3000, 99)) for model in models]


def main(arguments):
    row = harness.table(
        "Accuracy / the nearest mean's / confidence, %", "rows a class", *map(str, SIZES)
    )
    for name in arguments.tables:
        X, y = rows_of(name, arguments.data)
        randoms = [np.random.default_rng(100 + seed) for seed in range(arguments.seeds)]
        means = (np.mean([few(X, y, size, each) for each in randoms], 0) for size in SIZES)
        row(name, *(" / ".join(f"{100 * x:.0f}" for x in each) for each in means))
    warnings.filterwarnings("ignore", ".*lies far outside")
    row = harness.table("600 rows of blobs, accuracy in %", "cells of -9999", "default", "LDA")
    for count in (0, 1, 3, 10, 30):
        means = np.mean([wild(count, seed) for seed in range(arguments.seeds)], 0)
        row(str(count), *(f"{100 * x:.1f}" for x in means))


if __name__ == "__main__":
    names = ["blobs", *BUILT_IN, "USPS", "WISDM"]
    harness.run(main, quick={"seeds": 2, "tables": names[:3]}, seeds=10, tables=names)
