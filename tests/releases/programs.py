"""Small programs that use only the public interface, so that any release can run them.

`record.py` keeps what a release answered, and the tests ask today's code the same. A program that
has a record must never change. Add a new one instead.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jaxcl import (
    ContinualClassifier,
    OnlineClassifier,
    PersonalizedEnsemble,
    ensemble,
    ist,
    online,
    oscl,
    rules,
    stats,
)
from tests.answers import answers

FEATURES, CLASSES, EXPERTS = 6, 3, 5
QUERIES = 12
NAMES = np.array(["ash", "birch", "cedar"])

# The data come from `RandomState`, since NumPy promises that its numbers will never change.


def blobs(rows, seed, tasks=2, spread=0.6):
    """Rows, labels and tasks. Tasks move the classes, and `spread` makes their widths differ."""
    fixed, random = np.random.RandomState(99), np.random.RandomState(seed)
    means = fixed.normal(size=(CLASSES, FEATURES))
    means = 0.7 * (means + fixed.normal(size=(tasks, CLASSES, FEATURES)))
    widths = np.exp(spread * fixed.normal(size=(CLASSES, FEATURES)))
    y, task = random.randint(CLASSES, size=rows), random.randint(tasks, size=rows)
    X = means[task, y] + widths[y] * random.normal(size=(rows, FEATURES))
    return X.round(4), y, task


def table(rows, seed):
    """A frame with numbers, gaps and categories, its labels as text, and its tasks."""
    X, y, task = blobs(rows, seed)
    random = np.random.RandomState(seed + 1)
    colour = np.where(random.rand(rows) < 0.6, y, random.randint(CLASSES, size=rows))
    frame = pd.DataFrame(
        {
            "size": np.where(random.rand(rows) < 0.1, np.nan, X[:, 0]),
            "colour": np.array(["red", "green", "blue"], object)[colour],
            "weight": 1000 + X[:, 1],
            "zone": random.randint(2, size=rows) + task,
        }
    )
    frame.loc[random.rand(rows) < 0.1, "colour"] = None
    return frame, NAMES[y], task


def stream(rows, seed, turn=None):
    """Rows and labels in time order. From the row `turn`, each class takes the next one's place."""
    X, y, _ = blobs(rows, seed, tasks=1, spread=0.0)
    turned = np.arange(rows) >= (turn or rows)
    return X, (y + turned) % CLASSES


def ballots(rows, seed, soft=False):
    """Votes, labels and users. User u's one good expert is number u. Some votes are abstentions."""
    random = np.random.RandomState(seed)
    y, user = random.randint(CLASSES, size=rows), random.randint(3, size=rows)
    skill = np.where(np.arange(EXPERTS) == user[:, None], 0.9, 0.2)
    guesses = random.randint(CLASSES, size=(rows, EXPERTS))
    votes = np.where(random.rand(rows, EXPERTS) < skill, y[:, None], guesses)
    if soft:
        noise = random.dirichlet(np.ones(CLASSES), (rows, EXPERTS))
        return (0.6 * np.eye(CLASSES)[votes] + 0.39 * noise).round(4), y, user
    return np.where(random.rand(rows, EXPERTS) < 0.1, np.nan, votes), y, user


# Predictions: each program returns the answers of a model that has just learned.


def classify(rows=360, data=blobs, weighted=False, grouped=False, **options):
    X, y, task = data(rows, 0)
    extras = {
        "sample_weight": 1.0 + np.arange(rows) % 4 if weighted else None,
        "groups": np.arange(rows) // 6 if grouped else None,
    }
    model = ContinualClassifier(**options).fit(X, y, task, **extras)
    queries, _, query_task = data(QUERIES, 5)
    return answers(model, queries, query_task)


def classify_alike(**options):
    """With one covariance for all classes, where the default should choose a linear rule."""
    return classify(data=lambda rows, seed: blobs(rows, seed, spread=0.0), **options)


def classify_table(**options):
    return classify(data=table, missing="impute", categorical="zone", **options)


def classify_with_a_wild_row():
    """The release had -9999, which is now a fill code. -9998 puts the row in the same fold."""
    X, y, task = blobs(360, 0)
    X[200, 2] = -9998
    return answers(ContinualClassifier().fit(X, y, task), blobs(QUERIES, 5)[0])


