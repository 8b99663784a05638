"""The online classifier beside river's, on one core, with one setting for every stream."""

import dataclasses
import time

import numpy as np
import psutil
from river import dummy, forest, linear_model, multiclass, preprocessing, tree

from benchmarks.common import harness, streams
from jaxcl import OnlineClassifier, online

LATE, TURN = 50, 250  # rows by which labels are late; rows that each contender takes in a turn
UNSEEN = ["UCI HAR", "WISDM"]
SEEN_TABLES = ["letter", "magic", "spambase", "segment", "splice", "phoneme", "USPS"]
UNSEEN_TABLES = ["satimage", "penbased", "texture", "banana", "ring", "marketing", "WISDM"]


def peers(classes):
    regression = linear_model.LogisticRegression()
    regression = regression if classes == 2 else multiclass.OneVsRestClassifier(regression)
    return {
        "forest": forest.ARFClassifier(seed=0),
        "tree": tree.HoeffdingAdaptiveTreeClassifier(seed=0),
        "logistic": preprocessing.StandardScaler() | regression,
        "last label": dummy.NoChangeClassifier(),
    }


def as_dicts(X):
    names = [f"x{column}" for column in range(X.shape[1])]
    return [dict(zip(names, row, strict=True)) for row in X.tolist()]


def peer_is_right(model, X, y, delays):
    """(delays, rows). One pass serves all, since a delay does not change what is learned."""
    rows, labels, right = as_dicts(X), y.tolist(), np.zeros((len(delays), len(y)), bool)
    for at, (row, label) in enumerate(zip(rows, labels, strict=True)):
        for own, delay in zip(right, delays, strict=True):
            if at + delay < len(y):
                own[at + delay] = model.predict_one(rows[at + delay]) == labels[at + delay]
        model.learn_one(row, label)
    return right


def is_right(X, y, delay=0, model=None):
    """A row with no prediction counts as wrong, here as for the peers."""
    model = OnlineClassifier() if model is None else model
    return (model.predict_then_learn(X, y, delay) == y).filled(False)


def accuracy(arguments):
    title = f"Accuracy in %, with labels at once / {LATE} rows late"
    row = harness.table(title, "stream", "rows x columns, classes", "jaxcl", *peers(2))

    def show(name, size, scores):
        row(name, size, *(" / ".join(map(harness.percent, pair)) for pair in scores))

    groups = {"recorded": [], "synthetic": []}
    for name in arguments.streams:
        X, y = (each[: arguments.most_rows] for each in streams.stream(name, arguments.data))
        scores = [[is_right(X, y, delay).mean() for delay in (0, LATE)]]
        scores += [peer_is_right(x, X, y, (0, LATE)).mean(1) for x in peers(y.max() + 1).values()]
        groups["synthetic" if name in streams.SYNTHETIC else "recorded"].append(scores)
        show(name, f"{len(y):,} x {X.shape[1]}, {len(set(y))}", scores)
    for name, scores in (groups | {"all": [*groups["recorded"], *groups["synthetic"]]}).items():
        if scores:
            show(f"mean of {name}", "", np.mean(scores, 0))


