"""Small data of few shapes, so that the tests share compiled programs."""

import numpy as np
import pandas as pd

FEATURES, EXPERTS = 6, 5


def blobs(rows=600, seed=0, *, classes=3, tasks=2, shift=0.5):
    """Rows, labels and tasks. Each task moves each class by `shift`."""
    fixed, random = np.random.default_rng(99), np.random.default_rng(seed)
    means = fixed.normal(size=(classes, FEATURES)) + shift * fixed.normal(
        size=(tasks, classes, FEATURES)
    )
    y, task = random.integers(0, classes, rows), random.integers(0, tasks, rows)
    return means[task, y] + random.normal(size=(rows, FEATURES)), y, task


def ballots(rows=120, seed=0, *, classes=2, users=3):
    """Votes, labels and users. User u's one good expert is number u."""
    random = np.random.default_rng(seed)
    y, user = random.integers(0, classes, rows), random.integers(0, users, rows)
    right = random.random((rows, EXPERTS)) < np.where(
        np.arange(EXPERTS) == user[:, None], 0.95, 0.1
    )
    return np.where(right, y[:, None], random.integers(0, classes, (rows, EXPERTS))), y, user


def uneven_table(rows=360, seed=0):
    """A frame with categories and gaps, its labels and its tasks, sorted by task.

    Each task has a category of its own. In the column `weight`, the first task has only gaps and
    the last has none.
    """
    random = np.random.default_rng(seed)
    y, task = random.integers(3, size=rows), np.arange(rows) * 3 // rows
    colour = np.where(random.random(rows) < 0.7, y, random.integers(3, size=rows))
    X = pd.DataFrame(
        {
            "size": random.normal(size=rows) + y,
            "colour": np.array(["red", "green", "blue"])[colour],
            "weight": 1e4 + random.normal(size=rows) - y + task,
            "shop": np.where(
                random.random(rows) < 0.3, np.char.add("secret", task.astype(str)), "main"
            ),
            "member": np.where(random.random(rows) < 0.3 + 0.2 * y, "Yes", "No"),
        }
    )
    X.loc[(task == 0) | ((task == 1) & (random.random(rows) < 0.2 + 0.2 * y)), "weight"] = np.nan
    X.loc[(random.random(rows) < 0.1) & (task > 0), "size"] = np.nan
    X.loc[(task == 2) & (random.random(rows) < 0.1), "colour"] = None
    return X, y, task


def forecasts(rows, series=3, seed=0):
    """Four forecasts of each outcome, the outcomes, and their series, which are interleaved."""
    random = np.random.default_rng(seed)
    ids = random.integers(0, series, rows)
    level = 10 + 5 * random.normal(size=rows)
    X = level[:, None] + random.normal(size=(rows, 4))
    return X, level + ids + (1 + ids) * random.normal(size=rows), ids
