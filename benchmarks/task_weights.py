"""Task weights by gradient for the default rule: a starved task, and tasks that do harm."""

import time

import numpy as np
from sklearn.decomposition import PCA

from benchmarks.common import harness, image_streams
from jaxcl import ContinualClassifier, datasets

ROTATIONS = {0: 4000, 45: 1000, 90: 300}  # degrees, and training rows
COMPONENTS = 50
MISLABELLED, TRUSTED = 7, 120
# How a bad subject's labels are spoiled.
SPOILS = {
    "permuted": lambda y, random: random.permutation(6)[y],
    "shifted": lambda y, random: y + 1,
    "shuffled": lambda y, random: random.permutation(y),
}


def rotations(arguments, seed):
    """Three tasks of principal components, each with its training and its test rows."""
    X, y, X_test, y_test = image_streams.images("mnist", arguments.data)
    order = np.random.default_rng(seed).permutation(len(X))
    *rows, rest = np.split(order, np.cumsum(list(ROTATIONS.values())))
    if arguments.validation:
        X_test, y_test = X[rest[:10_000]], y[rest[:10_000]]
    turns = [image_streams.rotation(degrees) for degrees in ROTATIONS]
    trained = [turn(X[own]) for turn, own in zip(turns, rows, strict=True)]
    describe = PCA(COMPONENTS, random_state=0).fit(np.vstack(trained)).transform
    return [
        (describe(own), y[some], describe(turn(X_test)), y_test)
        for own, some, turn in zip(trained, rows, turns, strict=True)
    ]


def starved(arguments):
    columns = "worst task", *(f"{rows} rows" for rows in ROTATIONS.values())
    row = harness.table(
        "Rotated MNIST: test error, %", "rule", "weights", *columns, "worst as reported", "seconds"
    )
    for rule in arguments.rules:
        errors, reported, seconds = {"equal": [], "tuned": []}, [], []
        for seed in range(arguments.seeds):
            model, tasks = ContinualClassifier(rule), rotations(arguments, seed)
            for number, (X, y, _, _) in enumerate(tasks):
                model.partial_fit(X, y, task=number)
            errors["equal"].append([1 - model.score(X, y) for _, _, X, y in tasks])
            start = time.perf_counter()
            reported.append(max(model.tune_task_weights("worst").values()))
            seconds.append(time.perf_counter() - start)
            errors["tuned"].append([1 - model.score(X, y) for _, _, X, y in tasks])
        extra = {"equal": ("", ""), "tuned": (harness.percent(reported), f"{np.mean(seconds):.0f}")}
        for name, own in errors.items():
            by_task = map(harness.percent, np.mean(own, 0))
            row(rule, name, harness.percent(np.max(own, 1)), *by_task, *extra[name])


def subjects(arguments, seed, spoil):
    """Training rows with some subjects' labels spoiled, those subjects, and other rows to test."""
    data, random = datasets.har(arguments.data), np.random.default_rng(seed)
    X, y, subject, is_test = data.X, data.y - data.y.min(), data.subject, data.is_test
    train = ~is_test
    if arguments.validation:
        is_test = np.isin(subject, random.choice(np.unique(subject[train]), 4, replace=False))
        train &= ~is_test
    people = np.unique(subject[train])
    bad = random.choice(people, len(people) * MISLABELLED // 21, replace=False)
    labels = y.copy()
    for person in bad:
        labels[subject == person] = SPOILS[spoil](y[subject == person], random) % 6
    trusted = random.choice(np.flatnonzero(train), TRUSTED, replace=False)
    train[trusted] = False
    return (
        (X[train], labels[train], subject[train]),
        bad,
        (X[trusted], y[trusted]),
        (X[is_test], y[is_test]),
    )


def mislabelled(arguments):
    columns = "every row alike", "tuned", "bad subjects left out", "won back", "bad dropped"
    row = harness.table(
        "UCI HAR: test error, %", "rule", "labels", *columns, "good dropped", "seconds"
    )
    for rule in arguments.rules:
        for spoil in arguments.spoils:
            runs = []
            for seed in range(arguments.seeds):
                rows, bad, trusted, test = subjects(arguments, seed, spoil)
                model = ContinualClassifier(rule).fit(*rows)
                clean = ContinualClassifier(rule).merge(model).forget(*bad.tolist())
                before, start = 1 - model.score(*test), time.perf_counter()
                model.tune_task_weights("mean", held_out=ContinualClassifier().fit(*trusted))
                seconds = time.perf_counter() - start
                dropped = np.array([model.task_weights[task] == 0 for task in model.tasks_])
                is_bad = np.isin(model.tasks_, bad)
                errors = before, 1 - model.score(*test), 1 - clean.score(*test)
                runs.append((*errors, dropped[is_bad].mean(), dropped[~is_bad].mean(), seconds))
            *errors, bad, good, seconds = np.transpose(runs)
            before, after, best = np.mean(errors, 1)
            shares = (before - after) / (before - best), bad.mean(), good.mean()
            figures = [*map(harness.percent, errors), *(f"{share:.0%}" for share in shares)]
            row(rule, spoil, *figures, f"{seconds.mean():.0f}")


CASES = {"starved": starved, "mislabelled": mislabelled}


def main(arguments):
    for case in arguments.cases:
        CASES[case](arguments)


if __name__ == "__main__":
    harness.run(
        main,
        quick={"seeds": 1, "rules": ["auto"], "spoils": ["permuted"]},
        seeds=5,
        validation=0,  # 1 tests on rows kept aside from the training rows, for development
        cases=list(CASES),
        rules=["auto", "discriminant"],
        spoils=list(SPOILS),
    )