def shuffled(arguments):
    title = f"Accuracy in % on a table's last tenth, over {arguments.shuffles} shuffles"
    row = harness.table(title, "table", "jaxcl", "forest", "drifts marked", "rows")
    for name in arguments.tables:
        tenths, marks = [], 0
        for seed in range(arguments.shuffles):
            X, y = (x[: arguments.most_rows] for x in streams.shuffled(name, arguments.data, seed))
            model = OnlineClassifier()
            right = is_right(X, y, model=model), peer_is_right(peers(2)["forest"], X, y, [0])[0]
            tenths.append([each[-len(y) // 10 :].mean() for each in right])
            marks += len(model.drifts_)
        row(name, *map(harness.percent, np.mean(tenths, 0)), marks, f"{len(y):,}")


def drifts(arguments):
    columns = "stream", "its rule changes around", "marks"
    row, rows = harness.table("Drifts", *columns), arguments.steady_rows
    for name in filter(lambda name: name.endswith(("abrupt", "gradual")), arguments.streams):
        changes = [streams.ROWS * quarter // 4 for quarter in (1, 2, 3)]
        row(name, changes, OnlineClassifier().fit(*streams.stream(name, None)).drifts_)
    random = np.random.default_rng(1)
    X, runs = random.normal(size=(rows, 4)), np.cumsum(random.random(rows) < 0.05) % 2
    steady = {name: streams.taken(make(0, 0), rows) for name, make in streams.CONCEPTS.items()}
    steady["random labels"] = X, random.integers(0, 2, rows)
    steady["labels in runs"] = X + 0.7 * runs[:, None], runs
    for name, (X, y) in steady.items():
        row(f"{name}, {rows:,} steady rows", "", OnlineClassifier().fit(X, y).drifts_)


def one_by_one(model, rows, labels):
    for x, y in zip(rows, labels, strict=True):
        model.predict_one(x)
        model.learn_one(x, y)


def speed(arguments):
    columns = "forest", "whole stream", "ratio", "one by one", "ratio", "compiling, s: whole, one"
    row = harness.table("µs to predict and learn a row", "stream", *columns)
    for name in arguments.streams:
        X, y = (each[: arguments.timed_rows] for each in streams.stream(name, arguments.data))
        rows, labels = as_dicts(X), y.tolist()

        def whole(X=X, y=y):
            OnlineClassifier().predict_then_learn(X, y)

        first = [harness.seconds(whole)[0]]
        first.append(harness.seconds(one_by_one, OnlineClassifier(), rows, labels)[0])
        models, took = [peers(2)["forest"], OnlineClassifier()], np.zeros(2)
        for at in range(0, len(y), TURN):
            turn = rows[at : at + TURN], labels[at : at + TURN]
            took += [harness.seconds(one_by_one, model, *turn)[0] for model in models]
        (theirs, single), batch = took, harness.race({"whole": whole})["whole"]
        cells = [(f"{1e6 * x / len(y):.0f}", f"{theirs / x:.2g}x") for x in (batch, single)]
        compiling = f"{max(first[0] - batch, 0):.0f}, {max(first[1] - single, 0):.0f}"
        row(name, f"{1e6 * theirs / len(y):.0f}", *cells[0], *cells[1], compiling)


def memory(arguments):
    columns = "rows", "seconds", "the process, MiB", "running error"
    row, model = harness.table("A long stream", *columns), OnlineClassifier()
    random, start, batch = np.random.default_rng(0), time.perf_counter(), arguments.long_rows // 100
    for number in range(1, 101):
        X = random.normal(size=(batch, 8))
        model.partial_fit(X, X[:, number % 8] > 0)
        if number in (10, 50, 100):
            held, took = psutil.Process().memory_info().rss / 2**20, time.perf_counter() - start
            row(f"{number * batch:,}", f"{took:.0f}", f"{held:.0f}", model.running_error())


def settings(arguments):
    """How much each default matters, on the streams that they were chosen on."""
    names = [name for name in arguments.streams if name not in UNSEEN]
    data = [
        [x[: arguments.most_rows] for x in streams.stream(n, arguments.data, 100)] for n in names
    ]

    def mean(own):
        return np.mean([is_right(*x, model=OnlineClassifier(settings=own)).mean() for x in data])

    default = online.Settings()
    title = f"Points gained over the defaults' mean accuracy of {100 * (base := mean(default)):.1f}"
    row = harness.table(title, "setting", "halved", "doubled")
    for name in ("noises", "bandwidths", "variance", "tile_noise", "rate", "mixing_noise"):
        values = np.multiply.outer([0.5, 2], getattr(default, name))
        changed = (dataclasses.replace(default, **{name: value}) for value in values)
        row(name, *(f"{100 * (mean(each) - base):+.2f}" for each in changed))


def main(arguments):
    for part in arguments.parts:
        globals()[part](arguments)


if __name__ == "__main__":
    harness.run(
        main,
        one_core=True,
        quick={
            "streams": ["elec2", "keystroke", "sine, abrupt"],
            "tables": ["WISDM"],
            **dict.fromkeys(["most_rows", "timed_rows", "steady_rows"], 5000),
            "long_rows": 100_000,
            "shuffles": 1,
        },
        parts=["speed", "memory", "accuracy", "shuffled", "drifts", "settings"],
        streams=[*streams.RECORDED, *UNSEEN, *streams.SYNTHETIC],
        tables=[*SEEN_TABLES, *UNSEEN_TABLES],
        shuffles=3,
        most_rows=50_000,
        timed_rows=10_000,
        steady_rows=200_000,
        long_rows=2_000_000,
    )