def classify_new_classes():
    X, y, _ = blobs(360, 0)
    model = ContinualClassifier()
    model.partial_fit(X[y < 2], NAMES[y[y < 2]], classes=["elm"], task="monday")
    model.partial_fit(X[y > 0][:99], NAMES[y[y > 0]][:99], task="tuesday")
    return answers(model, blobs(QUERIES, 5)[0], "monday")


def classify_wide_rows():
    """With more features than rows in a fold, where a covariance is stored as a factor."""
    mixing = np.random.RandomState(3).normal(size=(FEATURES, 40))

    def wide(rows, seed):
        X, y, task = blobs(rows, seed)
        return X @ mixing + 3 * np.random.RandomState(seed).normal(size=(rows, 40)), y, task

    return classify(rows=200, data=wide)


def find_novel_rows(**options):
    X, y, task = blobs(360, 0)
    queries = blobs(40, 5)[0] * np.linspace(1, 3, 40)[:, None]
    model = ContinualClassifier(**options).fit(X, y, task)
    return {"novelty": model.novelty(queries), "is_novel": model.is_novel(queries, 0.1)}


def trade_tasks_off(rule):
    model = ContinualClassifier(rule).fit(*blobs(360, 0))
    return {"trade_off": model.trade_off(0, 1, [0.1, 0.5, 0.9])}


def follow(delay_of_labels=0, **options):
    X, y = stream(900, 0, turn=600)
    model = OnlineClassifier(**options)
    predictions = model.predict_then_learn(X, y, delay_of_labels)
    return answers(model, stream(QUERIES, 5)[0]) | {"predict_then_learn": predictions.tolist()}


def follow_table():
    X, y, _ = table(300, 0)
    model = OnlineClassifier(missing="impute", categorical="zone").fit(X, y)
    return answers(model, table(QUERIES, 5)[0])


def follow_dicts():
    """A row at a time, with a column and a class that come late."""
    X, y = stream(120, 0)
    model = OnlineClassifier(sparse=True)
    for at, (row, label) in enumerate(zip(X.tolist(), y.tolist(), strict=True)):
        if at >= 40 or label < 2:
            model.learn_one(dict(zip("abcdef", row if at >= 60 else row[:5], strict=False)), label)
    chances = model.predict_proba_one({"a": 0.5, "c": -1.0, "f": 2.0})
    queries = pd.DataFrame(stream(QUERIES, 5)[0], columns=list("abcdef"))
    return answers(model, queries) | {"predict_proba_one": [chances[each] for each in range(3)]}


def personalise(soft=False, offline=True, **options):
    model = PersonalizedEnsemble(vote_classes=[0, 1, 2] if soft else None, **options)
    if offline:
        model.fit(*ballots(60, 1, soft)[:2])
    votes, y, user = ballots(240, 0, soft)
    queries, _, query_user = ballots(QUERIES, 5, soft)
    return answers(model.partial_fit(votes, y, user=user), queries, query_user)


def change_the_experts():
    votes, y, user = ballots(240, 0, soft=True)
    model = PersonalizedEnsemble(vote_classes=[0, 1, 2])
    model.partial_fit(votes[:120, :4], y[:120], user=user[:120])
    model.add_experts(4).reset_experts(1).partial_fit(votes[120:], y[120:], user=user[120:])
    queries, _, query_user = ballots(QUERIES, 5, soft=True)
    return answers(model, queries, query_user)


