"""Small data of few shapes, so that the tests share compiled programs."""

import numpy as np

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
