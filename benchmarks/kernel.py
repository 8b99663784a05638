"""The kernel rule, one class at a time, beside peers trained on all rows; and a million rows."""

import time
import warnings

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from benchmarks.common import harness, tables
from benchmarks.memory import apart, noise
from jaxcl import ContinualClassifier

# The feature map was designed while looking at other splits of the first, and not at the second.
SEEN = "USPS", "WISDM", "UCI HAR", "letter", "satimage", "splice", "magic", "spambase", "segment"
UNSEEN = "banana", "marketing", "twonorm", "tic-tac-toe", "contraceptive"
ROWS_TO_TUNE = 3000


def one_class_at_a_time(model, X, y):
    for label in np.unique(y):
        model.partial_fit(X[y == label], y[y == label], task=label)
    return model


def svm(X, y, X_test):
    """C, the bandwidth and whether to standardise, by three folds of some rows."""
    searches = []
    for standardise in (True, False):
        scaler = StandardScaler(with_std=standardise).fit(X)
        rows = scaler.transform(X)
        grid = {"C": [1, 10, 100], "gamma": np.array([0.2, 0.5, 1.2, 3]) / rows.var(0).sum()}
        search = GridSearchCV(SVC(), grid, cv=3, refit=False)
        searches.append((search.fit(rows[:ROWS_TO_TUNE], y[:ROWS_TO_TUNE]), scaler))
    search, scaler = max(searches, key=lambda each: each[0].best_score_)
    return SVC(**search.best_params_).fit(scaler.transform(X), y).predict(scaler.transform(X_test))


def accuracy(arguments):
    columns = "rows x columns, classes", "default", "kernel", "SVM", "boosted trees"
    row, every = harness.table("Accuracy, %", "table", *columns, "the kernel rule's forecast"), []
    for name in arguments.tables:
        X, y, X_test, y_test = tables.split(*tables.rows(name, arguments.data), seed=1)
        models = [one_class_at_a_time(ContinualClassifier(x), X, y) for x in ("auto", "kernel")]
        trees = HistGradientBoostingClassifier(random_state=0).fit(X, y)
        answers = [*(x.predict(X_test) for x in models), svm(X, y, X_test), trees.predict(X_test)]
        every.append((np.array(answers) == y_test).mean(1))
        size = f"{len(X):,} x {X.shape[1]}, {y.max() + 1}"
        row(name, size, *map(harness.percent, every[-1]), models[1].forecast())
    row("mean", "", *map(harness.percent, np.mean(every, 0)), "")


def stream(rows, classes):
    """Seconds to learn 16 columns, a class in each task; the accuracy; and the peak memory."""
    model, centres, took = ContinualClassifier("kernel"), noise(classes, 4, 16), 0

    def draw(y):
        return centres[y, np.arange(len(y)) % 4] + 0.7 * noise(len(y), 16)

    for label in range(classes):
        y = np.full(rows // classes, label)
        X, start = draw(y), time.perf_counter()
        model.partial_fit(X, y, task=label)
        took += time.perf_counter() - start
    y = np.arange(4000) // 4 % classes
    return took, model.score(draw(y), y), harness.peak_gib()


def size(arguments):
    """It comes first, since a new process counts its parent's memory in its own peak."""
    columns = "classes", "seconds to learn", "accuracy, %", "peak with a prediction, GiB"
    row = harness.table("Many rows", "rows", *columns)
    for rows, classes in [(arguments.rows // 4, 10), (arguments.rows, 10), (arguments.rows, 26)]:
        took, right, peak = apart(stream, rows, classes)
        row(f"{rows:,}", classes, f"{took:.0f}", harness.percent(right), f"{peak:.2f}")


def main(arguments):
    warnings.filterwarnings("ignore", ".*lies far outside")
    for part in arguments.parts:
        globals()[part](arguments)


if __name__ == "__main__":
    quick = {"tables": ["WISDM", "segment"], "rows": 40_000}
    harness.run(
        main, quick=quick, parts=["size", "accuracy"], tables=[*SEEN, *UNSEEN], rows=1_000_000
    )