KERNEL = {"rule": "kernel", "random_features": 96}
GATED = {"margin": 0.3, "window": 20, "gate_threshold": 2, "gate_batch": 7}
# Each entry is a program and its arguments.
# The upgrade step in CHANGELOG.md, for a signed ensemble that should answer as it did.
UNREHEARSED = {"signed_prior_shares": (1, 0, 0, 0, 0), "rehearsal": None}
PREDICTIONS = {
    **{
        f"continual, {rule}": (classify, {"rule": rule})
        for rule in ("auto", "discriminant", "mixture", "transfer", "ridge", "oscl", "spca")
    },
    **{
        f"continual, {form} covariances": (classify, {"covariance": form, "rank": 2})
        for form in ("low_rank", "task", "shared", "diagonal")
    },
    "continual, classes alike": (classify_alike, {}),
    "continual, fixed shrinkage": (classify, {"rule": "mixture", "shrinkage": 0.3, "folds": 3}),
    "continual, one fold": (classify, {"folds": 1}),
    "continual, few rows": (classify, {"rows": 30}),
    "continual, very few rows": (classify, {"rows": 8}),
    "continual, wide rows": (classify_wide_rows, {}),
    "continual, wild row": (classify_with_a_wild_row, {}),
    "continual, new classes": (classify_new_classes, {}),
    "continual, groups": (classify, {"grouped": True}),
    "continual, unknown tasks": (classify, {"unknown_task": "shared", "task_classes": "all"}),
    "continual, random features": (classify, {"rule": "ridge", "random_features": 8, "seed": 3}),
    "continual, kept rows": (classify, {"keep_rows": 40}),
    "continual, all rows kept": (classify, {"keep_rows": 200, "weighted": True}),
    "continual, row weights": (classify, {"weighted": True}),
    "continual, task weights": (classify, {"task_weights": {0: 3.0}, "class_weight": {1: 0.5}}),
    "continual, balanced classes": (classify, {"rows": 60, "class_weight": "balanced"}),
    "continual, table": (classify_table, {}),
    "continual, table and kept rows": (classify_table, {"keep_rows": 200, "weighted": True}),
    "continual, kernel while rows wait": (classify, KERNEL),
    "continual, kernel with its map fixed": (classify, KERNEL | {"rows": 4100}),
    "continual, kernel on a table": (classify_table, KERNEL),
    "continual, weighted oscl": (classify, {"rule": "oscl", "task_weights": {0: 3.0}}),
    "continual, spca one against all": (
        classify,
        {"rule": "spca", "contrasts": "one-vs-all", "priors": "counts", "placement": "optimal"},
    ),
    "continual, novel rows": (find_novel_rows, {}),
    "continual, novel rows and kept rows": (find_novel_rows, {"keep_rows": 200}),
    "continual, trade-off": (trade_tasks_off, {"rule": "discriminant"}),
    "online": (follow, {}),
    "online, late labels": (follow, {"delay_of_labels": 10}),
    "online, settings": (follow, {"settings": {"memory": 0.99, "rate": 2.0}}),
    "online, table": (follow_table, {}),
    "online, dicts": (follow_dicts, {}),
    "ensemble": (personalise, {}),
    "ensemble, no offline rows": (personalise, {"offline": False}),
    "ensemble, probabilities": (personalise, {"soft": True}),
    "ensemble, settings": (personalise, {"soft": True, "settings": {"trust": 1.0}}),
    "ensemble, signed": (personalise, {"soft": True, "signed": True, "settings": UNREHEARSED}),
    "ensemble, tree": (personalise, {"soft": True, "contrasts": "tree"}),
    "ensemble, gated": (personalise, {"soft": True} | GATED),
    "ensemble, changed experts": (change_the_experts, {}),
}


def grow_up(model):
    """Teach its first rows to a model that was saved with none, or nearly none."""
    was_fitted = hasattr(model, "classes_")
    if isinstance(model, PersonalizedEnsemble):
        X, y, user = ballots(90, 1)
        model.partial_fit(X, y, user=user)
    elif isinstance(model, OnlineClassifier):
        X, y = stream(90, 1)
        model.partial_fit(X, y)
    else:
        X, y, task = blobs(90, 1)
        model.partial_fit(X, y, task=7 * task)
    return {"was fitted": was_fitted} | answers(model, X[:QUERIES])


# Containers: `saved_containers` makes them, and `use_container` is what a user does after loading.

CELLS_ROWS, LATER_ROWS = blobs(120, 0), blobs(120, 1)
SMALL_STREAM = {"features": 16, "noises": [1e-4, 0.1]}


def agreements(seed):
    return np.random.RandomState(seed).uniform(-0.8, 1, (2, 25, EXPERTS)).round(4)


def streams_of_votes(seed):
    votes, y, _ = ballots(50, seed, soft=True)
    return votes.reshape(2, 25, EXPERTS, CLASSES), y.reshape(2, 25)


