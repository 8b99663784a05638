"""Tuning task weights: people as tasks, shuffled columns, rotations, wrong labels, and the time.

To time another version, put a copy of its package `jaxcl` first on PYTHONPATH, and run `python -P`.
"""

import itertools
import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale

from benchmarks.common import harness, image_streams, tables
from jaxcl import ContinualClassifier, datasets

GOALS = {"mean": np.mean, "worst": np.max}
RULES = ["auto", "discriminant", "mixture", "transfer", "ridge", "kernel", "oscl", "spca"]
PEOPLE, EARLY = 10, 0.6  # Of each person's rows of each class, this share is learned.
KERNEL_FEATURES = 256
TABLES = ["digits", "WISDM", "USPS", "UCI HAR"]
LARGE, SMALL = 3000, 150  # The two tasks' training rows, but the large one takes at most 60%.
ROTATIONS = {0: 4000, 45: 1000, 90: 300}  # degrees, and training rows
COMPONENTS = 50
MISLABELLED, TRUSTED = 7, 120
# How a bad subject's labels are spoiled.
SPOILS = {
    "permuted": lambda y, random: random.permutation(6)[y],
    "shifted": lambda y, random: y + 1,
    "shuffled": lambda y, random: random.permutation(y),
}


def seeds(arguments):
    """The seeds for development are not those whose results are published."""
    return np.arange(arguments.seeds) + (100 if arguments.validation else 2000)


def task_errors(model, X, y, task, known=False):
    wrong = model.predict(X, task if known else None) != y
    return np.array([wrong[task == each].mean() for each in model.tasks_])


def some_columns(X, random, arguments):
    return X[:, np.sort(random.permutation(X.shape[1])[: arguments.columns])]


def people_rows(name, arguments, seed):
    """Some people's earlier rows, and their later ones. Each is X, y and the person."""
    data = (
        vars(datasets.har(arguments.data))
        if name == "UCI HAR"
        else tables.load(name, arguments.data)
    )
    y, person, random = data["y"], data["subject"], np.random.default_rng(seed)
    X, late = some_columns(data["X"], random, arguments), np.zeros(len(y), bool)
    chosen = random.choice(np.unique(person), PEOPLE, replace=False)
    for each, label in itertools.product(chosen, np.unique(y)):
        own = np.flatnonzero((person == each) & (y == label))
        late[own[int(np.ceil(EARLY * len(own))) :]] = True
    return [(X[rows], y[rows], person[rows]) for rows in (np.isin(person, chosen) & ~late, late)]


def tune_people(name, rule, goal, arguments, seed):
    """The change in the goal on test rows, whether weights were taken, and intervals' coverage."""
    (train, test), known, summary = (
        people_rows(name, arguments, seed),
        rule == "transfer",
        GOALS[goal],
    )
    features = KERNEL_FEATURES * (rule == "kernel")
    model = ContinualClassifier(rule, random_features=features, task_classes="all")
    before = task_errors(model.fit(*train), *test, known)
    model.tune_task_weights(goal, known_task=known, errors="classes")
    report = model.tuning_
    when = "after" if report["taken"].all() else "before"
    after = task_errors(model, *test, known) if when == "after" else before
    low, high = report[[f"{when}_low", f"{when}_high"]].to_numpy().T
    holds = (
        summary(low) <= summary(after) <= summary(high),
        ((low <= after) & (after <= high)).mean(),
    )
    return summary(after) - summary(before), when == "after", *holds, (high - low).mean()


def people(arguments):
    columns = "problems", "taken", "mean change", "largest rise", "goal covered", "tasks covered"
    row = harness.table("People: the goal on later rows, %", "data", "goal", *columns, "width")
    for name, goal in itertools.product(["WISDM", "UCI HAR"], GOALS):
        # Each problem has a seed of its own, and so other people.
        problems = [
            (rule, [seed, RULES.index(rule)])
            for rule in arguments.people_rules
            for seed in seeds(arguments)
        ]
        runs = np.array([tune_people(name, rule, goal, arguments, seed) for rule, seed in problems])
        changes = f"{100 * runs[:, 0].mean():+.2f}", f"{100 * runs[:, 0].max():+.1f}"
        row(
            name,
            goal,
            len(runs),
            int(runs[:, 1].sum()),
            *changes,
            *(f"{100 * x:.0f}" for x in runs[:, 2:].mean(0)),
        )


def shuffled_rows(name, arguments, seed):
    """A large task, and a small one with its columns in another order: training and test rows."""
    X, y = (
        load_digits(return_X_y=True) if name == "digits" else tables.rows(name, arguments.data)[:2]
    )
    X = scale(X.astype(float)) if name == "WISDM" else X  # Its columns have unlike units.
    random = np.random.default_rng(seed)
    order = random.permutation(len(y))
    task = np.repeat([0, 1], [min(LARGE, int(0.6 * len(y))), SMALL])
    X, y = some_columns(X[order], random, arguments), y[order]
    both = np.stack([X, X[:, random.permutation(X.shape[1])]])
    train, test = np.split(np.arange(len(y)), [len(task)])
    tests = np.vstack(both[:, test]), np.tile(y[test], 2), np.repeat([0, 1], len(test))
    return (both[task, train], y[train], task), tests


