"""Every limit in docs/choosing.md, tried: learn at it, predict, save, load, and go one past it.

Each case runs in a process of its own, whose peak memory is reported.
"""

import tempfile
import time
from pathlib import Path

import numpy as np

import jaxcl
from benchmarks.common import harness
from benchmarks.memory import apart, noise
from jaxcl import ContinualClassifier, OnlineClassifier, PersonalizedEnsemble
from jaxcl.estimators.learned import BatchLog, Learned


def classifier(rows, features, classes, task=None, **options):
    y = np.arange(rows) % classes
    X = noise(classes, features)[y] + noise(rows, features)
    return ContinualClassifier(**options).fit(X, y, task), X[:100]


def ensemble(rows, experts, classes, user=0, **options):
    votes, y = np.random.default_rng(0).integers(0, classes, (rows, experts)), np.zeros(rows, int)
    model = PersonalizedEnsemble(**options).partial_fit(votes, y, np.arange(classes), user)
    return model, votes[:100]


def features(more):
    """16,384 features, 40 rows of 2 classes."""
    return classifier(40, 16_384 + more, 2)


def values(more):
    """Values of 1e15 in size, 100,000 rows."""
    y = np.arange(100_000) % 2
    X = np.clip(noise(len(y), 4) + 2 * y[:, None] - 1, -1, 1).astype(float) * (1e15 + 1e9 * more)
    return ContinualClassifier().fit(X, y), X[:100]


def categories(more):
    """1,000 categories in one column, 50,000 rows."""
    X, y = np.arange(50_000)[:, None] % (1000 + more), np.arange(50_000) % 2
    return ContinualClassifier(categorical=0).fit(X, y), X[:100]


def classes(more):
    """5,000 classes x 16 features, 50,000 rows."""
    return classifier(50_000, 16, 5000 + more)


def cells(more):
    """1,000,000 cells of one row, 4 features."""
    return classifier(1_000_000 + more, 4, 10, np.arange(1_000_000 + more) // 10)


def memory(more):
    """2 GiB of statistics: 25 classes x 2,048 features, 40,000 rows."""
    return classifier(40_000, 2048, 25 + more, covariance="cell")


def ensemble_classes(more):
    """An ensemble of 256 classes, 20 experts, 200 rows."""
    return ensemble(200, 20, 256 + more)


def experts(more):
    """2,000 experts and a window of 10,000, 2 classes."""
    return ensemble(3, 2000 + more, 2, window=10_000)


def window(more):
    """A window of 10,000, 20 experts, 200 rows."""
    return ensemble(200, 20, 2, window=10_000 + more)


def user(more):
    """A user of 512 MiB: 100 classes, 1,000 experts, a row of each class."""
    votes, y = np.random.default_rng(0).integers(0, 100, (100, 1000)), np.arange(100)
    model = PersonalizedEnsemble(window=89 + more).partial_fit(votes, y, y)
    return model, votes[:2]


def users(more):
    """1,000,000 users, 5 experts."""
    return ensemble(1_000_000 + more, 5, 2, np.arange(1_000_000 + more), window=20)


def batches(more):
    """100,000 users in each of 140 batches, as the batch list has them."""
    if more:
        return None
    names = np.char.add("user", np.arange(100_000).astype(str))
    model, votes = ensemble(len(names), 5, 2, names, window=20)
    # Learning 14 million rows would take half an hour, and add nothing else to the file.
    batches = BatchLog(dict.fromkeys(range(140), tuple(model.users_)))
    return model.from_snapshot(model.get_params(), Learned(model.state_, batches)), votes


def stream(features, classes, **options):
    y = np.arange(max(100, 2 * classes)) % classes
    X = noise(classes, features)[y] + noise(len(y), features)
    return OnlineClassifier(**options).fit(X, y), X[:100]


def online_features(more):
    """A stream of 16,384 features and 2 classes."""
    return stream(16_384 + more, 2)


def online_classes(more):
    """A stream of 1,024 classes and 16 features."""
    return stream(16, 1024 + more)


def filters(more):
    """One filter on 4,096 Fourier features."""
    return stream(16, 2, settings={"noises": 1e-3, "features": 4096 + more})


def delay(more):
    """Labels 10,000 rows late, 16 features."""
    return stream(16, 2, delay=10_000 + more)


CASES = [features, values, classes, cells, memory, ensemble_classes, experts, window, user, users]
STREAMS = [online_features, online_classes, filters, delay]
CASES = {case.__name__: case for case in [*CASES, batches, categories, *STREAMS]}


def at_the_limit(case, path):
    start, (model, X) = time.perf_counter(), case(0)
    answers, predicting = model.predict(X), harness.peak_gib()
    jaxcl.save(model, path)
    del model
    if not np.array_equal(jaxcl.load(path).predict(X), answers):
        raise AssertionError("the loaded model answers differently")
    return time.perf_counter() - start, predicting, harness.peak_gib()


def past_the_limit(case):
    start = time.perf_counter()
    try:
        if case(1) is None:
            return ""
    except (ValueError, MemoryError):
        return f"{time.perf_counter() - start:.1f}"
    raise AssertionError("it was not refused")


def main(arguments):
    columns = "seconds", "GiB, to predict", "GiB, to save and load", "file, GiB", "refused in, s"
    row = harness.table("At the limits", "case", *columns)
    for case in map(CASES.get, arguments.cases):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model")
            seconds, *sizes = *apart(at_the_limit, case, path), path.stat().st_size / 2**30
        sizes = (f"{size:.2f}" for size in sizes)
        row(case.__doc__, f"{seconds:.0f}", *sizes, apart(past_the_limit, case))


if __name__ == "__main__":
    harness.run(main, quick={"cases": ["values", "classes", "window"]}, cases=list(CASES))