def streams_of_rows(seed):
    X, y = stream(50, seed)
    return X[None], y[None]


def saved_containers():
    """One or more of each kind of container that `jaxcl.save` takes, by the name of its file."""
    X, y, task = CELLS_ROWS

    def cells_of(form):
        empty = stats.init(2, CLASSES, FEATURES, covariance=form)
        return stats.update(empty, X, y, task, weights=1.0 + np.arange(len(X)) % 3)

    def users_of(**options):
        return ensemble.simulate(*streams_of_votes(0), CLASSES, **options).state

    cells = cells_of("cell")
    problem = oscl.problem(cells)
    fit = oscl.optimize(problem, jnp.array([1.0, 2.0]))
    gated = {"method": "dual", "gate": ist.Gate(7, 2), "prior": np.arange(5) / 10}
    # With a small margin many weightings have no loss, and rounding picks among them.
    tableau = ensemble.Averaged(ensemble.Tableau(margin=0.7, window=8))
    committee = ensemble.Committee((tableau, ensemble.Hedge(0.8), ensemble.Logistic(0.1)))
    small = online.Settings(**SMALL_STREAM)
    return {
        "cells": cells,
        "cells-shared": cells_of("shared"),
        "map": ContinualClassifier(**KERNEL).fit(X, y).feature_map_,
        "rule-discriminant": rules.discriminant(cells, target="variance"),
        "rule-mixture": rules.mixture(cells, components="cell", rank=2),
        "rule-transfer": rules.transfer(cells),
        "rule-ridge": rules.ridge(cells),
        "problem": problem,
        "fit": fit,
        "classifier": oscl.classifier(problem, fit),
        "tableau": ist.simulate(agreements(0), window=8).state,
        "tableau-gated": ist.simulate(agreements(0), window=8, prior_share=0.2, **gated).state,
        "users-signed": users_of(signed=True, window=8),
        "users-committee": users_of(settings=committee, contrasts="tree"),
        "ensemble_settings": ensemble.Settings(trust=1.0, rates=(0.2, 0.1)),
        "stream": online.simulate(*streams_of_rows(0), CLASSES, small, delay=3).state,
        "online_settings": small,
    }


def use_container(name, load):
    """Load a container with `load(name)`, ask it questions, and let it learn more if it can."""
    value, (X, y, task) = load(name), LATER_ROWS
    queries = X[:QUERIES]
    match name.split("-")[0]:
        case "cells":
            later = stats.update(stats.decay(value, 0.5), X, y, task)
            return {
                f"{field}{when}": getattr(cells, field)
                for field in ("counts", "weights", "means", "rejected")
                for when, cells in [("", value), (", later", later)]
            } | {"covariances, later": stats.covariances(later)}
        case "map":
            model = ContinualClassifier(**KERNEL, feature_map=value).fit(X, y)
            return {"features": value(queries[:2])} | answers(model, queries)
        case "rule":
            logits = [rules.logits(value, queries), rules.logits(value, queries, 1)]
            return {"logits": logits, "status": value.status}
        case "problem":
            errors = oscl.error(value, oscl.plain(value).labels)
            return {"errors": errors, "cell_index": value.cell_index, "valid": value.valid}
        case "fit":
            errors = oscl.error(load("problem"), value.labels)
            return {"errors": errors, "task_weights": value.task_weights, "status": value.status}
        case "classifier":
            return {
                "scores": oscl.scores(value, queries),
                "labels": oscl.predict(value, queries, 1),
            }
        case "tableau":
            run = ist.simulate(agreements(1), state=value)
            return {"scores": run.scores, "weights": run.weights, "status": run.status}
        case "users":
            run = ensemble.simulate(*streams_of_votes(1), CLASSES, "signed" in name, state=value)
            return {"logits": run.logits, "weights": run.weights, "bias": run.bias}
        case "stream":
            run = online.simulate(*streams_of_rows(1), CLASSES, state=value)
            return {"probabilities": jax.nn.softmax(run.logits), "status": run.status}
        case "ensemble_settings":
            return {field: getattr(value, field) for field in ("trust", "rates", "margins")}
        case "online_settings":
            return {field: getattr(value, field) for field in ("noises", "memory", "features")}
    raise ValueError(f"nothing uses the container {name}")