def shuffled(arguments):
    columns = "every row alike", "tuned", "as reported", "fall, as a share", "taken"
    row = harness.table("Shuffled columns: the worst test error, %", "rule", "table", *columns)
    for rule, name in itertools.product(arguments.rules, TABLES):
        runs = []
        for seed in seeds(arguments):
            train, test = shuffled_rows(name, arguments, seed)
            model = ContinualClassifier(rule).fit(*train)
            before, reported = task_errors(model, *test), model.tune_task_weights("worst")
            worst = before.max(), task_errors(model, *test).max(), max(reported.values())
            runs.append((*worst, model.tuning_["taken"].all()))
        *errors, taken = np.transpose(runs)
        fall = f"{1 - errors[1].mean() / errors[0].mean():.0%}"
        row(rule, name, *map(harness.percent, errors), fall, f"{taken.mean():.0%}")


def speed(arguments):
    """Time a first call in this process, and then a second on a new model of the same rows."""
    row = harness.table("Tuning: seconds of CPU time", "rule", "problem", "first", "again")
    rows = people_rows("WISDM", arguments, 0)[0]
    train, _, trusted, _ = subjects(arguments, 0, "permuted")
    problems = [
        *((rule, "people", rows, None) for rule in ("discriminant", "auto", "oscl")),
        ("auto", "shuffled columns", shuffled_rows("digits", arguments, 0)[0], None),
        ("discriminant", "wrong labels", train, ContinualClassifier().fit(*trusted)),
    ]
    for rule, name, rows, held_out in problems:
        times = []
        for _ in range(2):
            model, start = ContinualClassifier(rule).fit(*rows), time.process_time()
            model.tune_task_weights("mean" if held_out else "worst", held_out=held_out)
            times.append(f"{time.process_time() - start:.2f}")
        row(rule, name, *times)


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
    row = harness.table("Rotated MNIST: test error, %", "rule", "weights", *columns, "as reported")
    for rule in arguments.rules:
        errors, reported = {"equal": [], "tuned": []}, []
        for seed in range(arguments.seeds):
            model, tasks = ContinualClassifier(rule), rotations(arguments, seed)
            for number, (X, y, _, _) in enumerate(tasks):
                model.partial_fit(X, y, task=number)
            errors["equal"].append([1 - model.score(X, y) for _, _, X, y in tasks])
            reported.append(max(model.tune_task_weights("worst").values()))
            errors["tuned"].append([1 - model.score(X, y) for _, _, X, y in tasks])
        extra = {"equal": "", "tuned": harness.percent(reported)}
        for name, own in errors.items():
            by_task = map(harness.percent, np.mean(own, 0))
            row(rule, name, harness.percent(np.max(own, 1)), *by_task, extra[name])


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
    row = harness.table("UCI HAR: test error, %", "rule", "labels", *columns, "good dropped")
    for rule in arguments.rules:
        for spoil in arguments.spoils:
            runs = []
            for seed in range(arguments.seeds):
                rows, bad, trusted, test = subjects(arguments, seed, spoil)
                model = ContinualClassifier(rule).fit(*rows)
                clean = ContinualClassifier(rule).merge(model).forget(*bad.tolist())
                before = 1 - model.score(*test)
                model.tune_task_weights("mean", held_out=ContinualClassifier().fit(*trusted))
                dropped = np.array([model.task_weights[task] == 0 for task in model.tasks_])
                is_bad = np.isin(model.tasks_, bad)
                errors = before, 1 - model.score(*test), 1 - clean.score(*test)
                runs.append((*errors, dropped[is_bad].mean(), dropped[~is_bad].mean()))
            *errors, bad, good = np.transpose(runs)
            before, after, best = np.mean(errors, 1)
            shares = (before - after) / (before - best), bad.mean(), good.mean()
            figures = [*map(harness.percent, errors), *(f"{share:.0%}" for share in shares)]
            row(rule, spoil, *figures)


CASES = {each.__name__: each for each in (speed, people, shuffled, starved, mislabelled)}


def main(arguments):
    for case in arguments.cases:
        CASES[case](arguments)


if __name__ == "__main__":
    harness.run(
        main,
        quick={
            "seeds": 1,
            "rules": ["discriminant"],
            "people_rules": ["ridge"],
            "spoils": ["permuted"],
        },
        seeds=5,
        validation=0,  # 1 uses other seeds, or rows kept aside from the training rows
        columns=96,  # At most so many, chosen at random, for people and for shuffled columns.
        people_rules=RULES,
        cases=list(CASES),
        rules=["auto", "discriminant"],
        spoils=list(SPOILS),
    )
